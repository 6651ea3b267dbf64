/* hello [SECONDS [RANK HOW]]: sleep between two barriers; RANK then ends as HOW says. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d of %d pid %d\n", rank, size, getpid());
    fflush(stdout);
    if (argc > 1) usleep(atof(argv[1]) * 1e6);
    if (argc > 3 && rank == atoi(argv[2])) {
        if (!strcmp(argv[3], "segfault")) raise(SIGSEGV);
        if (!strcmp(argv[3], "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
        if (!strcmp(argv[3], "hang")) pause();
        _exit(atoi(argv[3]));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}
