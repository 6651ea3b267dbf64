"""Real MPI programs with one planted fault each, for the tests and the `diagnosis` benchmark."""

import os
import shlex
import signal
from typing import NamedTuple

from tests.support import PROGRAMS, RIGS, ROOT, mpis, needs
from tests.support.shell import simulated, wait_until

MPI = mpis.OPEN_MPI


class Fault(NamedTuple):
    kind: str | None
    ranks: list[int] | None = None
    cause: str | None = None
    cost_s: float | None = None


FAULTS = {
    "none": Fault(None),
    "work": Fault("imbalance", [1], "more_work", 1.2),
    "sleep": Fault("imbalance", [1], "blocked", 1.2),
    "chain": Fault("imbalance", [1], "blocked", 1.2),
    "crowd": Fault("shared_core", [0, 1], "shared_core", 1.2),
    "deadlock": Fault("hang", [1], "deadlock"),
    "absent": Fault("hang", [1], "never_came"),
    "crash": Fault("crash", [1], "signal"),
    "leak": Fault("memory_growth", [1], "host"),
    "idle_gpu": Fault("gpu_idle", [1], "gpu_idle"),
    "lammps": Fault("imbalance", [0], "more_work"),
}


def first_finding(shell, name):
    app = [needs.mpi(MPI).build(PROGRAMS / "faults.c", "-g"), name]
    mpirun = [*MPI.command(4 if name == "chain" else 2), "distprof", "--"]
    if name == "crowd":
        app.append(min(os.sched_getaffinity(0)))
    elif name == "lammps":
        app = ["lmp", "-in", ROOT / "examples/in.half"]
    elif name == "idle_gpu":
        app = ["sh", "-c", f"ROCR_VISIBLE_DEVICES=$PMIX_RANK exec {app[0]} none"]
        idle = f'{RIGS}/amd/gpuctl 0 busy=0; exec {shlex.join(mpirun)} "$@"'
        mpirun = [*simulated("mi300x:2"), "sh", "-c", idle, "sh"]
    job = shell.start(*mpirun, *app)
    if FAULTS[name].kind == "hang":
        wait_until(
            lambda: shell.holds(
                lambda seen: seen.ranks[0].mpi.totals["MPI_Allreduce"].time_ns > 1.5e9
            )
        )
        job.send_signal(signal.SIGTERM)
    job.communicate()
    wait_until(shell.only_run.report.exists)
    findings = shell.report()["findings"]
    return findings[0] if findings else {"kind": None}
