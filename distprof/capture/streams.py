"""Reading journals back into streams: in order, without duplicates, with losses counted."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from distprof.capture import batch, journal
from distprof.capture.series import Series


@dataclass(frozen=True)
class Samples:
    series: list[Series]
    times: NDArray[np.int64]  # on the node's CLOCK_MONOTONIC
    readings: NDArray[np.float64]  # a row for each time, a column for each series


@dataclass
class Stream:
    """All that one sampler recorded between its start and its end."""

    about: batch.Fact
    first: batch.Body
    latest: batch.Body
    ended: bool
    facts: dict[str, list[batch.Fact]]
    tables: list[Samples]

    def fact(self, kind: str) -> batch.Fact | None:
        return self.facts[kind][-1] if kind in self.facts else None


@dataclass
class Capture:
    streams: list[Stream] = field(default_factory=list)
    damaged_blocks: int = 0
    lost_rows: int = 0


def read(journals: Iterable[Path]) -> Capture:
    capture = Capture()
    bodies: dict[int, dict[int, batch.Body]] = defaultdict(dict)
    ended = set()
    for path in journals:
        blocks = journal.Reader(path.read_bytes())
        for payload in blocks:
            try:
                envelope = batch.open_envelope(payload)
                bodies[envelope.stream][envelope.number] = batch.open_body(envelope)
            except batch.BadBatch:
                capture.damaged_blocks += 1
                continue
            if envelope.last:
                ended.add(envelope.stream)
        capture.damaged_blocks += blocks.damaged

    while bodies:
        key, by_number = bodies.popitem()
        if not by_number:
            continue
        in_order = [by_number[number] for number in sorted(by_number)]
        capture.lost_rows += in_order[-1].taken
        try:
            stream = _assemble(in_order, key in ended)
        except (KeyError, TypeError, ValueError):  # it lost the facts that say what it is
            capture.damaged_blocks += len(in_order)
        else:
            capture.streams.append(stream)
            capture.lost_rows -= sum(len(table.times) for table in stream.tables)
    capture.streams.sort(key=lambda stream: stream.first.monotonic)
    return capture


def _assemble(bodies: list[batch.Body], ended: bool) -> Stream:
    facts: dict[str, list[batch.Fact]] = {}
    chunks = defaultdict(list)
    seen = set()
    for body in bodies:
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
    return Stream(facts.pop("stream")[0], bodies[0], bodies[-1], ended, facts, tables)
