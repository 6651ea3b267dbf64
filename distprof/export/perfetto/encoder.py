"""Writes a compressed Perfetto trace of nested tracks, slices and counters.

    trace = TraceWriter(file)
    room = trace.track("room")
    trace.counter("Temperature", room, "C", times, values)
    trace.slice(trace.track("Door", room), "open", start, end, {"by": "the cat"})
    trace.finish()

Tracks appear in the order in which they are made.
"""

from collections.abc import Mapping
from typing import Any, BinaryIO, NewType

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from distprof.export.perfetto import columns

Track = NewType("Track", int)

_CHUNK_BYTES = 400_000  # Perfetto limits a compressed packet to 512 KB
_CHUNK_COUNTERS = 12_000
_SEQUENCE = 1
_Packet, _Event = protos.TracePacket, protos.TrackEvent
_PACKET = protos.Trace.PACKET_FIELD_NUMBER


class TraceWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tracks = 0
        self._messages = protos.Trace()  # descriptors and single events, not yet written
        # Short counters share a chunk: numpy is slow on a few values at a time.
        self._counters: list[tuple[Track, NDArray[np.int64], NDArray[np.float64]]] = []
        self._counter_values = 0

    def track(self, name: str, parent: Track | None = None) -> Track:
        return Track(self._describe(name, parent).uuid)

    def counter(
        self,
        name: str,
        parent: Track,
        unit: str,
        times: NDArray[np.int64],
        values: NDArray[np.float64],
        scale_with: str = "",
    ) -> None:
        """Counters with the same `scale_with` are drawn to one scale."""
        descriptor = self._describe(name, parent)
        if unit == "B":
            descriptor.counter.unit = protos.CounterDescriptor.UNIT_SIZE_BYTES
        else:
            descriptor.counter.unit_name = unit
        if scale_with:
            descriptor.counter.y_axis_share_key = scale_with
        track, start = Track(descriptor.uuid), 0
        while start < len(times):
            end = min(len(times), start + _CHUNK_COUNTERS - self._counter_values)
            self._counters.append((track, times[start:end], values[start:end]))
            self._counter_values += end - start
            start = end
            if self._counter_values == _CHUNK_COUNTERS:
                self._flush()

    def slice(
        self, track: Track, name: str, start: int, end: int, arguments: Mapping[str, object]
    ) -> None:
        event = self._event(track, _Event.TYPE_SLICE_BEGIN, start)
        event.name = name
        for key, value in arguments.items():
            if value is None:
                continue
            annotation = event.debug_annotations.add(name=key)
            if isinstance(value, int):
                annotation.int_value = value
            elif isinstance(value, float):
                annotation.double_value = value
            else:
                annotation.string_value = str(value)
        self._event(track, _Event.TYPE_SLICE_END, end)

    def finish(self) -> None:
        self._flush()

    def _describe(self, name: str, parent: Track | None) -> Any:
        self._tracks += 1
        descriptor = self._messages.packet.add().track_descriptor
        descriptor.uuid = descriptor.sibling_order_rank = self._tracks
        descriptor.name = name
        descriptor.child_ordering = protos.TrackDescriptor.EXPLICIT
        descriptor.sibling_merge_behavior = protos.TrackDescriptor.SIBLING_MERGE_BEHAVIOR_NONE
        if parent:
            descriptor.parent_uuid = parent
        return descriptor

    def _event(self, track: Track, kind: int, when: int) -> Any:
        packet = self._messages.packet.add(timestamp=when, trusted_packet_sequence_id=_SEQUENCE)
        packet.track_event.type, packet.track_event.track_uuid = kind, track
        return packet.track_event

    def _flush(self) -> None:
        """Descriptors go first: Perfetto drops the values of a counter that it does not know."""
        chunk = bytearray()
        for packet in self._messages.packet:
            data = packet.SerializeToString()
            if len(chunk) + len(data) > _CHUNK_BYTES:
                self._write(chunk)
                chunk.clear()
            chunk += columns.header(_PACKET, len(data)) + data
        self._write(chunk)
        self._messages = protos.Trace()
        if self._counters:
            self._write(self._encode_counters())
            self._counters, self._counter_values = [], 0

    def _encode_counters(self) -> memoryview:
        tracks, times, values = zip(*self._counters, strict=True)
        shape = columns.message(
            _PACKET,
            columns.varint(_Packet.TIMESTAMP_FIELD_NUMBER, np.concatenate(times)),
            columns.constant(_Packet.TRUSTED_PACKET_SEQUENCE_ID_FIELD_NUMBER, _SEQUENCE),
            columns.message(
                _Packet.TRACK_EVENT_FIELD_NUMBER,
                columns.constant(_Event.TYPE_FIELD_NUMBER, _Event.TYPE_COUNTER),
                columns.varint(
                    _Event.TRACK_UUID_FIELD_NUMBER, np.repeat(tracks, list(map(len, times)))
                ),
                columns.fixed64(_Event.DOUBLE_COUNTER_VALUE_FIELD_NUMBER, np.concatenate(values)),
            ),
        )
        return columns.render(shape, self._counter_values)

    def _write(self, packets: bytearray | memoryview) -> None:
        if packets:
            deflated = isal_zlib.compress(packets, 1)
            inner = columns.header(_Packet.COMPRESSED_PACKETS_FIELD_NUMBER, len(deflated))
            self._file.write(columns.header(_PACKET, len(inner) + len(deflated)) + inner)
            self._file.write(deflated)
