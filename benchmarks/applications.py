"""Real applications: their results under distprof, and their call counts beside EZTrace's."""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import Figure, output
from distprof.capture.run_folder import RunFolder
from distprof.model.loading import load
from tests.support import DISTPROF, ROOT, mpis

# EZTrace 2.0 crashes on the null counts that GROMACS may pass to these, so it does not get them.
_BYPASS = "".join(
    f"int PMPI_{name}(); int MPI_{name}(long {', long '.join('abcdefghi')})"
    f"{{ return PMPI_{name}({', '.join('abcdefghi')}); }}\n"
    for name in ("Scatterv", "Gatherv")
)
_BEHIND_BYPASS = 'LD_PRELOAD=$PWD/../bypass.so:$LD_PRELOAD exec "$0" "$@"'
_WATER = '#include "oplsaa.ff/forcefield.itp"\n#include "oplsaa.ff/spc.itp"\n'
_WATER += "[ system ]\nwater\n[ molecules ]\n"


def lammps(folder: Path) -> tuple[list[object], Callable[[str], object]]:
    command = ["lmp", "-in", ROOT / "examples/in.lj"]
    return command, lambda out: re.findall(r"^ +\d+ .*$", out, re.MULTILINE)


def gromacs(folder: Path) -> tuple[list[object], Callable[[str], object]]:
    (folder / "topol.top").write_text(_WATER)
    (folder / "grompp.mdp").write_text("nsteps = 500\ncoulombtype = PME\n")
    output(["gmx", "solvate", "-cs", "-box", 4, "-p", "topol.top", "-o", "conf.gro"], folder)
    output(["gmx", "grompp"], folder)
    command: list[object] = ["gmx_mpi", "mdrun", "-ntomp", 1, "-reprod", "-dlb", "no", "-nobackup"]
    return command, lambda _: (folder / "confout.gro").read_text()


def hpcc(folder: Path) -> tuple[list[object], Callable[[str], object]]:
    example = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt").read_text()
    (folder / "hpccinf.txt").write_text(re.sub(r"2( +Ps)", r"1\1", example))

    def verdicts(_: str) -> object:
        text = (folder / "hpccoutf.txt").read_text()
        (folder / "hpccoutf.txt").unlink()
        return re.findall(
            r"^(?:Success|\w+_Errors|PTRANS_residual|HPL_RnormI)=.*", text, re.MULTILINE
        )

    return ["hpcc"], verdicts


def run(scratch: Path) -> Iterator[Figure]:
    mpirun, env = mpis.OPEN_MPI.command(2), {"OMP_NUM_THREADS": "1"}
    (scratch / "bypass.c").write_text(_BYPASS)
    output(["cc", "-w", "-shared", "-fPIC", "bypass.c", "-o", "bypass.so"], scratch)
    for name, prepare in (("LAMMPS", lammps), ("GROMACS", gromacs), ("HPCC", hpcc)):
        folder = scratch / name
        folder.mkdir()
        command, result_of = prepare(folder)
        bare = result_of(output([*mpirun, *command], folder, env))
        same = result_of(output([*mpirun, DISTPROF, "--", *command], folder, env)) == bare
        yield Figure(
            f"{name}, result", "the same" if same else "different", "same", bool(bare) and same
        )

        # Both tools in one run, since some counts depend on timing.
        both = ["eztrace", "-t", "openmpi", "bash", "-c", _BEHIND_BYPASS, DISTPROF, "--"]
        output([*mpirun, *both, *command], folder, env)
        ours: Counter[str] = Counter()
        for rank in load([RunFolder.find(str(folder / "distprof-out"))]).ranks:
            ours.update(
                {n: total.calls for n, total in rank.mpi.totals.items()} if rank.mpi else {}
            )
        [trace] = folder.glob("*_trace/*.otf2")
        count = "otf2-print $0 | grep ^ENTER | grep -o '\"MPI_[A-Za-z_]*' | sort | uniq -c"
        lines = output(["sh", "-c", count, trace], folder).replace('"', "").splitlines()
        theirs = {function: int(calls) for calls, function in map(str.split, lines)}
        shutil.rmtree(trace.parent)
        shared = sorted(theirs.keys() & ours.keys())
        odd = [f"{f}: {ours[f]} and {theirs[f]}" for f in shared if ours[f] != theirs[f]]
        measured = f"{sum(ours[f] for f in shared):,} calls of {len(shared)} functions"
        measured += f"; only EZTrace: {sorted(theirs.keys() - ours.keys())}; unequal: {odd}"
        yield Figure(f"{name}, counts", measured, "equal", bool(shared) and not odd)
