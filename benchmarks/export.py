"""Slices with arguments and arrows, beside the `perfetto` package's builder, both compressed."""

import io
import time
from collections.abc import Iterator
from pathlib import Path

from isal import isal_zlib
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent
from perfetto.trace_builder.proto_builder import TraceProtoBuilder

from benchmarks import Figure, interleaved
from distprof.contract.records import Role
from distprof.export.perfetto import mpi
from distprof.export.perfetto.encoder import TraceWriter
from distprof.model import timeline
from distprof.model.loading import load
from tests.support.generated import generate

_ARGUMENTS = ("peer", "tag", "bytes", "comm")


def run(scratch: Path) -> Iterator[Figure]:
    calls = timeline.build(load([generate(scratch, 64, 300_000)]).ranks)
    names = ("start", "end", "lane", "function", "role", *_ARGUMENTS)
    rows = list(zip(*(calls.events[name].tolist() for name in names), strict=True))

    def ours() -> float:
        started, trace = time.process_time(), TraceWriter(io.BytesIO())
        mpi.write(trace, calls, [trace.track("MPI") for _ in calls.lanes])  # it also matches them
        trace.finish()
        return time.process_time() - started

    def theirs() -> float:
        started, builder = time.process_time(), TraceProtoBuilder()

        def add(when: int, kind: int, lane: int) -> TrackEvent:
            packet = builder.add_packet()
            packet.timestamp, packet.trusted_packet_sequence_id = when, 1
            event = packet.track_event
            event.type, event.track_uuid = kind, lane + 1
            return event

        for number, (start, end, lane, function, role, *values) in enumerate(rows):
            event = add(start, TrackEvent.TYPE_SLICE_BEGIN, lane)
            event.name_iid = function + 1
            for name, value in enumerate(values[2 * (role == Role.COLLECTIVE) :], 1):
                event.debug_annotations.add(name_iid=name, int_value=value)
            if role == Role.SEND:
                event.flow_ids.append(number)
            elif role == Role.RECEIVE:
                add(end - 1, TrackEvent.TYPE_INSTANT, lane).terminating_flow_ids.append(number)
            add(end, TrackEvent.TYPE_SLICE_END, lane)
        isal_zlib.compress(builder.serialize(), 1)
        return time.process_time() - started

    seconds = interleaved(3, ours=ours, theirs=theirs)
    ratio = seconds["theirs"] / seconds["ours"]
    measured = f"{len(rows) / seconds['ours'] / 1e6:.1f} million a second, {ratio:.1f}x the builder"
    yield Figure("MPI calls", measured, "10x", ratio >= 10)
