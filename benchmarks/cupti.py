"""NVIDIA kernel tracing, beside a bare CUPTI client and Nsight Systems. Needs a GPU."""

import glob
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import Figure, interleaved, output
from distprof.capture.run_folder import RunFolder
from distprof.model.loading import load
from tests.support import DISTPROF, PROGRAMS, mpis

_LAUNCHES = 300_000
_BARE_CLIENT = """#include <cupti.h>
#include <stdlib.h>
static void give(uint8_t **b, size_t *size, size_t *n) { *b = malloc(*size = 4 << 20), *n = 0; }
static void take(CUcontext c, uint32_t s, uint8_t *b, size_t size, size_t used) { free(b); }
int InitializeInjection(void) {
    cuptiActivityRegisterCallbacks(give, take);
    return !cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}
"""


def run(scratch: Path) -> Iterator[Figure]:
    if not (shutil.which("nvidia-smi") and shutil.which("nvcc")):
        return
    (scratch / "bare.c").write_text(_BARE_CLIENT)
    output(
        ["nvcc", "-shared", "-Xcompiler", "-fPIC", "bare.c", "-lcupti", "-o", "bare.so"], scratch
    )
    program = mpis.OPEN_MPI.build(PROGRAMS / "launches.cu", "-ccbin", "mpicxx", compiler="nvcc")
    nsys = shutil.which("nsys") or glob.glob("/opt/nvidia/nsight-compute/*/host/target-*/nsys")[0]
    tools = {
        "none": [],
        "bare": ["env", f"CUDA_INJECTION64_PATH={scratch}/bare.so"],
        "ours": [DISTPROF, "--kernels", "--"],
        "nsys": [nsys, "profile", "-t", "cuda", "-f", "true", "-o", "nsys"],
    }
    walls: dict[str, list[float]] = {name: [] for name in tools}

    def ns_a_launch(name: str) -> float:
        started = time.perf_counter()
        command = [*mpis.OPEN_MPI.command(1), "--bind-to", "none", *tools[name], program, _LAUNCHES]
        lines = output(command, scratch).splitlines()
        walls[name].append(time.perf_counter() - started)
        return float(next(line for line in lines if line[:1].isdigit()))

    ns = interleaved(5, **{name: partial(ns_a_launch, name) for name in tools if name != "nsys"})
    ours, bare = ns["ours"] - ns["none"], ns["bare"] - ns["none"]
    measured = f"+{ours:.0f} ns on {ns['none']:.0f}, {ours / bare:.2f}x a bare client's +{bare:.0f}"
    yield Figure("each launch", measured, "1.2x", ours <= 1.2 * bare)
    ns_a_launch("nsys")  # once, since it takes so much longer
    wall = {name: sorted(times)[len(times) // 2] for name, times in walls.items()}
    ours, theirs = wall["ours"] - wall["none"], wall["nsys"] - wall["none"]
    measured = f"+{ours:.2f} s on {wall['none']:.2f}, {ours / theirs:.2f}x nsys's +{theirs:.2f}"
    yield Figure("the whole run", measured, "0.5x", ours <= theirs / 2)
    job = load([RunFolder.find(str(scratch / "distprof-out"))])
    count = job.ranks[0].dispatches[0].rows - 3
    yield Figure("launches recorded", f"{count:,}", f"{_LAUNCHES:,}", count == _LAUNCHES)
