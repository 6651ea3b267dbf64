"""MPI calls, regions and NVIDIA kernels, from the libraries inside the application."""

import ctypes
import mmap
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from distprof.sources import Context, Unavailable

if TYPE_CHECKING:
    from distprof.sources.rank._kernels import KernelReader
    from distprof.sources.rank._segment import SegmentReader


class Mpi:
    """The MPI calls are those of the first process of the rank that initialises MPI."""

    def __init__(self, context: Context) -> None:
        self._context, rank = context, context.assignment
        context.recorder.fact("mpi_mode", mode=rank.options.mpi)
        if rank.segments is None:
            raise Unavailable("switched off by --mpi off")
        self._segments = rank.segments
        self.doorbell: int | None = rank.segments.bell
        self._readers: list[SegmentReader] = []
        self._kernels: list[KernelReader] = []
        self._open_new_segments()

    def sample(self, now: int) -> None:
        for reader in self._readers:
            reader.sample(now)

    def drain(self, last: bool) -> bool:
        with suppress(BlockingIOError):
            for _ in range(16):
                os.read(self._segments.bell, 1)
        self._open_new_segments()
        for kernels in self._kernels:
            kernels.drain()
        is_urgent = False
        for reader in self._readers:
            if reader.has_mpi and not any(each.mpi for each in self._readers):
                reader.follow_mpi()
            elif reader.has_mpi and not reader.mpi and not reader.has_been_refused:
                reader.has_been_refused = True
                self._context.warn("only the first MPI program that a rank runs is traced")
            is_urgent |= reader.drain(last)
        return is_urgent

    def _open_new_segments(self) -> None:
        for lane in range(len(self._readers) + len(self._kernels), len(self._segments)):
            from distprof.contract.segment import Kernels, Segment

            fd, pid = self._segments[lane]
            with open(f"/proc/{self._context.assignment.wrapper_pid}/fd/{fd}", "r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
            if len(memory) == ctypes.sizeof(Kernels):
                from distprof.sources.rank._kernels import KernelReader

                self._kernels.append(KernelReader(self._context, Kernels.from_buffer(memory), lane))
            else:
                from distprof.sources.rank._segment import SegmentReader  # only then numpy

                self._readers.append(
                    SegmentReader(self._context, Segment.from_buffer(memory), pid, lane)
                )


SOURCE = Mpi
