"""Stack samples. Perfetto draws flame graphs only for threads, so each rank is also a process."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from distprof.export.perfetto import columns
from distprof.export.perfetto.encoder import TraceWriter
from distprof.model.stacks import Path

_FIRST_SEQUENCE, _FIRST_UUID, _SAMPLES_A_PACKET = 1 << 24, 1 << 40, 20_000
_Packet = protos.TracePacket


class StackWriter:
    """Each thread has a packet sequence, which must define all that it uses."""

    def __init__(self, trace: TraceWriter) -> None:
        self._trace, self._ids = trace, 0
        self._frames: dict[str, tuple[int, bytes]] = {}  # the id, and its encoded definition
        self._stacks: dict[Path, tuple[int, bytes]] = {}

    def process(self, name: str) -> int:
        if not self._ids:  # samples are on MONOTONIC, and all else on BOOTTIME
            clocks = (protos.BUILTIN_CLOCK_MONOTONIC, protos.BUILTIN_CLOCK_BOOTTIME)
            self._add(
                _Packet(
                    clock_snapshot={"clocks": [{"clock_id": c, "timestamp": 0} for c in clocks]}
                )
            )
        self._ids += 1
        process = {"pid": self._ids, "process_name": name}
        self._add(_Packet(track_descriptor={"uuid": _FIRST_UUID + self._ids, "process": process}))
        return self._ids

    def thread(
        self,
        pid: int,
        name: str,
        paths: Sequence[Path],
        times: NDArray[np.int64],
        nodes: NDArray[np.int64],
    ) -> None:
        """`nodes` are each sample's index into `paths`."""
        self._ids += 1
        used, which = np.unique(nodes, return_inverse=True)
        own = [paths[node] for node in used.tolist()]
        ids = np.array([self._stack(path)[0] for path in own])[which]
        microseconds = times // 1000
        thread = {"pid": pid, "tid": self._ids, "thread_name": name}
        thread["reference_timestamp_us"] = int(microseconds[0])
        mapping = {
            "mappings": [{"iid": 1, "path_string_ids": [1]}],
            "mapping_paths": [{"iid": 1, "str": b""}],
        }
        self._add(
            _Packet(
                thread_descriptor=thread,
                sequence_flags=_Packet.SEQ_INCREMENTAL_STATE_CLEARED,
                interned_data=mapping,
            )
        )
        self._define(self._frames[name][1] for name in {name for path in own for name in path})
        self._define(self._stacks[path][1] for path in set(own))
        deltas = np.diff(microseconds, prepend=microseconds[0])
        for first in range(0, len(ids), _SAMPLES_A_PACKET):
            rows = slice(first, first + _SAMPLES_A_PACKET)
            samples = {
                "callstack_iid": ids[rows].tolist(),
                "timestamp_delta_us": deltas[rows].tolist(),
            }
            self._add(_Packet(streaming_profile_packet=samples))

    def _stack(self, path: Path) -> tuple[int, bytes]:
        if path not in self._stacks:
            stack = {"iid": len(self._stacks) + 1, "frame_ids": [self._frame(n) for n in path]}
            self._stacks[path] = (
                len(self._stacks) + 1,
                protos.InternedData(callstacks=[stack]).SerializeToString(),
            )
        return self._stacks[path]

    def _frame(self, name: str) -> int:
        if name not in self._frames:
            iid = len(self._frames) + 1
            definition = protos.InternedData(
                function_names=[{"iid": iid, "str": name.encode()}],
                frames=[{"iid": iid, "function_name_id": iid, "mapping_id": 1, "rel_pc": iid}],
            )
            self._frames[name] = iid, definition.SerializeToString()
        return self._frames[name][0]

    def _define(self, definitions: Iterable[bytes]) -> None:
        every = sorted(definitions)
        for first in range(0, len(every), 200):
            data = b"".join(every[first : first + 200])  # protobuf messages merge when joined
            self._add(
                _Packet(), columns.header(_Packet.INTERNED_DATA_FIELD_NUMBER, len(data)) + data
            )

    def _add(self, packet: protos.TracePacket, more: bytes = b"") -> None:
        packet.trusted_packet_sequence_id = _FIRST_SEQUENCE + self._ids
        self._trace.add_packet(packet.SerializeToString() + more)
