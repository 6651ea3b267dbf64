// faults NAME [RANK]: 30 steps in lockstep, with one fault planted on one rank.
// A step is 40 ms by the clock on the wall or, for `crowd`, on the CPU. A fault adds 40 ms.
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define W MPI_COMM_WORLD
#define IS(name) !strcmp(argv[1], name)

static inline __attribute__((always_inline)) void spin(clockid_t clock, long ms) {
    struct timespec start, now;
    clock_gettime(clock, &start);
    do {
        for (volatile int i = 0; i < 20000; i++) {}
        clock_gettime(clock, &now);
    } while ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec < ms * 1000000);
}

__attribute__((noinline)) void usual_work(clockid_t clock) { spin(clock, 40); }
__attribute__((noinline)) void planted_work(void) { spin(CLOCK_MONOTONIC, 40); }

int main(int argc, char **argv) {
    int rank, size, token = 0, culprit = argc > 2 ? atoi(argv[2]) : 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(W, &rank), MPI_Comm_size(W, &size);
    if (IS("crowd")) {
        cpu_set_t cores;
        CPU_ZERO(&cores);
        CPU_SET(culprit, &cores);
        sched_setaffinity(0, sizeof cores, &cores);
    }
    for (int step = 0; step < 30; step++) {
        if (IS("chain"))
            usleep(40000); // so that four ranks fit on two cores
        else
            usual_work(IS("crowd") ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC);
        if (rank == culprit) {
            if (IS("work")) planted_work();
            if (IS("sleep") || IS("chain")) usleep(40000);
            if (IS("crash") && step == 20) raise(SIGSEGV);
            if (IS("deadlock") && step == 5) MPI_Recv(&token, 1, MPI_INT, 0, 7, W, MPI_STATUS_IGNORE);
            if (IS("absent") && step == 5) pause();
        }
        if (IS("leak")) {
            char *volatile memory = malloc(2 << 20);
            memset(memory, 1, 2 << 20);
            if (rank != culprit) free(memory);
            usleep(20000);
        }
        if (IS("chain") && rank != culprit)
            MPI_Recv(&token, 1, MPI_INT, (rank + size - 1) % size, 0, W, MPI_STATUS_IGNORE);
        if (IS("chain") && (rank + 1) % size != culprit)
            MPI_Send(&token, 1, MPI_INT, (rank + 1) % size, 0, W);
        MPI_Allreduce(MPI_IN_PLACE, &token, 1, MPI_INT, MPI_SUM, W);
    }
    return MPI_Finalize();
}
