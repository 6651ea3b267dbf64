"""How much later a job starts and ends."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import Figure, interleaved, output, wall_time
from tests.support import DISTPROF, PROGRAMS, mpis


def run(scratch: Path) -> Iterator[Figure]:
    def until_running(*prefix: object) -> float:
        before = time.time_ns()
        return (int(output([*prefix, "date", "+%s%N"], scratch)) - before) / 1e6

    exec_rest = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
    ms = interleaved(
        40,
        python=lambda: until_running(sys.executable, "-c", exec_rest),
        distprof=lambda: until_running(DISTPROF, "--"),
    )
    ratio = ms["distprof"] / ms["python"]
    measured = f"{ms['distprof']:.1f} ms, {ratio:.2f}x a bare Python's {ms['python']:.1f} ms"
    yield Figure("application start", measured, "2x", ratio <= 2)

    for mpi in mpis.ALL:
        if mpi.is_installed:
            yield _empty_job(mpi, scratch)


def _empty_job(mpi: mpis.Mpi, scratch: Path) -> Figure:
    app = mpi.build(PROGRAMS / "hello.c")
    s = interleaved(
        9,
        bare=lambda: wall_time([*mpi.command(2), app], scratch),
        distprof=lambda: wall_time([*mpi.command(2), DISTPROF, "--", app], scratch),
    )
    added = s["distprof"] - s["bare"]
    measured = f"{added:+.2f} s on {s['bare']:.2f} s"
    return Figure(f"empty 2-rank job, {mpi.name}", measured, "+0.5 s", added <= 0.5)
