// Legal but unusual MPI, by case name, on 4 ranks. A wrong result aborts.
//
// Where a case sends, a message's length in ints is its payload, and no two on a route are
// alike. So an arrow is right exactly if both of its ends have the same number of bytes.
#define _GNU_SOURCE
#include <assert.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define W MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
enum { ROOM = 4096 };
static int rank, out[ROOM], in[64][ROOM];

static void send(int length, int to, int tag, MPI_Comm comm) {
    MPI_Send(out, length, MPI_INT, to, tag, comm);
}

static MPI_Request expect(int slot, int from, int tag, MPI_Comm comm) {
    MPI_Request request;
    MPI_Irecv(in[slot], ROOM, MPI_INT, from, tag, comm, &request);
    return request;
}

// 8 messages, completed in the opposite order and by every kind of call.
static void completions(void) {
    MPI_Request r[8];
    MPI_Status statuses[8];
    int index, flag = 0, done = 0, indices[8], length;
    for (int i = 0; i < 8 && rank == 0; i++) send(i + 1, 1, 5, W);
    if (rank != 1) return;
    for (int i = 0; i < 8; i++) r[i] = expect(i, 0, 5, W);
    MPI_Wait(&r[7], statuses);
    MPI_Get_count(statuses, MPI_INT, &length);
    assert(length == 8 && statuses[0].MPI_TAG == 5);
    while (!flag) MPI_Test(&r[6], &flag, IGNORE);
    MPI_Waitany(3, &r[5], &index, IGNORE);
    for (flag = 0; !flag;) MPI_Testany(4, &r[4], &index, &flag, IGNORE);
    MPI_Waitsome(5, &r[3], &done, indices, MPI_STATUSES_IGNORE);
    for (done = 0; !done;) MPI_Testsome(6, &r[2], &done, indices, statuses);
    for (flag = 0; !flag;) MPI_Testall(8, r, &flag, MPI_STATUSES_IGNORE);
    MPI_Waitany(8, r, &index, IGNORE);
    MPI_Waitsome(8, r, &done, indices, MPI_STATUSES_IGNORE);
    MPI_Waitall(0, NULL, MPI_STATUSES_IGNORE);
    assert(index == MPI_UNDEFINED && done == MPI_UNDEFINED);
}

// 9 messages, among them a named receive behind wildcards.
static void wildcards(void) {
    MPI_Request r[7];
    for (int i = 0; i < 3 && rank; i++) send(10 * rank + i, 0, i == 2 ? 1 : 0, W);
    if (rank) return;
    for (int i = 0; i < 6; i++) r[i] = expect(i, MPI_ANY_SOURCE, 0, W);
    r[6] = expect(6, 1, MPI_ANY_TAG, W);
    MPI_Waitall(7, r, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 2; i++) MPI_Recv(in, ROOM, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, W, IGNORE);
}

// 3 messages. The first two complete in an order that hides which is which.
static void wildcards_out_of_order(void) {
    for (int i = 0; i < 3 && rank == 0; i++) send(i + 1, 1, 0, W);
    if (rank != 1) return;
    MPI_Request first = expect(0, MPI_ANY_SOURCE, 0, W), second = expect(1, 0, 0, W);
    MPI_Wait(&second, IGNORE);
    MPI_Wait(&first, IGNORE);
    MPI_Recv(in, ROOM, MPI_INT, 0, 0, W, IGNORE);
}

// 3 messages: one on tag 0 after its receive was cancelled, and two on tag 1 behind a cancelled one.
static void cancels(void) {
    MPI_Request r[4];
    if (rank == 1) {
        for (int i = 0; i < 4; i++) r[i] = expect(i, 0, i > 0, W);
        for (int i = 0; i < 2; i++) MPI_Cancel(&r[i]), MPI_Wait(&r[i], IGNORE);
        r[0] = expect(0, 0, 0, W);
    }
    MPI_Barrier(W);
    for (int i = 0; i < 3 && rank == 0; i++) send(i + 1, 1, i > 0, W);
    if (rank == 1) MPI_Waitall(4, r, MPI_STATUSES_IGNORE);
}

