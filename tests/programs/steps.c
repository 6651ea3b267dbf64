// steps halo|reduce MICROSECONDS COUNT: fixed work between exchanges. Prints the loop's time.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define W MPI_COMM_WORLD

int main(int argc, char **argv) {
    static double out[4096], in[4096];
    int rank, size, is_halo = !strcmp(argv[1], "halo");
    volatile double seed = 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(W, &rank), MPI_Comm_size(W, &size);
    sleep(1); // start-up is measured elsewhere
    MPI_Barrier(W);
    double start = MPI_Wtime();
    for (long step = 0; step < atol(argv[3]); step++) {
        double value = seed;
        for (long i = 400 * atol(argv[2]); i; i--) value = value * 0.999 + 0.001; // about 2.5 ns
        seed = value;
        for (int side = 0; is_halo && side < 6; side++) {
            int shift = (side % 2 ? 1 + side / 2 : 3 * size - 1 - side / 2) % size;
            MPI_Request request;
            MPI_Irecv(in, 4096, MPI_DOUBLE, (rank + size - shift) % size, 0, W, &request);
            MPI_Send(out, 4096, MPI_DOUBLE, (rank + shift) % size, 0, W);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        if (!is_halo || step % 20 == 0) MPI_Allreduce(out, in, 1, MPI_DOUBLE, MPI_SUM, W);
    }
    if (rank == 0) printf("%f\n", MPI_Wtime() - start);
    return MPI_Finalize();
}
