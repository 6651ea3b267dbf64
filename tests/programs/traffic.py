"""The same traffic as traffic.c."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
following, previous = (rank + 1) % size, (rank - 1) % size
out, into, total = (memoryview(array(*a)) for a in (("i", [0] * 100), ("i", [0] * 100), ("d", [0])))
for i in range(10):
    requests = [world.Irecv(into, previous, i % 3), world.Isend(out[:25], following, i % 3)]
    MPI.Request.Waitall(requests)
    world.Allreduce(array("d", [1]), total)
for turn in range(2):
    if rank % 2 == turn:
        world.Send(out[:3], rank ^ 1, 7)
    else:
        world.Recv(into, MPI.ANY_SOURCE, 7)
world.Sendrecv(out[:2], following, 8, into[:2], previous, 8)
half = world.Split(rank // 2, -rank)
half.Bcast(out[:50])
half.Alltoall(out[:8], into[:8])
half.Allgather(MPI.IN_PLACE, into[:10])
half.Free()
world.Barrier()
if rank == 0:
    print(int(total[0]))
