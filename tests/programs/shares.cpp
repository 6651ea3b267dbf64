// shares SECONDS [LIBRARY...]: CPU time in known shares, 50/30/20, on each OpenMP thread.
// Then it spends a fifth as long in the function `plugin` of each library in turn.
#include <cstdlib>
#include <ctime>
#include <dlfcn.h>
#include <sys/mman.h>
#define NOINLINE __attribute__((noinline))

static inline __attribute__((always_inline)) void spin(double seconds) {
    auto now = [] {
        timespec time;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
        return time.tv_sec + time.tv_nsec * 1e-9;
    };
    for (double end = now() + seconds; now() < end;)
        for (volatile int i = 0; i < 100000; i = i + 1) {}
}

#ifdef PLUGIN
extern "C" NOINLINE void PLUGIN(double seconds) { spin(seconds); }
extern "C" void plugin(double seconds) { PLUGIN(seconds); asm(""); }
#else
namespace solver {
template <int Share> NOINLINE void part(double seconds) { spin(seconds * Share / 100); }

NOINLINE void deep(int depth, double seconds) {
    depth ? deep(depth - 1, seconds) : part<50>(seconds);
    asm("");
}

NOINLINE void under_a_huge_frame(double seconds) {
    volatile char frame[200000];
    frame[0] = 0, part<20>(seconds), frame[1] = frame[0];
}
} // namespace solver

extern "C" void padding();
asm(".text\npadding: .skip 12288");

int main(int argc, char **argv) {
    double seconds = atof(argv[1]);
    // Splits our code into two mappings, as MPI's memory hooks do with libc's.
    mprotect((void *)((long)padding + 4096 & -4096), 4096, PROT_READ);
#pragma omp parallel
    for (int round = 0; round < seconds * 4; round++)
        solver::deep(20, 0.25), solver::part<30>(0.25), solver::under_a_huge_frame(0.25);
    for (int i = 2; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW);
        reinterpret_cast<void (*)(double)>(dlsym(library, "plugin"))(seconds / 5);
        dlclose(library);
    }
}
#endif
