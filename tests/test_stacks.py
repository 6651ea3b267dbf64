"""Call stacks of optimised programs without frame pointers."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from distprof.analysis import hotspots
from distprof.model.mpi import ALL_TIME
from distprof.sources.rank._stacks import names
from tests.planted import first_finding
from tests.support import PROGRAMS, mpis, needs
from tests.support.shell import wait_until
from tests.support.trace import Trace

PART = "void solver::part<{}>(double)".format


def build(source, *flags, compiler="c++"):
    needs.programs(compiler)
    return mpis.MPICH_5.build(PROGRAMS / source, "-fomit-frame-pointer", *flags, compiler=compiler)


def paths(shell, language="native"):
    return hotspots.on_core(shell.job().ranks, language, ALL_TIME)


def shares(shell):
    return {spot["function"]: spot for spot in shell.report()["hotspots"]}


@pytest.mark.parametrize(
    ("symbol", "file", "expected"),
    [
        ("_ZN6solver4deepEid.constprop.0", "", "solver::deep(int, double)"),
        ("__fields_MOD_relax", "", "fields::relax"),
        ("fields_mp_relax_", "", "fields::relax"),
        ("relax_", "a.F90", "relax"),
        ("relax_", "a.c", "relax_"),
        ("main._omp_fn.0", "", "main._omp_fn.0"),
        ("PMPI_Send_c", "", "MPI_Send"),
        ("_Z?", "", "_Z?"),
    ],
)
def test_names(symbol, file, expected):
    assert names.readable(symbol, file) == expected


def test_known_shares_on_every_thread_behind_a_script_after_the_binary_is_gone(shell):
    shutil.copy(build("shares.cpp", "-g", "-fopenmp", "-no-pie"), shell.folder / "app")
    script = shell.script("run", "./app 2; rm app")
    shell.run("distprof", "--stacks", 199, "--", script, env={"OMP_NUM_THREADS": 2})
    found = shares(shell)
    whole = sum(found[PART(share)]["total_share"] for share in (50, 30, 20))
    for share in (50, 30, 20):
        assert found[PART(share)]["total_share"] / whole == pytest.approx(share / 100, abs=0.08)
    roots = {(path[0], next((n for n in path if "part<" in n), None)) for path in paths(shell)}
    assert {root for root, part in roots if part == PART(20)} == {"[truncated]"}
    assert {root.strip("_3") for root, part in roots if part == PART(50)} == {"start", "clone"}
    lines = {
        (os.path.basename(f.file), f.line) for f in shell.job().ranks[0].stacks["native"].frames
    }
    assert ("shares.cpp", 27) in lines
    assert shell.report()["quality"]["notes"] == []

    shell.run("distprof", "merge", "distprof-out", "--format", "folded", "--to", "out")
    folded = [line.rpartition(" ") for line in (shell.folder / "out").read_text().splitlines()]
    assert sum(int(ms) for *_, ms in folded) == pytest.approx(
        paths(shell).total() / 1e6, abs=len(folded)
    )
    with Trace(shell.only_run.trace) as trace:
        [(count, threads, first)] = trace.rows(
            """select count(*), count(distinct utid), min(ts) from cpu_profile_stack_sample s
            join stack_profile_callsite c on c.id = callsite_id
            join stack_profile_frame f on f.id = frame_id where f.name glob '*part<30>*'"""
        )
    job = shell.job()
    assert (count > 50, threads, job.start < first < job.end) == (True, 2, True)


def test_libraries_that_take_turns_at_one_address(shell):
    plugins = [build("shares.cpp", f"-DPLUGIN={n}", "-shared", "-fPIC") for n in ("first", "other")]
    shell.run("distprof", "--stacks", 199, "--", build("shares.cpp", "-w"), 1.5, *plugins)
    stacks = shell.job().ranks[0].stacks["native"]
    order = [
        path[-1] for node in stacks.nodes if (path := stacks.paths[node])[-2:-1] == ("plugin",)
    ]
    assert order == sorted(order)
    assert min(order.count("first"), order.count("other")) > 20


def test_a_system_without_libdw(shell):
    needs.root()
    [system] = {path.resolve() for path in Path("/usr/lib").glob("*/libdw.so.1")}
    script = f"mount --bind /dev/null {system}; exec distprof -- {build('shares.cpp', '-w')} 1"
    shell.run("unshare", "--mount", "sh", "-c", script)
    assert shares(shell)["main"]["total_share"] > 0.5


def test_vectorised_fortran(shell):
    flags = "-g", "-O3", "-march=native", "-fstack-arrays", "-fno-inline"
    shell.run("distprof", "--", build("vectors.f90", *flags, compiler="gfortran"))
    inside = [path for path in paths(shell) if "fields::relax" in path]
    assert {path[0] for path in inside} == {"_start"}


def test_time_in_the_kernel_is_shown_as_such(shell):
    shell.run(
        "distprof", "--", "timeout", 2, "dd", "if=/dev/urandom", "of=/dev/null", "bs=1M", status=124
    )
    assert shares(shell)["[kernel]"]["self_share"] > 0.7


def test_python_frames(shell):
    code = "import time\ndef busy():\n while time.process_time() < 2.5: sum(range(9999))\nbusy()"
    shell.run("distprof", "--", sys.executable, "-c", code)
    assert shares(shell)["busy"]["language"] == "python"
    assert set(paths(shell, "python")) >= {("<module>", "busy")}


def test_the_imbalance_names_the_planted_function(shell):
    first_finding(shell, "work")
    [finding] = (each for each in shell.report()["findings"] if each["kind"] == "imbalance")
    assert "The extra time is in planted_work (faults.c:" in finding["summary"]


def test_a_hang_shows_where_the_absent_rank_stands(shell):
    assert "stood in main (faults.c:" in first_finding(shell, "absent")["summary"]


def test_the_odd_rank_of_a_job_without_mpi(shell):
    code = """import os, threading
