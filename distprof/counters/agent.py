"""A GPU as counters see it: an architecture, and the driver's properties as constants."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")

# The properties that an expression may name.
CONSTANTS = frozenset(
    {
        *("array_count", "cu_per_simd_array", "simd_arrays_per_engine", "simd_count"),
        *("simd_per_cu", "wave_front_size", "max_waves_per_simd", "max_slots_scratch_cu"),
        *("lds_size_in_kb", "gds_size_in_kb", "local_mem_size", "num_gws", "num_xcc"),
        *("cpu_cores_count", "mem_banks_count", "caches_count", "io_links_count"),
        *("cpu_core_id_base", "simd_id_base", "gfx_target_version", "vendor_id", "device_id"),
        *("location_id", "domain", "drm_render_minor", "hive_id", "num_cp_queues"),
        *("num_sdma_engines", "num_sdma_xgmi_engines", "num_sdma_queues_per_engine"),
        *("max_engine_clk_ccompute", "max_engine_clk_fcompute"),
    }
)

# Dies, shader engines, arrays in an engine, compute units, SIMDs in a unit, lanes in a wave.
_TYPICAL = {
    "gfx90a": (1, 8, 1, 110, 4, 64),  # one die of an MI250X
    "gfx942": (8, 32, 1, 304, 4, 64),  # MI300X
    "gfx950": (8, 32, 1, 256, 4, 64),  # MI350X
    "gfx1100": (1, 6, 2, 96, 2, 32),  # RX 7900 XTX
}


@dataclass(frozen=True)
class Agent:
    architecture: str
    constants: Mapping[str, int]


def typical(architecture: str) -> Agent:
    """Stands in where the GPU is not at hand. It has no constants if no such card is known."""
    if architecture not in _TYPICAL:
        return Agent(architecture, {})
    dies, engines, arrays, units, simds, lanes = _TYPICAL[architecture]
    constants = {
        "num_xcc": dies,
        "array_count": engines * arrays,
        "simd_arrays_per_engine": arrays,
        "simd_count": units * simds,
        "simd_per_cu": simds,
        "wave_front_size": lanes,
    }
    return Agent(architecture, constants)


def first_gpu() -> Agent | None:
    for node in sorted(KFD_NODES.glob("[0-9]*"), key=lambda path: (len(path.name), path.name)):
        try:
            text = (node / "properties").read_text(errors="replace")
        except OSError:  # a cgroup hides the GPUs of other jobs
            continue
        properties = {key: int(n) for key, n in re.findall(r"(?m)^(\w+) ([0-9]+)$", text)}
        if version := properties.get("gfx_target_version"):  # 0 for a CPU
            name = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            return Agent(name, {key: n for key, n in properties.items() if key in CONSTANTS})
    return None
