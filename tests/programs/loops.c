// loops KIND COUNT: tight loops of MPI calls. Rank 0 prints the time for each call, in ns.
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define W MPI_COMM_WORLD
enum { PENDING = 10000 };
static int rank;
static long calls;

static void *to_self(void *tag) {
    int in, out = 0;
    MPI_Request r[2];
    for (long i = 0; i < calls / 3; i++) {
        MPI_Irecv(&in, 1, MPI_INT, rank, (int)(long)tag, W, &r[0]);
        MPI_Isend(&out, 1, MPI_INT, rank, (int)(long)tag, W, &r[1]);
        MPI_Waitall(2, r, MPI_STATUSES_IGNORE);
    }
    return NULL;
}

static void run(const char *kind) {
    static MPI_Request r[2 * PENDING];
    static int in[PENDING];
    int value = 0, flag;
    pthread_t threads[4];
    if (!strcmp(kind, "self")) to_self(0);
    for (long i = 0; !strcmp(kind, "pingpong") && i < calls; i++) {
        if (i % 2 == rank % 2)
            MPI_Send(&value, 1, MPI_INT, rank ^ 1, 0, W);
        else
            MPI_Recv(&value, 1, MPI_INT, rank ^ 1, 0, W, MPI_STATUS_IGNORE);
    }
    if (!strcmp(kind, "allreduce"))
        for (long i = 0; i < calls; i++) MPI_Allreduce(&value, in, 1, MPI_INT, MPI_SUM, W);
    if (!strcmp(kind, "test")) {
        MPI_Irecv(in, 1, MPI_INT, rank, 0, W, r);
        for (long i = 0; i < calls; i++) MPI_Test(r, &flag, MPI_STATUS_IGNORE);
        MPI_Send(&value, 1, MPI_INT, rank, 0, W);
        MPI_Wait(r, MPI_STATUS_IGNORE);
    }
    for (long round = 0; !strcmp(kind, "pending") && round < calls / (2 * PENDING); round++) {
        for (int i = 0; i < PENDING; i++) MPI_Irecv(&in[i], 1, MPI_INT, rank, i, W, &r[i]);
        for (int i = 0; i < PENDING; i++) MPI_Isend(&value, 1, MPI_INT, rank, i, W, &r[PENDING + i]);
        MPI_Waitall(2 * PENDING, r, MPI_STATUSES_IGNORE);
    }
    if (!strcmp(kind, "threads")) {
        calls /= 4;
        for (long i = 0; i < 4; i++) pthread_create(&threads[i], NULL, to_self, (void *)i);
        for (long i = 0; i < 4; i++) pthread_join(threads[i], NULL);
        calls *= 4;
    }
}

int main(int argc, char **argv) {
    int level = strcmp(argv[1], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&argc, &argv, level, &level);
    MPI_Comm_rank(W, &rank);
    calls = atol(argv[2]);
    if (argc > 3 && rank == 0) { // announce, and wait for a line
        puts("ready"), fflush(stdout);
        getchar();
    } else if (argc == 3) {
        usleep(800000); // so that a profiler's start-up is not counted
    }
    MPI_Barrier(W);
    double start = MPI_Wtime();
    run(argv[1]);
    MPI_Barrier(W);
    if (rank == 0) printf("%f\n", (MPI_Wtime() - start) * 1e9 / calls), fflush(stdout);
    if (argc > 3 && rank == 0) getchar();
    return MPI_Finalize();
}
