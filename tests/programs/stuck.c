// Prints its pid, and waits for a message that never comes.
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    for (int i = 0; i < 3; i++) MPI_Barrier(MPI_COMM_WORLD);
    printf("%d\n", getpid()), fflush(stdout);
    return MPI_Recv(&argc, 1, MPI_INT, 0, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}
