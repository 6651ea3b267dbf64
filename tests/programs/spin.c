/* spin SECONDS: an MPI rank that only computes. */
#include <mpi.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    for (double end = MPI_Wtime() + atof(argv[1]); MPI_Wtime() < end;) {}
    MPI_Finalize();
    return 0;
}
