"""Named regions, and the windows of a report."""

import json
import sys
import sysconfig

import pytest

from tests.support import PROGRAMS, mpis, needs
from tests.support.trace import Trace

MPI = mpis.MPICH_5


@pytest.mark.parametrize("api", ["roctx", "nvtx"])
def test_a_program_is_blamed_in_the_right_phase_only(shell, api):
    source, flags = (
        PROGRAMS / "phases.c",
        [f"-I{sysconfig.get_path('purelib')}/nvidia/nvtx/include"],
    )
    if api == "roctx":
        flags = ["-DROCTX", str(MPI.build(source, "-DLIBRARY", "-shared", "-fPIC", compiler="cc"))]
    shell.run(*needs.mpi(MPI).command(2), "distprof", "--", MPI.build(source, *flags))
    report = shell.report()
    [finding] = (each for each in report["findings"] if each["kind"] == "imbalance")
    assert (finding["ranks"], finding["evidence"]["region"]) == ([1], "solve")
    regions = {region["name"]: region for region in report["regions"]}
    assert {name: r["count"] for name, r in regions.items()} == {
        "all": 2,
        "solve": 20,
        "setup": 20,
    } | ({"loose": 2} if api == "nvtx" else {})
    assert (
        regions["setup"]["efficiency"]["load_balance"]
        > 0.85
        > regions["solve"]["efficiency"]["load_balance"]
    )
    with Trace(shell.only_run.trace) as trace:
        sql = """select name, depth, count(*) from slice join path on path.id = track_id
            where path glob '*rank 1/Regions' group by 1, 2"""
        assert trace.rows(sql) == [("all", 0, 1), ("setup", 1, 10), ("solve", 1, 10)]

    until = f"{report['job']['window_s'][0] + 0.45}s"
    early = json.loads(
        shell.run("distprof", "report", "distprof-out", "--json", "--until", until).stdout
    )
    assert [f for f in early["findings"] if f["kind"] == "imbalance"] == []
    assert "solve" not in [region["name"] for region in early["regions"]]


def test_python_regions_where_each_rank_is_slow_in_another(shell):
    code = """import time, distprof
from mpi4py import MPI
for slow, name in enumerate(("read", "solve")):
    with distprof.region(name):
        time.sleep(0.2 + 0.8 * (MPI.COMM_WORLD.rank == slow))
    MPI.COMM_WORLD.Barrier()"""
    python = ["env", *needs.mpi(MPI).for_mpi4py(shell.folder), sys.executable, "-c", code]
    shell.run(*MPI.command(2), "distprof", "--", *python)
    found = {(f["evidence"]["region"], *f["ranks"]) for f in shell.report()["findings"]}
    assert found == {("read", 0), ("solve", 1)}


def test_regions_need_no_mpi_and_no_profiler(shell):
    code = """import distprof
@distprof.region("down")
def down(n): return n and down(n - 1)
for _ in range(50_000): down(2)
print("done")"""
    assert shell.run(sys.executable, "-c", code).stdout == "done\n"
    shell.run("distprof", "--", sys.executable, "-c", code)
    report = shell.report()
    [region] = report["regions"]
    assert region["count"] == 150_000
    assert region["time_s"] < report["job"]["wall_s"]
