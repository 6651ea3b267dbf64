"""Merging generated captures of 1,024 ranks, alone and in parallel."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import Figure, output, wall_time
from tests.support import DISTPROF, RIGS, environment, mpis
from tests.support.generated import generate

_SLOW = 777


def _merge(run: Path) -> tuple[float, float]:
    started = time.perf_counter()
    merge = subprocess.Popen([DISTPROF, "merge", run], env=environment(), stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(merge.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def run(scratch: Path) -> Iterator[Figure]:
    small, large = (generate(scratch / str(n), 1024, n * 10**6, _SLOW) for n in (10, 100))
    (few_s, few_mb), (many_s, many_mb) = _merge(small.path), _merge(large.path)
    yield Figure("10 million events", f"{few_s:.1f} s, {few_mb:.0f} MB")
    measured = f"{many_s:.1f} s ({many_s / few_s:.1f}x), {many_mb:.0f} MB"
    yield Figure(
        "100 million events", measured, "11x, 1 GB", many_s <= 11 * few_s and many_mb < 1000
    )
    named = json.loads(large.report.read_text())["findings"][0]["ranks"]
    size = large.trace.stat().st_size / 1e6
    yield Figure(
        "its trace and report",
        f"{size:.0f} MB; blames {named}",
        f"200 MB; [{_SLOW}]",
        size <= 200 and named == [_SLOW],
    )

    mpi, cores = mpis.OPEN_MPI, len(os.sched_getaffinity(0))
    for ranks in sorted({2, min(cores, 16)}):
        command = [
            *mpi.command(ranks),
            "env",
            *mpi.for_mpi4py(scratch),
            DISTPROF,
            "merge",
            large.path,
        ]
        speedup = many_s / wall_time(command, scratch)
        yield Figure(
            f"on {ranks} cores",
            f"{speedup:.2f}x",
            *(("1.7x", speedup >= 1.7) if ranks == 2 else ()),
        )

    if shutil.which("chromium"):
        count = (
            "select count(*) from slice s join track t on t.id = track_id join track r on r.id = "
            f"t.parent_id where r.name = 'rank {_SLOW}' and s.name glob 'MPI_*'"
        )
        sizes = (
            "(select count(*) from slice) + (select count(*) from counter) e, (select count(*) "
            "from track) t"
        )
        script = f"""(async (s) => {{ const r = (await app.trace.engine.query(
            "select ({count}) n, {sizes}")).firstRow({{n: 0, e: 0, t: 0}});
            return JSON.stringify([s, r.n, r.e, r.t]) }})(performance.now() / 1000)"""
        said = output(
            [RIGS / "perfetto/screenshot", large.trace, "trace.png", "--script", script], scratch
        )
        seconds, whole, events, tracks = json.loads(said.splitlines()[-1])
        measured = (
            f"opens in {seconds:.0f} s, with {events:,} events on {tracks:,} tracks; {whole:,} "
            f"calls of rank {_SLOW}"
        )
        yield Figure(
            "the Perfetto UI", measured, "60 s, all 97,656", seconds < 60 and whole == 97_656
        )
