"""Writes a compressed Perfetto trace of nested tracks, slices and counters.

    trace = TraceWriter(file)
    room = trace.track("room")
    trace.counter("Temperature", room, "C", times, values)
    trace.slice(trace.track("Door", room), "open", start, end, {"by": "the cat"})
    trace.events(Events(tracks, trace.names(["knock"])[kinds], starts, ends, {"dB": levels}))
    trace.finish()

Tracks appear in the order in which they are made.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple, NewType

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from distprof.export.perfetto import columns

Track = NewType("Track", int)

_CHUNK_BYTES = 400_000  # Perfetto limits a compressed packet to 512 KB
_CHUNK_COUNTERS = 12_000
_INTERNED_A_PACKET = 64
_Packet, _Event = protos.TracePacket, protos.TrackEvent
_PACKET = protos.Trace.PACKET_FIELD_NUMBER


class Labels(NamedTuple):
    ids: NDArray[Any]  # from `TraceWriter.labels`


class Events(NamedTuple):
    """Columns of slices. In arguments and arrows, a negative integer or NaN means there is none.

    They are written out of order, so on one track no two slices may share a time.
    """

    tracks: NDArray[Any]
    names: NDArray[Any]  # from `TraceWriter.names`
    starts: NDArray[np.int64]
    ends: NDArray[np.int64] | None  # None for instants
    arguments: Mapping[str, NDArray[Any] | Labels] = {}
    arrows_from: NDArray[Any] | None = None  # an arrow joins the two events with its number
    arrows_to: NDArray[Any] | None = None


class TraceWriter:
    def __init__(self, file: BinaryIO, member: int = 0, members: int = 1) -> None:
        """Several writers may share the work by making the same calls. Join their files."""
        self._file, self.is_leader = file, member == 0
        self._member, self._members, self._turns = member, members, 0
        self._sequence = 1 + member
        self._tracks = 0
        self._chunk = bytearray()
        self._messages = protos.Trace()  # descriptors and single events, not yet written
        # Short counters share a chunk: numpy is slow on a few values at a time.
        self._counters: list[tuple[Track, NDArray[np.int64], NDArray[np.float64]]] = []
        self._counter_values = 0
        self._interned: dict[str, dict[str, int]] = {}
        self._packet().sequence_flags = _Packet.SEQ_INCREMENTAL_STATE_CLEARED

    def take_turn(self) -> bool:
        """True for one of the writers."""
        self._turns += 1
        return self._turns % self._members == self._member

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

    def names(self, texts: Iterable[str]) -> NDArray[np.int32]:
        return self._intern("event_names", "name", texts)

    def labels(self, texts: Iterable[str]) -> NDArray[np.int32]:
        return self._intern("debug_annotation_string_values", "str", texts)

    def events(self, events: Events, wanted: NDArray[np.bool_] | None = None) -> None:
        """Unlike the other methods, this is for one writer alone to call."""
        name_ids = self._intern("debug_annotation_names", "name", events.arguments).tolist()
        self._flush_messages()
        optional = [
            _argument(*pair) for pair in zip(name_ids, events.arguments.values(), strict=True)
        ]
        for field, arrows in (
            (_Event.FLOW_IDS_FIELD_NUMBER, events.arrows_from),
            (_Event.TERMINATING_FLOW_IDS_FIELD_NUMBER, events.arrows_to),
        ):
            if arrows is not None:
                optional.append(_arrow(field, arrows))
        # Events with the same fields have one shape, and are encoded together.
        shapes = (
            np.ones(len(events.starts), np.uint64) if wanted is None else wanted.astype(np.uint64)
        )
        remaining = np.flatnonzero(shapes)
        present = [~np.isnan(c) if c.dtype.kind == "f" else c >= 0 for c, _ in optional]
        for has in present:
            shapes *= np.uint64(0x9E3779B97F4A7C15)
            shapes += has
        while len(remaining):
            is_alike = shapes[remaining] == shapes[remaining[0]]
            rows, remaining = remaining[is_alike], remaining[~is_alike]
            fields = [
                encode(column[rows])
                for has, (column, encode) in zip(present, optional, strict=True)
                if has[rows[0]]
            ]
            self._write_events(events, rows, fields)

    def _write_events(
        self, events: Events, rows: NDArray[np.intp], fields: list[columns.Shape]
    ) -> None:
        tracks = columns.varint(_Event.TRACK_UUID_FIELD_NUMBER, events.tracks[rows])
        name = columns.varint(_Event.NAME_IID_FIELD_NUMBER, events.names[rows])
        kind = _Event.TYPE_INSTANT if events.ends is None else _Event.TYPE_SLICE_BEGIN
        shape = _event_packet(self._sequence, events.starts[rows], kind, tracks, name, *fields)
        if events.ends is not None:
            shape += _event_packet(self._sequence, events.ends[rows], _Event.TYPE_SLICE_END, tracks)
        for packets in columns.render(shape, len(rows), _CHUNK_BYTES):
            self._write(packets)

    def _intern(self, table: str, field: str, texts: Iterable[str]) -> NDArray[np.int32]:
        known, ids = self._interned.setdefault(table, {}), []
        entries = None
        for text in texts:
            if text not in known:
                if entries is None or len(entries) == _INTERNED_A_PACKET:
                    entries = getattr(self._packet().interned_data, table)
                known[text] = len(known) + 1
                entries.add(iid=known[text], **{field: text.encode() if field == "str" else text})
            ids.append(known[text])
        return np.array(ids, np.int32)

    def _packet(self) -> Any:
        return self._messages.packet.add(trusted_packet_sequence_id=self._sequence)

    def add_packet(self, data: bytes) -> None:
        if len(self._chunk) + len(data) > _CHUNK_BYTES:
            self._write(self._chunk)
            self._chunk.clear()
        self._chunk += columns.header(_PACKET, len(data)) + data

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
        packet = self._packet()
        packet.timestamp = when
        packet.track_event.type, packet.track_event.track_uuid = kind, track
        return packet.track_event

    def _flush_messages(self) -> None:
        for packet in self._messages.packet:
            if self.is_leader or packet.sequence_flags or packet.HasField("interned_data"):
                self.add_packet(packet.SerializeToString())
        self._write(self._chunk)
        self._chunk.clear()
        self._messages = protos.Trace()

    def _flush(self) -> None:
        """Descriptors go first: Perfetto drops the values of a counter that it does not know."""
        self._flush_messages()
        if self._counters:
            if self.take_turn():
                self._write_counters()
            self._counters, self._counter_values = [], 0

    def _write_counters(self) -> None:
        tracks, times, values = zip(*self._counters, strict=True)
        shape = _event_packet(
            self._sequence,
            np.concatenate(times),
            _Event.TYPE_COUNTER,
            columns.varint(
                _Event.TRACK_UUID_FIELD_NUMBER, np.repeat(tracks, list(map(len, times)))
            ),
            columns.fixed64(_Event.DOUBLE_COUNTER_VALUE_FIELD_NUMBER, np.concatenate(values)),
        )
        for packets in columns.render(shape, self._counter_values, _CHUNK_BYTES):
            self._write(packets)

    def _write(self, packets: bytearray | memoryview) -> None:
        if packets:
            deflated = isal_zlib.compress(packets, 1)
            inner = columns.header(_Packet.COMPRESSED_PACKETS_FIELD_NUMBER, len(deflated))
            self._file.write(columns.header(_PACKET, len(inner) + len(deflated)) + inner)
            self._file.write(deflated)


_Optional = tuple[NDArray[Any], Callable[[NDArray[Any]], columns.Shape]]


def _event_packet(
    sequence: int, times: NDArray[np.int64], kind: int, *fields: columns.Shape
) -> columns.Shape:
    return columns.message(
        _PACKET,
        columns.varint(_Packet.TIMESTAMP_FIELD_NUMBER, times),
        columns.constant(_Packet.TRUSTED_PACKET_SEQUENCE_ID_FIELD_NUMBER, sequence),
        columns.message(
            _Packet.TRACK_EVENT_FIELD_NUMBER,
            columns.constant(_Event.TYPE_FIELD_NUMBER, kind),
            *fields,
        ),
    )


def _argument(name_id: int, values: NDArray[Any] | Labels) -> _Optional:
    annotation = protos.DebugAnnotation

    def encode(column: NDArray[Any]) -> columns.Shape:
        if column.dtype.kind == "f":
            value = columns.fixed64(annotation.DOUBLE_VALUE_FIELD_NUMBER, column)
        elif isinstance(values, Labels):
            value = columns.varint(annotation.STRING_VALUE_IID_FIELD_NUMBER, column)
        else:
            value = columns.varint(annotation.INT_VALUE_FIELD_NUMBER, column)
        name = columns.constant(annotation.NAME_IID_FIELD_NUMBER, name_id)
        return columns.message(_Event.DEBUG_ANNOTATIONS_FIELD_NUMBER, name, value)

    return values.ids if isinstance(values, Labels) else values, encode


def _arrow(field: int, numbers: NDArray[Any]) -> _Optional:
    return numbers, lambda column: columns.fixed64(field, column.astype(np.uint64))
