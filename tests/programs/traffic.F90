! The same traffic as traffic.c. Define F08 or MODULE, or neither for mpif.h.
program traffic
#if defined(F08)
    use mpi_f08
    implicit none
    type(MPI_Request) :: requests(2)
    type(MPI_Comm) :: half
#else
#if defined(MODULE)
    use mpi
    implicit none
#else
    implicit none
    include 'mpif.h'
#endif
    integer :: requests(2), half
#endif
    integer :: rank, ranks, next, previous, i, e, out(100) = 0, in(100), every(100)
    double precision :: one = 1, total

    call MPI_Init(e)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, e)
    next = mod(rank + 1, ranks)
    previous = mod(rank + ranks - 1, ranks)
    do i = 0, 9
        call MPI_Irecv(in, 100, MPI_INTEGER, previous, mod(i, 3), MPI_COMM_WORLD, requests(1), e)
        call MPI_Isend(out, 25, MPI_INTEGER, next, mod(i, 3), MPI_COMM_WORLD, requests(2), e)
        call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, e)
        call MPI_Allreduce(one, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, e)
    end do
    do i = 0, 1
        if (mod(rank, 2) == i) then
            call MPI_Send(out, 3, MPI_INTEGER, ieor(rank, 1), 7, MPI_COMM_WORLD, e)
        else
            call MPI_Recv(in, 100, MPI_INTEGER, MPI_ANY_SOURCE, 7, MPI_COMM_WORLD, &
                          MPI_STATUS_IGNORE, e)
        end if
    end do
    call MPI_Sendrecv(out, 2, MPI_INTEGER, next, 8, in, 2, MPI_INTEGER, previous, 8, &
                      MPI_COMM_WORLD, MPI_STATUS_IGNORE, e)
    call MPI_Comm_split(MPI_COMM_WORLD, rank / 2, -rank, half, e)
    call MPI_Bcast(out, 50, MPI_INTEGER, 0, half, e)
    call MPI_Alltoall(out, 4, MPI_INTEGER, every, 4, MPI_INTEGER, half, e)
    call MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, every, 5, MPI_INTEGER, half, e)
    call MPI_Comm_free(half, e)
    call MPI_Barrier(MPI_COMM_WORLD, e)
    if (rank == 0) print '(i0)', int(total)
    call MPI_Finalize(e)
end program
