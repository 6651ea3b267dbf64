"""Time added to each MPI call, beside EZTrace: Open MPI, 2 ranks on 2 cores."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import Figure, interleaved, output
from distprof.capture.run_folder import RunFolder
from distprof.model.loading import load
from tests.support import DISTPROF, PROGRAMS, mpis

_LOOPS = {
    "self": ("Irecv, Isend and Waitall to self", 6_000_000),
    "pingpong": ("ping-pong", 2_000_000),
    "allreduce": ("Allreduce", 1_000_000),
    "test": ("a Test loop", 6_000_000),
    "pending": ("10,000 pending requests", 2_000_000),
    "threads": ("4 threads", 2_400_000),
}
_TOOLS = {
    "bare": [],
    "auto": [DISTPROF, "--"],
    "all": [DISTPROF, "--mpi", "all", "--"],
    "eztrace": ["eztrace", "-t", "openmpi"],
}


def run(scratch: Path) -> Iterator[Figure]:
    mpi = mpis.OPEN_MPI
    program = mpi.build(PROGRAMS / "loops.c", "-pthread", "-w")
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    mpirun = ["taskset", "-c", cores, *mpi.command(2), "--mca", "mpi_yield_when_idle", "0"]

    def ns_a_call(tool: str, kind: str, calls: int) -> float:
        shutil.rmtree(scratch / tool, ignore_errors=True)
        (scratch / tool).mkdir()
        lines = output([*mpirun, *_TOOLS[tool], program, kind, calls], scratch / tool).splitlines()
        return float(next(line for line in lines if line[:1].isdigit()))

    for kind, (title, calls) in _LOOPS.items():
        if kind not in os.environ.get("LOOPS", kind):
            continue
        ns = interleaved(
            5 if kind == "self" else 3, **{t: partial(ns_a_call, t, kind, calls) for t in _TOOLS}
        )
        theirs = ns["eztrace"] - ns["bare"]
        for mode, target in (("auto", 0.25), ("all", 0.5)):
            ours = ns[mode] - ns["bare"]
            measured = (
                f"+{ours:.0f} ns on {ns['bare']:.0f}, {ours / theirs:.2f}x EZTrace's +{theirs:.0f}"
            )
            goal = (f"{target}x", ours / theirs <= target) if kind == "self" else ("", None)
            yield Figure(f"{title}, {mode}", measured, *goal)
        if kind == "self":
            folder = RunFolder.find(str(scratch / "all/distprof-out"))
            ours, theirs = (
                _size(path) / (2 * calls) for path in (folder.capture, scratch / "eztrace")
            )
            lost = load([folder]).quality.lost
            measured = f"{ours:.1f} (EZTrace: {theirs:.0f}), {lost} calls lost"
            yield Figure("bytes for each call, all", measured, "8", ours <= 8 and not lost)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))