// 24 messages.
static void persistent(void) {
    MPI_Request r[4];
    for (int i = 0; i < 2; i++) {
        MPI_Recv_init(in[i], ROOM, MPI_INT, i ? MPI_ANY_SOURCE : rank ^ 1, i, W, &r[i]);
        MPI_Send_init(out, 1 + i, MPI_INT, rank ^ 1, i, W, &r[2 + i]);
    }
    for (int round = 0; round < 3; round++) {
        MPI_Start(r), MPI_Startall(3, r + 1);
        MPI_Waitall(4, r, MPI_STATUSES_IGNORE);
        MPI_Waitall(4, r, MPI_STATUSES_IGNORE); // inactive now
    }
    for (int i = 0; i < 4; i++) MPI_Request_free(&r[i]);
}

// 4 messages.
static void probes(void) {
    MPI_Message first, second;
    MPI_Request request;
    int flag = 0;
    for (int i = 0; i < 4 && rank == 0; i++) send(i + 1, 1, 3, W);
    if (rank != 1) return;
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, W, &first, IGNORE);
    while (!flag) MPI_Improbe(0, 3, W, &flag, &second, IGNORE);
    MPI_Probe(0, 3, W, IGNORE);
    MPI_Recv(in[2], ROOM, MPI_INT, 0, 3, W, IGNORE);
    MPI_Imrecv(in[1], ROOM, MPI_INT, &second, &request);
    MPI_Mrecv(in[0], ROOM, MPI_INT, &first, IGNORE);
    MPI_Wait(&request, IGNORE);
    MPI_Improbe(0, 99, W, &flag, &second, IGNORE);
    for (flag = 0; !flag;) MPI_Iprobe(MPI_ANY_SOURCE, 3, W, &flag, IGNORE);
    MPI_Recv(in[3], ROOM, MPI_INT, 0, 3, W, IGNORE);
    MPI_Mprobe(MPI_PROC_NULL, 0, W, &first, IGNORE);
    MPI_Mrecv(NULL, 0, MPI_INT, &first, IGNORE);
}

// Each member sends once. The communicator is gone before the receive completes.
static void exchange_and_free(MPI_Comm comm, int length) {
    int own, size, is_inter;
    if (comm == MPI_COMM_NULL) return;
    MPI_Comm_rank(comm, &own), MPI_Comm_size(comm, &size), MPI_Comm_test_inter(comm, &is_inter);
    MPI_Request request = expect(0, MPI_ANY_SOURCE, 0, comm);
    send(length, is_inter ? own : (own + 1) % size, 0, comm);
    MPI_Barrier(comm);
    MPI_Comm_free(&comm);
    MPI_Wait(&request, IGNORE);
}

// 39 messages on 13 communicators.
static void communicators(void) {
    MPI_Comm comm, half, inter;
    MPI_Group world, odd;
    MPI_Request request;
    for (int i = 0; i < 2; i++) MPI_Comm_dup(W, &comm), exchange_and_free(comm, 1 + i);
    MPI_Comm_group(W, &world), MPI_Group_incl(world, 2, (int[]){3, 1}, &odd);
    for (int i = 0; i < 2 && rank % 2; i++)
        MPI_Comm_create_group(W, odd, 9, &comm), exchange_and_free(comm, 3 + i);
    MPI_Comm_idup(W, &comm, &request), MPI_Wait(&request, IGNORE), exchange_and_free(comm, 5);
    MPI_Comm_split(W, rank ? 0 : MPI_UNDEFINED, -rank, &comm), exchange_and_free(comm, 6);
    MPI_Comm_split(W, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, W, !(rank % 2), 4, &inter);
    MPI_Intercomm_merge(inter, rank % 2, &comm), exchange_and_free(comm, 7);
    int root = rank == 0 ? MPI_ROOT : rank == 2 ? MPI_PROC_NULL : 0;
    MPI_Bcast(out, 1, MPI_INT, root, inter);
    exchange_and_free(inter, 8), exchange_and_free(half, 9);
    MPI_Cart_create(W, 2, (int[]){2, 2}, (int[]){1, 1}, 0, &inter);
    MPI_Cart_sub(inter, (int[]){0, 1}, &comm), exchange_and_free(comm, 10);
    MPI_Neighbor_alltoall(out, 3, MPI_INT, in, 3, MPI_INT, inter);
    exchange_and_free(inter, 11);
}