def all_reduce(): threading.Event().wait()
def load_data(): os.read(0, 1)
load_data() if os.environ["RANK"] == "2" else all_reduce()"""
    torch = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": 3, "LOCAL_RANK": 0}
    ranks = [
        shell.start("distprof", "--", sys.executable, "-c", code, env=torch | {"RANK": n})
        for n in range(3)
    ]
    wait_until(lambda: shell.holds(lambda job: len(job.ranks) == 3))
    text = wait_until(
        lambda: (
            "load_data" in (out := shell.run("distprof", "report", "distprof-out").stdout)
            and "all_reduce" in out
            and out
        )
    )
    assert "Ranks 0-1 stood for" in text
    assert "; rank 2 in load_data (<string>:3)" in text
    for rank in ranks:
        rank.terminate()
        rank.communicate()


def test_a_stressed_program_is_not_disturbed(shell):
    shell.run("distprof", "--stacks", 1000, "--", build("stress.cpp", "-pthread"))
    assert shell.report()["quality"]["notes"] == []
    assert paths(shell)


def without(*capabilities):
    needs.root()
    return ["setpriv", f"--bounding-set={','.join(f'-{name}' for name in capabilities)}"]


def test_it_needs_no_privilege_and_keeps_to_the_locked_memory_limit(shell):
    ordinary = without("sys_admin", "perfmon", "sys_ptrace", "ipc_lock")
    app = build("shares.cpp", "-g", "-fopenmp", "-no-pie"), 0.25
    done = shell.run(
        *ordinary, "prlimit", "--memlock=65536", "distprof", "--", *app, env={"OMP_NUM_THREADS": 12}
    )
    assert done.stderr.count("distprof: some threads have no call stacks") <= 1
    assert PART(50) in shares(shell)


def test_where_perf_is_refused_it_says_so_once_and_goes_on(shell):
    refuse = build("refuse_perf.c", compiler="cc")
    mpirun = needs.mpi(mpis.MPICH_5).command(2)
    done = shell.run(
        *mpirun, refuse, "distprof", "--", mpis.MPICH_5.build(PROGRAMS / "faults.c", "-g"), "none"
    )
    assert done.stderr.count("distprof: running threads have no call stacks") == 1
    assert shell.report()["ranks"][1]["mpi"]["calls"]["MPI_Allreduce"]["count"] == 30
