"""A sweep of 8 simulated MI300X through the real amdsmi."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import Figure, interleaved, output
from distprof.contract import options
from distprof.sources.gpu import _amd
from tests.support import RIGS, ROOT


def run(scratch: Path) -> Iterator[Figure]:
    rig = [RIGS / "amd/simulate", "mi300x:8", "--"]
    ms = json.loads(output([*rig, sys.executable, "-m", __name__], ROOT))
    ratio = ms["ours"] / ms["separate"]
    measured = f"{ms['ours']:.2f} ms, {ratio:.2f}x the separate calls ({ms['separate']:.2f} ms)"
    yield Figure("a sweep with the default metrics", measured, "0.5x", ratio <= 0.5)


def _sweeps() -> dict[str, float]:
    vendor, smi = _amd.Amd(Path("/")), _amd.load()
    vendor.connect()
    metrics = options.parse(["--", "app"], {})[0].gpu_metrics
    readers = [vendor.reader(agent, metrics, print) for agent in vendor.agents]
    handles = smi.amdsmi_get_processor_handles()
    junction = smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT

    def separate() -> None:
        for handle in handles:
            smi.amdsmi_get_gpu_activity(handle)
            smi.amdsmi_get_temp_metric(handle, *junction)
            smi.amdsmi_get_power_info(handle)
            smi.amdsmi_get_gpu_memory_usage(handle, smi.AmdSmiMemoryType.VRAM)
            smi.amdsmi_get_gpu_metrics_info(handle)

    def timed(sweep: Callable[[], object]) -> float:
        time.sleep(0.01)  # past the library's cache
        started = time.process_time()
        sweep()
        return (time.process_time() - started) * 1000

    return interleaved(
        200,
        ours=lambda: timed(lambda: [read() for read in readers]),
        separate=lambda: timed(separate),
    )


if __name__ == "__main__":
    print(json.dumps(_sweeps()))
