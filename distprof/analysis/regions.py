"""Time, efficiency and imbalance in each named region."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from distprof.analysis import efficiency, series
from distprof.analysis.efficiency import Efficiency
from distprof.analysis.series import SECOND, Window
from distprof.model.counters import Values
from distprof.model.job import Job, Rank
from distprof.model.mpi import ALL_TIME
from distprof.model.named_events import RegionTotal


class Region(NamedTuple):
    name: str
    visits: int
    time_s: Values  # by place in `job.ranks`
    useful_s: Values

    @property
    def efficiency(self) -> Efficiency | None:
        return efficiency.of(self.useful_s, float(self.time_s.max()))

    @property
    def imbalance_s(self) -> float:
        """What spreading its work evenly would save."""
        return float(self.useful_s.max() - self.useful_s.mean())


def find(job: Job, window: Window) -> list[Region]:
    """The longest first."""
    totals: dict[str, Values] = defaultdict(lambda: np.zeros((3, len(job.ranks))))
    for place, rank in enumerate(job.ranks):
        own = [p.totals for p in rank.regions] if window == ALL_TIME else _within(rank, window)
        for name, total in (item for each in own for item in each.items()):
            totals[name][:, place] += total
    regions = (
        Region(name, int(visits.sum()), time / SECOND, np.maximum(0, time - mpi) / SECOND)
        for name, (visits, time, mpi) in totals.items()
    )
    return sorted(regions, key=lambda region: -region.time_s.max())


def _within(rank: Rank, window: Window) -> list[dict[str, RegionTotal]]:
    """From the visits that were kept, and the sampled time in MPI."""
    in_mpi, found = series.named(rank.counters, "% in MPI"), []
    for process in rank.regions:
        for chunk in process.chunks():
            start, end = (np.clip(chunk[name], *window) for name in ("start", "end"))
            mpi = [
                series.at(in_mpi.times, in_mpi.readings, t) if in_mpi else 0 * t
                for t in (start, end)
            ]
            sums = np.array(
                [np.bincount(chunk["name"], w) for w in (end > start, end - start, mpi[1] - mpi[0])]
            )
            found.append(
                {
                    process.names[n]: RegionTotal(*map(int, sums[:, n]))
                    for n in np.flatnonzero(sums[0])
                }
            )
    return found
