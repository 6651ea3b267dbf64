"""MPI calls, from the preloaded library."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from distprof.sources import Context, Unavailable

if TYPE_CHECKING:
    from distprof.sources.rank._segment import SegmentReader


class Mpi:
    """Reads the first process of the rank that initialises MPI."""

    def __init__(self, context: Context) -> None:
        self._context, rank = context, context.assignment
        context.recorder.fact("mpi_mode", mode=rank.options.mpi)
        if rank.segments is None:
            raise Unavailable("switched off by --mpi off")
        self._segments = rank.segments
        self.doorbell: int | None = rank.segments.bell
        self._opened = 0
        self._reader: SegmentReader | None = None
        self._open_new_segments()

    def sample(self, now: int) -> None:
        if self._reader:
            self._reader.sample(now)

    def drain(self, last: bool) -> bool:
        with suppress(BlockingIOError):
            for _ in range(16):
                os.read(self._segments.bell, 1)
        self._open_new_segments()
        return self._reader.drain(last) if self._reader else False

    def _open_new_segments(self) -> None:
        while self._opened < len(self._segments):
            from distprof.sources.rank import _segment  # numpy is for ranks that use MPI

            fd, pid = self._segments[self._opened]
            self._opened += 1
            segment = _segment.attach(f"/proc/{self._context.assignment.wrapper_pid}/fd/{fd}")
            if self._reader is None:
                self._reader = _segment.SegmentReader(self._context, segment, pid)
            else:
                segment.is_unread = True
                self._context.warn("only the first MPI program that a rank runs is traced")


SOURCE = Mpi
