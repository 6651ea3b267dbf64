/* A small MPI job with something to find: its last rank has twice the work, and leaks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEPS = 40, CELLS = 1 << 16, SWEEPS = 300, LEAK = 1 << 20 };

static double cells[CELLS];
static char *volatile leaked;

static void relax(int sweeps) {
    while (sweeps--)
        for (int i = 1; i < CELLS - 1; i += 2) cells[i] = (cells[i - 1] + cells[i + 1]) / 2;
}

int main(int argc, char **argv) {
    int rank, size;
    double total = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    cells[CELLS - 1] = rank;
    for (int step = 0; step < STEPS; step++) {
        relax(rank == size - 1 ? 2 * SWEEPS : SWEEPS);
        if (rank == size - 1 && (leaked = malloc(LEAK))) memset(leaked, 1, LEAK);
        MPI_Sendrecv(&cells[CELLS - 1], 1, MPI_DOUBLE, (rank + 1) % size, 0, cells, 1, MPI_DOUBLE,
                     (rank + size - 1) % size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(&cells[1], &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0) printf("%d ranks, %d steps, checksum %g\n", size, STEPS, total);
    MPI_Finalize();
    return 0;
}
