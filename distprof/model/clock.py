"""From a node's monotonic clock to the job's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MAX_DRIFT = 500e-6  # the most that the kernel slews a clock
# NTP changes a clock's rate about once a minute at most, so each piece is taken as straight.
_PIECE_NS, _MIN_PROBES, _MAX_PROBES = 60e9, 4, 64
_SLOPES_TRIED = 65


@dataclass(frozen=True)
class Clock:
    """job time = local time + offset + a correction that is linear between knots."""

    offset: int
    error_ns: int | None = None
    drift_ppm: float | None = None
    knots: NDArray[np.float64] | None = None
    corrections: NDArray[np.float64] | None = None

    def to_job(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.knots is None or self.corrections is None:
            return times + self.offset
        corrections = np.interp(times, self.knots, self.corrections)
        return times + self.offset + np.rint(corrections).astype(np.int64)

    def at(self, time: int) -> int:
        return int(self.to_job(np.array([time], np.int64))[0])


def fit(probes: list[tuple[int, int, int]], span: tuple[int, int], epoch: int) -> Clock:
    """Each probe is (local time, least and greatest possible offset of the reference clock).

    `span` is the local time to cover, and `epoch` the job time at the reference's zero.
    """
    rows = np.array(sorted(probes), np.int64)
    base = int(rows[0, 1])
    times, lows, highs = (rows - [0, base, base]).T.astype(np.float64)
    count = min(round((times[-1] - times[0]) / _PIECE_NS), len(times) // _MIN_PROBES)
    pieces = np.array_split(np.arange(len(times)), max(1, count, len(times) // _MAX_PROBES))
    borders = [(times[piece[0] - 1] + times[piece[0]]) / 2 for piece in pieces[1:]]
    knots = np.array([min(span[0], times[0]), *borders, max(span[1], times[-1]) + 1])

    # For each piece, at each of its two ends: the estimate, and the least and most it can be.
    ends = np.array(
        [_line(times[p], lows[p], highs[p], knots[i : i + 2]) for i, p in enumerate(pieces)]
    )
    estimates = ends[:, 0]
    inner = (estimates[:-1, 1] + estimates[1:, 0]) / 2
    corrections = np.concatenate([estimates[0, :1], inner, estimates[-1, 1:]])
    used = np.column_stack([corrections[:-1], corrections[1:]])
    error = max((used - ends[:, 1]).max(), (ends[:, 2] - used).max())
    # Positive when the node's clock runs fast.
    drift = (corrections[0] - corrections[-1]) / (knots[-1] - knots[0]) * 1e6
    return Clock(epoch + base, int(np.ceil(error)), float(drift), knots, corrections)


def _line(
    times: NDArray[np.float64],
    lows: NDArray[np.float64],
    highs: NDArray[np.float64],
    ends: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Of the lines that pass between all lows and highs: the likeliest, lowest and highest."""
    times, ends = times - times[0], ends - times[0]
    earlier, later = np.triu_indices(len(times), 1)
    apart = np.maximum(1, times[later] - times[earlier])
    least = ((lows[later] - highs[earlier]) / apart).max(initial=-_MAX_DRIFT)
    most = ((highs[later] - lows[earlier]) / apart).min(initial=_MAX_DRIFT)
    slopes = np.append(np.linspace(least, most, _SLOPES_TRIED), np.clip(0, *sorted((least, most))))
    floors = (lows - slopes[:, None] * times).max(axis=1)
    ceilings = (highs - slopes[:, None] * times).min(axis=1)
    # Disciplined clocks hardly drift, so believe in drift only when the probes demand it.
    best = -1 if least <= 0 <= most else int(np.argmax(ceilings - floors))
    rises = slopes[:, None] * ends
    extremes = np.concatenate([floors[:, None] + rises, ceilings[:, None] + rises])
    estimate = (floors[best] + ceilings[best]) / 2 + rises[best]
    # Where no straight line fits, widen the bounds by as much as the best one misses.
    miss = max(0.0, floors[best] - ceilings[best])
    return np.array([estimate, extremes.min(axis=0) - miss, extremes.max(axis=0) + miss])
