"""How much slower jobs run with all defaults, on every core, with ranks pinned."""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import Figure, output
from tests.support import DISTPROF, PROGRAMS, mpis

_PAIRS = int(os.environ.get("PAIRS", 12))
_JOBS = {
    "LAMMPS-like: a halo exchange every 2 ms": ("halo", 2000),
    "an Allreduce every 20 us": ("reduce", 20),
}


def run(scratch: Path) -> Iterator[Figure]:
    mpi, cores = mpis.OPEN_MPI, len(os.sched_getaffinity(0))
    mpirun = [
        *mpi.command(cores),
        "--mca",
        "mpi_yield_when_idle",
        "0",
        "--use-hwthread-cpus",
        "--bind-to",
        "hwthread",
    ]
    program = mpi.build(PROGRAMS / "steps.c")
    for title, (kind, microseconds) in _JOBS.items():
        app, ratios = [program, kind, microseconds, 3_000_000 // microseconds], []
        for pair in range(_PAIRS):
            tools = [[], [DISTPROF, "--"]]
            seconds = {
                len(t): float(output([*mpirun, *t, *app], scratch))
                for t in tools[:: 1 if pair % 2 else -1]
            }
            ratios.append(100 * (seconds[2] / seconds[0] - 1))
        mean, margin = statistics.mean(ratios), 2.2 * statistics.stdev(ratios) / _PAIRS**0.5
        yield Figure(
            f"{title}, {cores} ranks", f"{mean:+.1f}% +- {margin:.1f} (95%)", "1%", mean <= 1
        )
