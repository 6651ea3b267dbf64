"""Every way in which a job can end, under each launcher, on two nodes.

By default each ending runs under one launcher. ALL_ENDINGS=1 runs the whole matrix.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import PROGRAMS, mpis, needs
from tests.support.shell import cluster, wait_until

LAUNCHERS = {
    "openmpi": (mpis.OPEN_MPI, mpis.OPEN_MPI.command(2, nodes=2)),
    "hydra": (mpis.MPICH_5, mpis.MPICH_5.command(2, nodes=2)),
    "srun": (mpis.MPICH_5, ["srun", "-N2", "--mpi=pmi2", "--kill-on-bad-exit"]),
}
# The job's state, its cause, and the rank that was first if that is certain.
ENDINGS = {
    "exit": ("failed", {"exit"}, 1),
    "segfault": ("failed", {"signal"}, 1),
    "abort": ("failed", {"mpi_abort"}, 1),
    "no_finalize": ("failed", {"no_finalize"}, 1),
    "sigkill": ("killed", {"terminated"}, 1),
    "ctrl_c": ("killed", {"terminated", "cancelled", "unknown"}, None),
    "scancel": ("killed", {"cancelled"}, None),
    "time_limit": ("killed", {"time_limit"}, None),
    "wrapper": ("killed", {"terminated", "lost_node"}, 0),  # Slurm then kills the rest of that node
    "sampler": ("completed", {None}, None),
    "aggregator": ("completed", {None}, None),
    "node1": ("killed", {"lost_node"}, 0),
    "node2": ("killed", {"lost_node"}, 1),
    "everything": ("killed", {"unknown"}, None),
}
# These leave the other node's rank waiting for ever, also without distprof.
NEVER_END = {("no_finalize", "srun"), ("no_finalize", "hydra"), ("exit", "hydra")}
MATRIX = [
    (ending, launcher)
    for row, ending in enumerate(ENDINGS)
    for column, launcher in enumerate(LAUNCHERS)
    if (ending, launcher) not in NEVER_END
    and (os.environ.get("ALL_ENDINGS") or (row + column) % 3 == 2)
]


def end(shell, ending, launcher, profiled):
    mpi, command = LAUNCHERS[launcher]
    how = {"sampler": "finish", "aggregator": "finish"}.get(ending, ending)
    app = [needs.mpi(mpi).build(PROGRAMS / "endings.c"), how]
    command = [*command, *["distprof", "--"] * profiled, *app]
    in_a_job = ending in ("scancel", "time_limit")
    if in_a_job and launcher != "srun":
        words = " ".join(map(str, command)).replace("-hosts node1:1,node2:1", "")
        wait = "while squeue -h | grep -q .; do sleep .05; done"
        command = ["sh", "-c", f"sbatch -N2 -t 10 --wrap '{words}'; {wait}"]
    for name in ("ready", "go"):
        (shell.folder / name).unlink(missing_ok=True)
    rig = cluster(*["--slurm"] * (launcher == "srun" or in_a_job))
    driver = [sys.executable, PROGRAMS / "end_a_job.py", ending, "yes" if profiled else "no"]
    return json.loads(shell.run(*rig, *driver, *command).stdout)


@pytest.mark.parametrize(("ending", "launcher"), MATRIX)
def test_the_profile_survives(shell, ending, launcher):
    outcome = end(shell, ending, launcher, profiled=True)
    assert outcome["litter"] == []
    if os.environ.get("ALL_ENDINGS"):  # timed, so not by default
        bare = end(shell, ending, launcher, profiled=False)
        print(f"\n{ending} {launcher} {bare} {outcome} {shell.only_run.trace.exists()}")
        assert ending == "time_limit" or outcome["took"] < bare["took"] + 2
        is_a_race = launcher == "hydra" or (ending, launcher) == ("ctrl_c", "srun")
        assert is_a_race or outcome["status"] == bare["status"]
    state, causes, first = ENDINGS[ending]
    assert (outcome["status"] == 0) == (state == "completed") or ending in (
        "ctrl_c",
        "no_finalize",
        "scancel",
        "time_limit",
    )

    in_slurm = launcher == "srun" or ending in ("scancel", "time_limit")
    if ending == "everything" or (in_slurm and state != "completed"):  # nobody need have survived
        shell.run("distprof", "merge", "distprof-out")
    assert shell.only_run.trace.exists()
    assert not list(shell.only_run.path.glob(".*")) or in_slurm
    report = shell.report()
    job = report["job"]
    assert (job["state"], job["missing_ranks"]) == (state, [])
    assert job["cause"] in causes
    assert first in (None, job["first_failed_rank"])
    for rank in report["ranks"]:
        assert rank["last_seen_ns"] > outcome["when"] - 1.2e9
        assert rank["mpi"]["calls"]["MPI_Allreduce"]["count"] > 0


@pytest.fixture
def small_cgroup():
    """A memory cgroup of 400 MB below our own."""
    needs.root()
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    limit, parent = "memory.limit_in_bytes", f"/sys/fs/cgroup/memory/{own.get('memory')}"
    if "memory" not in own:
        limit, parent = "memory.max", f"/sys/fs/cgroup/{own.get('')}"
    group = Path(parent, f"distprof-test-{os.getpid()}")
    with suppress(OSError):
        group.mkdir()
    try:
        if not (group / limit).exists():
            pytest.skip("needs a memory cgroup that it may divide")
        (group / limit).write_text("400M")
        yield group
    finally:
        if group.exists():
            wait_until(lambda: not (group / "cgroup.procs").read_text())
            group.rmdir()


def test_running_out_of_memory_is_told_from_other_kills(shell, small_cgroup):
    mpi = needs.mpi(mpis.MPICH_5)
    command = [*mpi.command(2), "distprof", "--", mpi.build(PROGRAMS / "endings.c"), "hoard"]
    job = shell.start("sh", "-c", f'echo 0 >{small_cgroup}/cgroup.procs; exec "$@"', "sh", *command)
    wait_until(lambda: shell.holds(lambda job: job.nodes[0].counters and job.ranks[1].mpi))
    (shell.folder / "go").touch()
    job.communicate()
    wait_until(shell.only_run.report.exists)
    report = shell.report()
    assert (report["job"]["cause"], report["job"]["first_failed_rank"]) == ("out_of_memory", 1)
    assert report["ranks"][0]["ending"] == "terminated"
