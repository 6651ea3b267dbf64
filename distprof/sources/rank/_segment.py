"""Reading the shared memory of one MPI process: its rings, totals and state."""

import ctypes
import mmap
from typing import Any

import numpy as np

from distprof.capture.series import share_of_time
from distprof.contract import preload
from distprof.contract.mpi_functions import FUNCTIONS
from distprof.contract.records import Role
from distprof.contract.segment import MAX_PEERS, MAX_RINGS, RING_RECORDS, Record, Segment
from distprof.sources import Context
from distprof.sources.kernel_files import SECOND
from distprof.sources.rank._ticks import TickClock

_FIELDS = [name for name, *_ in Record._fields_]
_MOST_PENDING, _MOST_COMMUNICATORS = 32, 256  # in the state of a rank that is waiting
_PEERS_A_BATCH = 64  # more peers than this are sent in fewer batches
_WAITING_NS = SECOND // 4


def attach(path: str) -> Segment:
    with open(path, "r+b") as file:
        return Segment.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(Segment)))


class SegmentReader:
    def __init__(self, context: Context, segment: Segment, pid: int) -> None:
        self._context, self._recorder, self._segment = context, context.recorder, segment
        rank = context.assignment
        assert rank.segments is not None
        library = rank.segments.library if segment.uses_counter else None
        self._clock = TickClock(library, segment.first_tick, segment.first_ns)
        self._pid, self._state = pid, preload.NO_MPI
        self._opens = rank.started + rank.options.delay
        self._closes = self._opens + (rank.options.duration or 1 << 62)
        self._rings = np.frombuffer(segment.rings, np.dtype(Record)).reshape(MAX_RINGS, -1)
        self._peers = np.frombuffer(segment.peers, np.int64).reshape(MAX_PEERS, -1)
        self._threads: list[Any] = []
        self._first_tails = sum(thread.tail for thread in self._live_threads())
        self._next_summary = self._peers_due = 0
        self._table = self._recorder.table([share_of_time("% in MPI", 1e-9)])
        if not (context.restarted or rank.options.delay or rank.options.duration):
            self._table.add(segment.first_ns, 0)

    def sample(self, now: int) -> None:
        self._segment.is_outside_window = now >= self._closes
        # The thread's total first: a call that ends meanwhile is then missed, not counted twice.
        readings = [(t.busy, t.call.end, t.call.start) for t in self._live_threads()]
        tick = self._clock.now()
        late = max(0, (self._clock.at(tick) or 0) - now) / self._clock.ns_per_tick
        busy = max(
            total + (0 if end else max(0, tick - late - start) * bool(start))
            for total, end, start in readings or [(0, 1, 0)]
        )
        self._table.add(now, busy * self._clock.ns_per_tick)

    def drain(self, last: bool) -> bool:
        is_aborting = bool(self._segment.is_aborting)
        threads = self._live_threads()
        heads = [thread.head for thread in threads]
        now = self._clock.at(self._clock.now()) or 0
        self._segment.is_outside_window = not self._opens <= now < self._closes
        for lane, (thread, head) in enumerate(zip(threads, heads, strict=True)):
            if head > thread.tail:
                self._drain_ring(lane, thread, head)
        # From where to where this sampler read, which shows what an earlier one took with it.
        self._recorder.state("mpi_drained", (self._first_tails, sum(t.tail for t in threads)))
        if last or is_aborting or now >= self._next_summary:
            self._next_summary = now + _WAITING_NS
            self._describe()
            self._summarise(now, last or is_aborting)
        if is_aborting:
            self._segment.is_aborting = False
        return is_aborting

    def _live_threads(self) -> list[Any]:
        if len(self._threads) != self._segment.threads_used:
            self._threads = self._segment.threads[: self._segment.threads_used]
        return self._threads

    def _drain_ring(self, lane: int, thread: Any, head: int) -> None:
        first, count = thread.tail % RING_RECORDS, min(head - thread.tail, RING_RECORDS)
        ring = self._rings[lane]
        parts = ring[first : first + count], ring[: max(0, first + count - RING_RECORDS)]
        events = {name: np.concatenate([part[name] for part in parts]) for name in _FIELDS}
        thread.tail = head
        for name in ("start", "end"):
            events[name] = self._clock.to_ns(events[name])
        folds = np.flatnonzero(events["role"] == Role.FOLD)
        events["bytes"][folds] = events["bytes"][folds] * self._clock.ns_per_tick
        self._recorder.block("mpi", lane, events)

    def _describe(self) -> None:
        segment = self._segment
        if self._state == (state := segment.state):
            return
        self._state, identity = state, self._context.assignment.identity
        library = segment.library.decode(errors="backslashreplace").partition("\n")[0]
        self._recorder.fact(
            "mpi",
            pid=self._pid,
            library=" ".join(library.partition(",")[0].split()),
            is_known=bool(segment.is_known_mpi),
            rank=segment.rank if segment.size else None,
            size=segment.size or None,
            is_finalised=state == preload.FINALISED,
            functions=" ".join(function.name[4:] for function in FUNCTIONS),
        )
        if not segment.is_known_mpi:
            self._context.warn(
                f"MPI calls are not traced: {library!r} is not an MPI that distprof knows"
            )
        elif segment.size == 1 < (identity.size or 1):
            self._context.warn(
                f"WARNING: MPI says that each of the {identity.size} processes is rank 0 of 1, so "
                "each runs the whole problem alone. Use the launcher of the MPI that the program "
                "was built with, or the right srun --mpi= (pmix for Open MPI, pmi2 for MPICH)"
            )

    def _summarise(self, now: int, last: bool) -> None:
        segment, threads = self._segment, self._live_threads()
        totals = np.zeros((len(FUNCTIONS), 3), np.int64)
        for thread in threads:
            totals += np.frombuffer(thread.totals, np.int64).reshape(totals.shape)
        totals[:, 1] = totals[:, 1] * self._clock.ns_per_tick
        used = np.flatnonzero(totals[:, 0])
        calls = [self._record(thread.call) for thread in threads]
        state = {
            "time": now,
            "initialised": self._clock.at(segment.initialised),
            "finalising": self._clock.at(segment.finalising),
            "is_crowded": bool(segment.is_crowded),
            "totals": np.column_stack([used, totals[used]]).tolist(),
            "threads": [
                [
                    t.tid,
                    round(t.busy * self._clock.ns_per_tick),
                    t.lost,
                    t.paused,
                    t.unnumbered,
                    self._clock.at(t.polling_since),
                    call,
                    self._record(t.fold) if t.fold.number else None,
                ]
                for t, call in zip(threads, calls, strict=True)
            ],
        }
        if (
            last
            or any(now - (start or now) > _WAITING_NS for start, *_ in calls)
            or any(t.polling_since for t in threads)
        ):
            state |= self._awaited()
        self._recorder.state("mpi", state)

        self._peers_due -= _PEERS_A_BATCH
        if last or self._peers_due <= 0:
            peers = self._peers[: segment.size]
            active = np.flatnonzero(peers[:, 0] | peers[:, 2])
            self._peers_due = len(active)
            self._recorder.state("mpi_peers", np.column_stack([active, peers[active]]).tobytes())

    def _record(self, shared: Any) -> list[Any]:
        record = Record.from_buffer_copy(shared)
        values = [getattr(record, name) for name in _FIELDS]
        values[:2] = map(self._clock.at, values[:2])
        if record.role == Role.FOLD:
            values[_FIELDS.index("bytes")] = round(record.bytes * self._clock.ns_per_tick)
        return values

    def _awaited(self) -> dict[str, Any]:
        """What shows who is waiting for whom."""
        segment = self._segment
        messages = (m for m in segment.messages[: segment.messages_used] if m.is_active)
        known = (c for c in segment.communicators[: segment.communicators_used] if c.references)
        return {
            "pending": [[m.comm, m.peer, m.tag, m.number, m.role] for m in messages][
                :_MOST_PENDING
            ],
            "collectives": [[c.id, c.collectives] for c in known][:_MOST_COMMUNICATORS],
        }
