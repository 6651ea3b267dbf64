"""Reading journals back into streams: in order, without duplicates, with losses counted."""

import mmap
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distprof.capture import batch, columns, journal
from distprof.capture.series import Series

_TAIL_BYTES, _TAIL_BYTES_A_STREAM = 16 << 10, 8 << 10


@dataclass(frozen=True)
class Samples:
    series: list[Series]
    times: NDArray[np.int64]  # on the node's CLOCK_MONOTONIC
    readings: NDArray[np.float64]  # a row for each time, a column for each series


class StoredBlock(NamedTuple):
    """Events that stay on disk until they are asked for."""

    about: batch.Block
    path: Path
    offset: int

    def read(self) -> columns.Columns:
        """Raises BadBatch."""
        with self.path.open("rb", buffering=0) as file:
            packed = os.pread(file.fileno(), self.about.size, self.offset)
        return columns.unpack(packed, self.about.rows, self.about.first)


class _Batch(NamedTuple):
    body: batch.Body
    path: Path
    bulk_offset: int
    bulk_size: int


@dataclass
class Stream:
    """All that one sampler recorded between its start and its end."""

    about: batch.Fact
    first: batch.Body
    latest: batch.Body
    ended: bool
    facts: dict[str, list[batch.Fact]]
    tables: list[Samples]
    states: dict[str, Any]
    blocks: list[StoredBlock]

    @property
    def stored_rows(self) -> int:
        return sum(len(t.times) for t in self.tables) + sum(b.about.rows for b in self.blocks)

    def fact(self, kind: str) -> batch.Fact | None:
        return self.facts[kind][-1] if kind in self.facts else None


@dataclass
class Capture:
    streams: list[Stream] = field(default_factory=list)
    damaged_blocks: int = 0
    lost_rows: int = 0


def read(journals: Iterable[Path], digests: Sequence[Path] = ()) -> Capture:
    """With `digests`, those stand for all but the end of each journal."""
    capture, journals = Capture(), list(journals)
    bodies: dict[int, dict[int, _Batch]] = defaultdict(dict)
    ended = set()

    def add(envelope: batch.Envelope, path: Path, end: int) -> None:
        with suppress(batch.BadBatch):
            size = len(envelope.bulk)
            bodies[envelope.stream][envelope.number] = _Batch(
                batch.open_body(envelope), path, end - size, size
            )
            if envelope.last:
                ended.add(envelope.stream)
            return
        capture.damaged_blocks += 1

    latest: dict[int, batch.Envelope] = {}
    for envelope, _ in (found for path in digests for found in _envelopes(path, 0, capture)):
        if envelope.number <= latest.get(envelope.stream, envelope).number:
            latest[envelope.stream] = envelope
    for envelope in latest.values():
        add(envelope, Path(), 0)
    tail = _TAIL_BYTES + _TAIL_BYTES_A_STREAM * len(latest) // max(1, len(journals) // 8)
    for path in journals:
        start = max(0, path.stat().st_size - tail) if digests else 0
        for envelope, end in _envelopes(path, start, capture):
            covered = latest.get(envelope.stream)
            if envelope.number >= (-covered.number if covered else 0):
                add(envelope, path, end)

    while bodies:
        key, by_number = bodies.popitem()
        if not by_number:
            continue
        in_order = [by_number[number] for number in sorted(by_number)]
        capture.lost_rows += in_order[-1].body.taken
        try:
            stream = _assemble(in_order, key in ended)
        except (KeyError, TypeError, ValueError):  # it lost the facts that say what it is
            capture.damaged_blocks += len(in_order)
        else:
            capture.streams.append(stream)
            capture.lost_rows -= stream.stored_rows
    if digests:  # which leave rows out on purpose
        capture.lost_rows = capture.damaged_blocks = 0
    capture.streams.sort(key=lambda stream: stream.first.monotonic)
    return capture


def _envelopes(path: Path, start: int, capture: Capture) -> Iterator[tuple[batch.Envelope, int]]:
    """Each with the place where it ends."""
    blocks = journal.Reader(_mapped(path), start)
    for payload in blocks:
        try:
            yield batch.open_envelope(payload), blocks.position
        except batch.BadBatch:
            capture.damaged_blocks += 1
    capture.damaged_blocks += blocks.damaged


def _mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) if size else b""


def _assemble(batches: list[_Batch], ended: bool) -> Stream:
    facts: dict[str, list[batch.Fact]] = {}
    chunks = defaultdict(list)
    seen = set()
    states: dict[str, Any] = {}
    blocks = []
    for body, path, offset, size in batches:
        states |= body.states
        end = offset + size
        for about in map(batch.Block._make, body.blocks):
            if list(map(type, about)) != [str, *[int] * 6] or not 0 <= about.size <= end - offset:
                raise ValueError(about)
            blocks.append(StoredBlock(about, path, offset))
            offset += about.size
        for fact in body.facts:
            if (text := repr(fact)) not in seen:
                seen.add(text)
                facts.setdefault(fact.pop("kind"), []).append(fact)
        for table, rows in body.rows.items():
            chunks[table].append(rows)

    tables = []
    for table, described in {f["table"]: f["series"] for f in facts.pop("table", [])}.items():
        series = [Series(*fields) for fields in described]
        cells = np.frombuffer(b"".join(chunks[table]), "<f8").reshape(-1, 1 + len(series))
        tables.append(Samples(series, cells[:, 0].view("<i8"), cells[:, 1:]))
    first, latest = batches[0].body, batches[-1].body
    return Stream(facts.pop("stream")[0], first, latest, ended, facts, tables, states, blocks)
