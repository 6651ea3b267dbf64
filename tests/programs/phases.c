// Two phases in ROCTx (-DROCTX) or NVTX ranges. Rank 1 is slow in the second.
// With -DLIBRARY, this is a stand-in for libroctx that counts its calls.
#ifdef LIBRARY
static int depth;
int roctxRangePushA(const char *name) { return name ? depth++ : -1; }
int roctxRangePop(void) { return --depth; }
#else
#include <assert.h>
#include <mpi.h>
#include <unistd.h>
#ifdef ROCTX
int roctxRangePushA(const char *), roctxRangePop(void);
#define push roctxRangePushA
#define pop roctxRangePop
#else
#include <nvtx3/nvToolsExt.h>
#define push nvtxRangePushA
#define pop nvtxRangePop
#endif

static void phase(const char *name, int ms) {
    assert(push(name) == 1);
    usleep(1000 * ms);
    MPI_Barrier(MPI_COMM_WORLD);
    assert(pop() == 1);
}

int main(int argc, char **argv) {
    int rank;
    push("all");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#ifndef ROCTX
    nvtxDomainHandle_t domain = nvtxDomainCreateA("solver");
    nvtxEventAttributes_t event = {NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE};
    event.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
    event.message.registered = nvtxDomainRegisterStringA(domain, "loose");
    nvtxDomainRangeEnd(domain, nvtxDomainRangeStartEx(domain, &event));
#endif
    for (int step = 0; step < 10; step++) phase("setup", 50);
    for (int step = 0; step < 10; step++) phase("solve", rank == 1 ? 150 : 50);
    return MPI_Finalize(); // with "all" still open
}
#endif
