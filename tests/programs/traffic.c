// The same traffic as traffic.F90 and traffic.py, on an even number of ranks. Also valid C++.
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, out[100] = {0}, in[100], all[100];
    double one = 1, sum;
    MPI_Request requests[2];
    MPI_Comm half;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    for (int i = 0; i < 10; i++) {
        MPI_Irecv(in, 100, MPI_INT, previous, i % 3, MPI_COMM_WORLD, &requests[0]);
        MPI_Isend(out, 25, MPI_INT, next, i % 3, MPI_COMM_WORLD, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        MPI_Allreduce(&one, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    for (int turn = 0; turn < 2; turn++) {
        if (rank % 2 == turn)
            MPI_Send(out, 3, MPI_INT, rank ^ 1, 7, MPI_COMM_WORLD);
        else
            MPI_Recv(in, 100, MPI_INT, MPI_ANY_SOURCE, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Sendrecv(out, 2, MPI_INT, next, 8, in, 2, MPI_INT, previous, 8, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, -rank, &half);
    MPI_Bcast(out, 50, MPI_INT, 0, half);
    MPI_Alltoall(out, 4, MPI_INT, all, 4, MPI_INT, half);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, 5, MPI_INT, half);
    MPI_Comm_free(&half);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("%d\n", (int)sum);
    return MPI_Finalize();
}
