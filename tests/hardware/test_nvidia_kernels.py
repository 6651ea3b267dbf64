import numpy as np
import pytest

from distprof.model import timeline
from tests.support import PROGRAMS, mpis

MPIRUN = [*mpis.OPEN_MPI.command(2), "distprof", "--kernels", "--"]


def build():
    return mpis.OPEN_MPI.build(PROGRAMS / "launches.cu", "-ccbin", "mpicxx", compiler="nvcc")


def test_counts_durations_and_places(shell):
    done = shell.run(*MPIRUN, build(), "long")
    print(done.stderr)
    report, job = shell.report(), shell.job()
    assert {k["name"]: k["count"] for k in report["kernels"]} == {
        "spin(long long)": 22,
        "empty()": 2,
    }
    assert [(c["name"], c["count"]) for c in report["copies"]] == [("Copy host to device", 2)]
    [gpu] = report["nodes"][0]["gpus"]
    assert gpu["series"]["Power"]["max"] > 0
    assert 0 < gpu["idle_in_mpi_share"] < gpu["kernel_share"]
    for rank in job.ranks:
        chunks = list(rank.dispatches[0].chunks())
        start, end = (
            np.concatenate([c[n][c["grid_x"] > 1] for c in chunks]) for n in ("start", "end")
        )
        expected = [
            float(line.split()[1])
            for line in done.stdout.splitlines()
            if line[0] == str(rank.number)
        ]
        print("error", abs((end - start) / 1e6 / expected - 1).max())
        assert (end - start) / 1e6 == pytest.approx(expected, rel=0.02)
        calls = timeline.build([rank])
        barriers = calls.events["function"] == calls.functions.index("MPI_Barrier")
        launched = calls.events["end"][barriers][rank.number : 20 : 2]
        synchronised = calls.events["start"][barriers][rank.number + 1 :: 2][:10]
        print("margins", (start - launched).min(), (synchronised - end).min())
        assert (launched < start).all()
        assert (end < synchronised).all()


def test_pytorch_with_its_nvtx_ranges(shell):
    code = """import torch
x = torch.ones(1 << 20, device="cuda")
for _ in range(500):
    with torch.cuda.nvtx.range("step"):
        x.sin_()
torch.cuda.synchronize()"""
    print(shell.run(*MPIRUN, "python3", "-c", code).stderr)
    report = shell.report()
    assert [k["count"] for k in report["kernels"] if "sin_kernel" in k["name"]] == [1000]
    assert [(region["name"], region["count"]) for region in report["regions"]] == [("step", 1000)]
    assert report["quality"]["lost"] == 0
