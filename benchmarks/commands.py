"""Every command on a small run, and 100 short jobs in a row."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import Figure, interleaved, output, wall_time
from tests.support import DISTPROF, PROGRAMS, mpis
from tests.support.generated import generate


def run(scratch: Path) -> Iterator[Figure]:
    mpi = mpis.MPICH_5
    for _ in range(100):
        output(
            ["timeout", 60, *mpi.command(2), DISTPROF, "--", mpi.build(PROGRAMS / "traffic.c")],
            scratch,
        )
    runs = [path.parent for path in scratch.glob("distprof-out/hydra*/trace.pftrace")]
    reports = [json.loads((path / "report.json").read_text()) for path in runs]
    whole = sum([len(r["mpi"]["calls"]) for r in each["ranks"]] == [15, 15] for each in reports)
    yield Figure("short jobs with a complete trace", str(whole), "100", whole == 100)

    output(
        [
            *mpi.command(2),
            DISTPROF,
            "-o",
            "small",
            "--",
            mpi.build(PROGRAMS / "faults.c", "-g"),
            "work",
        ],
        scratch,
    )
    generate(scratch / "large", 64, 2_000_000)
    for name in ("small", "large"):
        commands = {
            "report": [DISTPROF, "report", name],
            "top": [DISTPROF, "top", name],
            "merge": [DISTPROF, "merge", name],
            "merge to rocpd": [DISTPROF, "merge", name, "--format", "rocpd"],
            "load and mpi_calls": [
                sys.executable,
                "-c",
                f"import distprof; distprof.load({name!r}).mpi_calls()",
            ],
        }
        if name == "small":
            commands["merge to folded"] = [DISTPROF, "merge", name, "--format", "folded"]
            commands["--help"] = [DISTPROF, "--help"]
        seconds = interleaved(1, **{k: partial(wall_time, v, scratch) for k, v in commands.items()})
        yield Figure(
            name, ", ".join(f"{command} {time:.2f} s" for command, time in seconds.items())
        )
