"""File operations on the installation and on Python, as one rank starts. Needs strace."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import Figure, output
from tests.support import PROGRAMS, ROOT, mpis


def run(scratch: Path) -> Iterator[Figure]:
    output([sys.executable, "-m", "venv", "env"], scratch)
    output(["env/bin/pip", "install", ROOT], scratch)
    mpi, distprof = mpis.MPICH_5, scratch / "env/bin/distprof"
    hello = mpi.build(PROGRAMS / "hello.c")

    def count() -> int:
        # Rank 1 joins late, and ends first: so it starts no shared helper, and does not merge.
        traced = f"sleep 1; exec strace -f -o log -e trace=%file {distprof} -- {hello}"
        first = [distprof, "--", "sh", "-c", f"{hello}; sleep 2"]
        output([*mpi.command(1), *first, ":", "-n", 1, "sh", "-c", traced], scratch)
        paths = re.findall(r'"(/[^"]*)"', (scratch / "log").read_text())
        return sum(path.startswith((f"{scratch}/env", sys.base_prefix)) for path in paths)

    ours = count()
    [module] = scratch.glob("env/lib/*/site-packages/distprof_launcher/imports.py")
    module.write_text("def economise(): pass\n")
    plain = count()
    measured = f"{ours}, {ours / plain:.2f}x the {plain} with Python's own importer"
    yield Figure("a rank with MPI and stacks", measured, "0.5x", ours <= plain / 2)
