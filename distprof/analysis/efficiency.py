"""The efficiencies of the POP Centre of Excellence. Useful time is time outside MPI."""

from typing import NamedTuple

import numpy as np

from distprof.analysis import series
from distprof.analysis.series import Window
from distprof.model.counters import Times, Values
from distprof.model.job import Job, Rank

_OUTSIDE = ("MPI_Init", "MPI_Init_thread", "MPI_Finalize")


class Efficiency(NamedTuple):
    parallel: float
    load_balance: float
    communication: float


def of(useful: Values, runtime: float) -> Efficiency | None:
    if not len(useful) or runtime <= 0 or (most := float(useful.max())) <= 0:
        return None
    mean = float(useful.mean())
    return Efficiency(min(1, mean / runtime), mean / most, min(1, most / runtime))


def span(rank: Rank) -> Window:
    """From MPI_Init to MPI_Finalize."""
    if not rank.mpi:
        return rank.start, rank.end
    end = rank.mpi.finalising or rank.mpi.seen
    return rank.mpi.initialised or end, end


def job_span(job: Job) -> Window:
    spans = [span(rank) for rank in job.ranks if rank.mpi and rank.mpi.initialised]
    if not spans:
        return job.start, job.end
    return min(start for start, _ in spans), max(end for _, end in spans)


def exact_useful_ns(rank: Rank) -> int:
    """From the totals, for the thread that drives the rank."""
    start, end = span(rank)
    if not rank.mpi or not (main := rank.mpi.main):
        return end - start
    edges = sum(total.time_ns for name, total in rank.mpi.totals.items() if name in _OUTSIDE)
    return max(0, end - start - main.time_ns + edges * (main is rank.mpi.threads[0]))


def useful_ns(rank: Rank, borders: Times) -> Values:
    """Between each two borders, from the sampled running total."""
    inside = np.clip(borders, *span(rank))
    lengths = np.diff(inside)
    in_mpi = series.rises(series.named(rank.counters, "% in MPI"), inside)
    useful: Values = lengths - np.minimum(in_mpi, lengths)
    return useful
