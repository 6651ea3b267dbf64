import threading
import time
from datetime import datetime

import numpy as np
import pynvml
import pytest

from tests.support import PROGRAMS, mpis

SECOND = 10**9


def test_busy_power_memory_and_energy_agree_with_the_driver(shell):
    program = mpis.OPEN_MPI.build(PROGRAMS / "gpu_load.cu", compiler="nvcc")
    query = "--query-gpu=timestamp,utilization.gpu,power.draw.instant,memory.used"
    with (shell.folder / "smi.csv").open("w") as log:
        smi = shell.start(
            "nvidia-smi", "--id=0", query, "--format=csv,noheader,nounits", "-lms", 100, stdout=log
        )
    pynvml.nvmlInit()
    handle, meter, ended = pynvml.nvmlDeviceGetHandleByIndex(0), [], threading.Event()

    def read_meter():
        while not ended.wait(0.05):
            meter.append((time.time_ns(), pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3))

    threading.Thread(target=read_meter, daemon=True).start()
    mpirun = mpis.OPEN_MPI.command(2)
    done = shell.run(*mpirun, "distprof", "--gpu-metrics", "all", "--", program)
    ended.set()
    smi.terminate()
    smi.wait()

    job = shell.job()
    gpu = job.nodes[0].gpus[0]
    print(done.stderr, gpu.info, {name: round(c.mean, 2) for name, c in gpu.counters.items()})
    assert [rank.binding.gpus for rank in job.ranks] == [[gpu.pci]] * 2
    lines = [line.split(", ") for line in (shell.folder / "smi.csv").read_text().splitlines()[:-1]]
    when = np.array([datetime.strptime(x[0], "%Y/%m/%d %H:%M:%S.%f").timestamp() for x in lines])
    theirs = np.array([line[1:] for line in lines], float) * [1, 1, 1 << 20]
    for phase, start in (line.split() for line in done.stdout.splitlines()[:4]):
        low, high = int(start) + 1.2 * SECOND, int(start) + 2.6 * SECOND
        for column, name in enumerate(("GFX Busy", "Power", "Memory Usage")):
            counter = gpu.counters[name]
            ours = counter.values[(low < counter.times) & (counter.times < high)].mean()
            expected = theirs[(low < when * SECOND) & (when * SECOND < high), column].mean()
            print(phase, name, ours, expected, job.ranks[0].binding)
            assert ours == pytest.approx(expected, rel=0.05, abs=2)
            if name == "GFX Busy":
                assert ours > 90 if phase == "busy" else ours < 10

    counted = np.diff(np.interp([job.start, job.end], *np.transpose(meter)))[0]
    print("energy", gpu.energy_j, counted)
    assert gpu.energy_j == pytest.approx(counted, rel=0.05)
