"""Writing counters, against the perfetto package's TraceProtoBuilder and zlib."""

import math
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

from benchmarks import Figure, interleaved, wall_time
from distprof.analysis.study import Study
from distprof.capture.run_folder import RunFolder
from distprof.export.perfetto import layout
from distprof.export.selection import Selection
from distprof.model.job import Job
from distprof.model.loading import load
from distprof.sources.rank.process_tree import SERIES
from tests.support import DISTPROF
from tests.support.built import SECOND, BuiltRun


def run(scratch: Path) -> Iterator[Figure]:
    for ranks, seconds in ((8, 900), (256, 30)):
        yield _against_builder(_capture(scratch, ranks, seconds), f"{ranks} ranks, {seconds} s")
    for ranks, seconds in ((2, 10), (64, 120), (64, 1200), (640, 120)):
        folder = _capture(scratch, ranks, seconds)
        took = min(wall_time([DISTPROF, "merge", folder.path], scratch) for _ in range(3))
        values = ranks * seconds * 10 * len(SERIES)
        yield Figure(
            f"distprof merge, {ranks} ranks, {seconds} s", f"{took:.2f} s, {values:,} values"
        )


def _against_builder(folder: RunFolder, shape: str) -> Figure:
    job = load([folder])
    s = interleaved(
        3,
        builder=_timed(lambda: _with_builder(job)),
        export=_timed(lambda: layout.encode(Selection(Study(job), None, math.inf, math.inf))),
        whole=_timed(
            lambda: layout.encode(Selection(Study(load([folder])), None, math.inf, math.inf))
        ),
    )
    values = sum(len(counter.times) for rank in job.ranks for counter in rank.counters)
    ratio = s["builder"] / s["export"]
    measured = (
        f"{values / s['export'] / 1e6:.1f} M values/s, {ratio:.1f}x the builder "
        f"({s['builder'] / s['whole']:.1f}x if only distprof also has to read the capture)"
    )
    return Figure(shape, measured, "10x", ratio >= 10)


def _timed(function: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        started = time.process_time()
        function()
        return time.process_time() - started

    return seconds


def _with_builder(job: Job) -> bytes:
    builder, kind = TraceProtoBuilder(), TrackEvent.TYPE_COUNTER
    counters = (counter for rank in job.ranks for counter in rank.counters)
    for uuid, counter in enumerate(counters, 1):
        descriptor = builder.add_packet().track_descriptor
        descriptor.uuid, descriptor.name = uuid, counter.name
        descriptor.counter.unit_name = counter.unit
        for when, value in zip(counter.times.tolist(), counter.values.tolist(), strict=True):
            packet = builder.add_packet()
            packet.timestamp, packet.trusted_packet_sequence_id = when, 1
            event = packet.track_event
            event.type, event.track_uuid, event.double_counter_value = kind, uuid, value
    return zlib.compress(builder.serialize(), 1)


def _capture(scratch: Path, ranks: int, seconds: int) -> RunFolder:
    """As samplers write it at the default rate: five rows to a batch."""
    built, random = BuiltRun(scratch / f"{ranks}x{seconds}", ranks), np.random.default_rng(1)
    for rank in range(ranks):
        recorder = built.rank(rank)
        table = recorder.table(SERIES)
        times = SECOND + np.cumsum(random.integers(99_900_000, 100_100_000, seconds * 10))
        rows = np.cumsum(random.integers(0, 10**8, (len(times), len(SERIES))), axis=0)
        for index, (when, row) in enumerate(zip(times.tolist(), rows.tolist(), strict=True)):
            table.add(when, *row)
            if index % 5 == 4:
                built.flush(recorder)
        built.end(recorder, int(times[-1]))
    return built.write()
