"""Clock error between two busy nodes of the cluster rig (needs root)."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import Figure, output
from distprof.capture.run_folder import RunFolder
from tests.support import PROGRAMS, RIGS, mpis, skewed

_CASES = {
    "true clocks": {},
    "a wall clock 3 s wrong": {"wall_error_s": 3},
    "a clock that drifts by 50 ppm": {"drift_ppm": 50},
}


def run(scratch: Path) -> Iterator[Figure]:
    if os.geteuid():
        yield Figure("not measured", "run it as root")
        return
    mpi = mpis.MPICH_5
    app = mpi.build(PROGRAMS / "spin.c")
    for case, fault in _CASES.items():
        results = []
        for _ in range(5):
            skew = skewed.Skew(drift_zero=time.monotonic_ns(), **fault)
            job = [*mpi.command(2, nodes=2), skew.install(scratch), "--", app, 5]
            output([RIGS / "cluster/cluster", "--", *job], scratch)
            results.append(skew.error_and_bound(RunFolder.find(f"{scratch}/distprof-out")))
        error, bound = (max(each) / 1e3 for each in zip(*results, strict=True))
        measured = f"at most {error:.0f} us in 5 runs, with stated bounds up to {bound:.0f} us"
        yield Figure(case, measured, "50 us", error <= 50)
