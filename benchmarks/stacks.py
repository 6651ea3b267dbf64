"""Call stacks at 49 Hz, beside `perf record --call-graph dwarf`, and under stress."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import Figure, output
from benchmarks.applications import gromacs, lammps
from distprof.analysis import hotspots
from distprof.capture.run_folder import RunFolder
from distprof.model.loading import load
from distprof.model.mpi import ALL_TIME
from tests.support import DISTPROF, PROGRAMS, mpis

_ROOTS = ("__libc_start_main", "start_thread", "clone")
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", **mpis.OPEN_MPI.env}


def _build(source: str, compiler: str, *flags: str) -> Path:
    return mpis.MPICH_5.build(PROGRAMS / source, "-fomit-frame-pointer", *flags, compiler=compiler)


def run(scratch: Path) -> Iterator[Figure]:
    vectorised = "-g", "-O3", "-march=native", "-fstack-arrays", "-fno-inline"
    programs = {
        "known shares": [_build("shares.cpp", "c++", "-w"), 12],
        "LAMMPS": lammps(scratch)[0],
        "GROMACS": gromacs(scratch)[0],
        "vectorised Fortran": [_build("vectors.f90", "gfortran", *vectorised)],
    }
    for name, command in programs.items():
        output([DISTPROF, "--", *command], scratch, _ENVIRONMENT)
        folder = RunFolder.find(str(scratch / "distprof-out"))
        ranks = load([folder]).ranks
        ours = {
            p: w
            for p, w in hotspots.on_core(ranks, "native", ALL_TIME).items()
            if p[0] not in ("[kernel]", "[lost]")
        }
        whole = sum(
            w for path, w in ours.items() if any(r in " ".join(path[:2]) for r in _ROOTS)
        ) / sum(ours.values())

        record = [
            "perf",
            "record",
            "-N",
            "-o",
            "perf.data",
            "-e",
            "cpu-clock:u",
            "-F",
            49,
            "--call-graph",
            "dwarf",
        ]
        output([*record, *command], scratch, _ENVIRONMENT)
        theirs = (
            output(["perf", "script", "-i", "perf.data", "--no-inline", "-F", "ip,sym"], scratch)
            .strip()
            .split("\n\n")
        )
        perfs = sum(
            any(r in " ".join(stack.splitlines()[-2:]) for r in _ROOTS) for stack in theirs
        ) / len(theirs)
        measured = f"{whole:.1%} reach the root (perf: {perfs:.1%})"
        if not perfs:
            yield Figure(name, f"{measured}, so there is no comparison")
        elif name != "known shares":
            yield Figure(name, measured, "99% of perf's", whole >= 0.99 * perfs)
        else:
            spots = {s.function: 100 * s.total_share for s in hotspots.find(ranks, ALL_TIME)}
            found = [spots[f"void solver::part<{share}>(double)"] for share in (50, 30, 20)]
            is_met = all(abs(f - share) <= 3 for f, share in zip(found, (50, 30, 20), strict=True))
            yield Figure(name, "/".join(f"{f:.1f}" for f in found), "50/30/20 within 3", is_met)
        ratio = (scratch / "perf.data").stat().st_size / folder.size()
        yield Figure(f"{name}, whole capture", f"1/{ratio:.0f} of perf.data", "1/50", ratio >= 50)

    stress = _build("stress.cpp", "c++", "-pthread")
    for _ in range(50):
        output(["timeout", 60, DISTPROF, "--stacks", 1000, "--", stress], scratch)
    yield Figure("stress at 1000 Hz", "50 runs, with no hang, crash or EINTR")
