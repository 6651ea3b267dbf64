"""Roll-ups: one batch that stands for a stream's whole past, for readers in a hurry."""

from typing import Any

from distprof.capture.batch import Fact

_ROWS = 64  # of each table: between this many and twice as many, evenly spread
_LEFT_OUT = ("stack_tree", "gpu_process")


class History:
    """Most series are running totals, so a few of their rows still give exact rates."""

    def __init__(self) -> None:
        self.states: dict[str, Any] = {}
        self._rows: dict[int, list[bytes]] = {}
        self._latest: dict[int, bytes] = {}
        self._seen: dict[int, int] = {}
        self._strides: dict[int, int] = {}

    def add(self, table: int, rows: list[bytes]) -> None:
        kept, stride = self._rows.setdefault(table, []), self._strides.setdefault(table, 1)
        seen = self._seen.get(table, 0)
        kept += rows[-seen % stride :: stride]
        self._seen[table], self._latest[table] = seen + len(rows), rows[-1]
        while len(kept) > 2 * _ROWS:
            kept[:] = kept[::2]
            self._strides[table] *= 2

    def rows(self) -> dict[int, bytes]:
        return {
            t: b"".join(dict.fromkeys([*rows, self._latest[t]])) for t, rows in self._rows.items()
        }


def essential(facts: list[Fact]) -> list[Fact]:
    probes = [fact for fact in facts if fact["kind"] == "clock"]
    others = [fact for fact in facts if fact["kind"] not in ("clock", *_LEFT_OUT)]
    return others + probes[:: len(probes) // _ROWS + 1]
