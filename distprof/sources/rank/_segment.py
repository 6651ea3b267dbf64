"""Reading the shared memory of the preloaded library in one process: its rings and regions."""

from typing import Any

import numpy as np

from distprof.contract import preload
from distprof.contract.records import Role
from distprof.contract.segment import MAX_DEPTH, MAX_RINGS, RING_RECORDS, Record, Segment
from distprof.sources import Context
from distprof.sources.kernel_files import SECOND
from distprof.sources.rank._mpi_state import FIELDS, MpiState
from distprof.sources.rank._ticks import TickClock


class SegmentReader:
    def __init__(self, context: Context, segment: Segment, pid: int, lane: int) -> None:
        self._context, self._recorder, self._segment = context, context.recorder, segment
        self._pid, self._lane, rank = pid, lane, context.assignment
        assert rank.segments is not None
        library = rank.segments.library if segment.uses_counter else None
        self._clock = TickClock(library, segment.first_tick, segment.first_ns)
        self._opens = rank.started + rank.options.delay
        self._closes = self._opens + (rank.options.duration or 1 << 62)
        self._rings = np.frombuffer(segment.rings, np.dtype(Record)).reshape(MAX_RINGS, -1)
        self._threads: list[Any] = []
        self._first_tails = sum(thread.tail for thread in self._live_threads())
        self._next_summary = self._names = 0
        self.mpi: MpiState | None = None
        self.has_been_refused = False

    @property
    def has_mpi(self) -> bool:
        return bool(self._segment.state != preload.NO_MPI)

    def follow_mpi(self) -> None:
        self.mpi = MpiState(self._context, self._segment, self._clock, self._pid)

    def sample(self, now: int) -> None:
        self._segment.is_outside_window = now >= self._closes
        if self.mpi:
            self.mpi.sample(now, self._live_threads())

    def drain(self, last: bool) -> bool:
        """Returns whether the process is about to abort."""
        segment, threads = self._segment, self._live_threads()
        is_aborting, heads = bool(segment.is_aborting), [thread.head for thread in threads]
        now = self._clock.at(self._clock.now()) or 0
        segment.is_outside_window = not self._opens <= now < self._closes
        self._set_budget()
        for lane, (thread, head) in enumerate(zip(threads, heads, strict=True)):
            if head > thread.tail:
                self._drain_ring(lane, thread, head)
        if self.mpi:  # from where to where we read shows what an earlier sampler took with it
            self._recorder.state("mpi_drained", (self._first_tails, sum(t.tail for t in threads)))
        if last or is_aborting or now >= self._next_summary:
            self._next_summary = now + SECOND // 4
            self._summarise_regions(now)
            if self.mpi:
                self.mpi.summarise(now, threads, last or is_aborting)
        if is_aborting:
            segment.is_aborting = False
        return is_aborting

    def _set_budget(self) -> None:
        rank, slowdown = self._context.assignment, self._recorder.slowdown
        mode = "auto" if slowdown > 1 else rank.options.mpi
        interval_ns = preload.interval_ns(mode, max(self._segment.size, rank.identity.size or 1))
        self._segment.interval = round(interval_ns * slowdown / self._clock.ns_per_tick)

    def _live_threads(self) -> list[Any]:
        if len(self._threads) != self._segment.threads_used:
            self._threads = self._segment.threads[: self._segment.threads_used]
        return self._threads

    def _drain_ring(self, lane: int, thread: Any, head: int) -> None:
        first, count = thread.tail % RING_RECORDS, min(head - thread.tail, RING_RECORDS)
        ring = self._rings[lane]
        parts = ring[first : first + count], ring[: max(0, first + count - RING_RECORDS)]
        events = {name: np.concatenate([part[name] for part in parts]) for name in FIELDS}
        thread.tail = head
        for name in ("start", "end"):
            events[name] = self._clock.to_ns(events[name])
        if self._segment.regions_used and (is_region := events["role"] == Role.REGION).any():
            fields = {"start": "start", "end": "end", "name": "number", "depth": "tag"}
            regions = {name: events[field][is_region] for name, field in fields.items()}
            regions["thread"] = np.full(len(regions["start"]), thread.tid)
            self._recorder.block("region", self._lane, regions)
            events = {name: column[~is_region] for name, column in events.items()}
        if self.mpi and len(events["start"]):
            folds = np.flatnonzero(events["role"] == Role.FOLD)
            events["bytes"][folds] = events["bytes"][folds] * self._clock.ns_per_tick
            self._recorder.block("mpi", lane, events)

    def _summarise_regions(self, now: int) -> None:
        if not (regions := self._segment.regions[: self._segment.regions_used]):
            return
        if names := [
            each.name.decode(errors="backslashreplace") for each in regions[self._names :]
        ]:
            self._recorder.fact("names", lane=self._lane, first=self._names, names=names)
            self._names = len(regions)
        scale = self._clock.ns_per_tick
        totals = [[r.count, round(r.ticks * scale), round(r.mpi_ticks * scale)] for r in regions]
        visits = [
            [
                self._clock.at(visit.start),
                now,
                visit.name,
                depth,
                t.tid,
                round((t.busy - visit.busy) * scale),
            ]
            for t in self._threads
            for depth, visit in enumerate(t.visits[: min(t.depth, MAX_DEPTH)])
        ]
        self._recorder.state(f"regions {self._lane}", {"totals": totals, "open": visits})
