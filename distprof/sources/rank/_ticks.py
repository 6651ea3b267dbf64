"""From the preloaded library's ticks to CLOCK_MONOTONIC."""

import ctypes
import time
from array import array
from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

_KNOTS_APART_NS = 400_000_000


class TickClock:
    """Straight between pairs of readings, so it follows the kernel as that adjusts its rate."""

    def __init__(self, library: str | None, first_tick: int, first_ns: int) -> None:
        """Without a library, ticks are nanoseconds already."""
        self._read_pair = ctypes.CDLL(library).distprof_clock_pair if library else None
        self._pair = (ctypes.c_int64 * 2)()
        self._first_tick, self._first_ns = first_tick, first_ns
        self._ticks, self._ns = array("d", [0]), array("d", [0])  # since the first pair
        self.ns_per_tick = 1.0

    def now(self) -> int:
        """In ticks. All ticks up to this one can then be converted."""
        if self._read_pair:
            self._read_pair(self._pair)
        else:
            self._pair[:] = [time.monotonic_ns()] * 2
        tick, ns = self._pair
        if len(self._ns) > 1 and self._ns[-1] - self._ns[-2] < _KNOTS_APART_NS:
            del self._ticks[-1], self._ns[-1]
        self._ticks.append(tick - self._first_tick)
        self._ns.append(ns - self._first_ns)
        self.ns_per_tick = self._ns[-1] / self._ticks[-1]
        return int(tick)

    def to_ns(self, ticks: NDArray[np.int64]) -> NDArray[np.int64]:
        since = ticks - self._first_tick
        knot = max(0, bisect_right(self._ticks, since.min()) - 1)
        if knot >= len(self._ticks) - 2:  # as nearly always
            (tick, later_tick), (ns, later_ns) = self._ticks[-2:], self._ns[-2:]
            slope = (later_ns - ns) / (later_tick - tick)
            converted = since * slope
            converted += ns - tick * slope
        else:
            converted = np.interp(since, self._ticks[knot:], self._ns[knot:])
        result: NDArray[np.int64] = converted.astype(np.int64)
        result += self._first_ns
        return result

    def at(self, tick: int) -> int | None:
        """None for 0, which means "not yet"."""
        if not tick:
            return None
        since = tick - self._first_tick
        knot = min(max(1, bisect_right(self._ticks, since)), len(self._ticks) - 1)
        (first, second), (low, high) = self._ticks[knot - 1 :][:2], self._ns[knot - 1 :][:2]
        return self._first_ns + int(low + (since - first) * (high - low) / (second - first))