// Arguments that count only at the root, or not at all, are rubbish here.
static void ignored_arguments(void) {
    MPI_Datatype none = MPI_DATATYPE_NULL, at_root = rank ? none : MPI_INT, triple;
    int counts[] = {1, 2, 3, 4}, places[] = {0, 64, 128, 192}, *root_counts = rank ? NULL : counts;
    MPI_Type_contiguous(3, MPI_INT, &triple), MPI_Type_commit(&triple);
    void *own = rank ? out : MPI_IN_PLACE;
    MPI_Datatype unless_root = rank ? MPI_INT : none;
    MPI_Gather(own, rank ? 2 : -7, unless_root, in, rank ? -7 : 2, at_root, 0, W);
    MPI_Gatherv(own, rank + 1, unless_root, in, root_counts, places, at_root, 0, W);
    MPI_Scatter(in, rank ? -7 : 2, at_root, own, 2, unless_root, 0, W);
    MPI_Scatterv(in, root_counts, places, at_root, own, rank + 1, unless_root, 0, W);
    MPI_Allgatherv(MPI_IN_PLACE, -7, none, in, counts, places, MPI_INT, W);
    MPI_Alltoall(MPI_IN_PLACE, -7, none, in, 2, triple, W);
    MPI_Datatype types[] = {triple, triple, triple, triple};
    int ones[] = {1, 1, 1, 1};
    MPI_Alltoallw(out, ones, places, types, in, ones, places, types, W);
    MPI_Reduce_scatter(out, in, counts, MPI_INT, MPI_SUM, W);
    MPI_Request r[3] = {[2] = MPI_REQUEST_NULL};
    MPI_Ialltoallv(out, ones, places, MPI_INT, in, ones, places, MPI_INT, W, &r[0]);
    r[1] = expect(1, MPI_PROC_NULL, 0, W);
    MPI_Waitall(3, r, MPI_STATUSES_IGNORE);
    send(5, MPI_PROC_NULL, 0, W);

    MPI_Comm_set_errhandler(W, MPI_ERRORS_RETURN);
    assert(MPI_Send(out, 1, MPI_INT, 99, 0, W) && MPI_Send(out, 1, none, 0, 0, W));
}

static void windows_and_files(void) {
    MPI_Win window;
    MPI_File file;
    int *memory;
    MPI_Win_allocate(400, 4, MPI_INFO_NULL, W, &memory, &window);
    out[0] = rank;
    MPI_Win_fence(0, window);
    MPI_Put(out, 6, MPI_INT, rank ^ 1, 0, 6, MPI_INT, window);
    MPI_Win_fence(0, window);
    assert(memory[0] == (rank ^ 1));
    MPI_Win_free(&window);
    MPI_File_open(W, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    MPI_File_write_at_all(file, 400 * rank, out, 9, MPI_INT, IGNORE);
    MPI_File_sync(file), MPI_Barrier(W), MPI_File_sync(file);
    MPI_File_read_at(file, 400 * rank, in, 7, MPI_INT, IGNORE);
    assert(in[0][0] == rank);
    MPI_File_close(&file);
}

// Each thread has a tag of its own, and all share tag 9.
static void *chatter(void *argument) {
    int own = (int)(long)argument;
    for (int i = 0; i < 50; i++) {
        int tag = i < 40 ? own : 9;
        MPI_Request request = expect(own, rank ^ 1, tag, W);
        send(1 + 50 * own + i, rank ^ 1, tag, W);
        MPI_Wait(&request, IGNORE);
    }
    return NULL;
}

static void threads(void) {
    pthread_t each[4];
    for (long i = 0; i < 4 && rank < 2; i++) pthread_create(&each[i], NULL, chatter, (void *)i);
    for (long i = 0; i < 4 && rank < 2; i++) pthread_join(each[i], NULL);
}

// 5 messages, of which the sender records the first and the last.
static void pauses(void) {
    for (int i = 0; i < 5; i++) {
        if (rank == 0 && (i == 1 || i == 4)) MPI_Pcontrol(i == 4);
        if (rank == 0) send(i + 1, 1, 0, W);
        if (rank == 1) MPI_Recv(in, ROOM, MPI_INT, 0, 0, W, IGNORE);
    }
}

static void forks(void) {
    if (fork() == 0) {
        MPI_Pcontrol(0);
        _exit(system("true"));
    }
    int status;
    assert(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(&argc, &argv, strcmp(argv[1], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(W, &rank);
#define CASE(name) if (!strcmp(argv[i], #name)) name(), MPI_Barrier(W);
    for (int i = 1; i < argc; i++) {
        CASE(completions) CASE(wildcards) CASE(wildcards_out_of_order) CASE(cancels)
        CASE(persistent) CASE(probes) CASE(communicators) CASE(ignored_arguments)
        CASE(windows_and_files) CASE(threads) CASE(pauses) CASE(forks)
    }
    return MPI_Finalize();
}
