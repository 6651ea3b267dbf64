"""rocprofiler-systems' names and units for the GPU series, so that queries made for it work."""

import re
from typing import NamedTuple

from distprof.capture import gpu_series as gpu


class Pmc(NamedTuple):
    name: str
    symbol: str
    units: str
    scale: float = 1
    value_type: str = "ABS"  # ACCUM for a running total


_PMCS = {
    gpu.GFX_BUSY: Pmc("device_busy_gfx", "Busy", "%"),
    gpu.UMC_BUSY: Pmc("device_busy_umc", "Busy", "%"),
    gpu.MM_BUSY: Pmc("device_busy_mm", "Busy", "%"),
    gpu.TEMPERATURE: Pmc("device_temp", "Temp", "°C"),
    gpu.POWER: Pmc("device_power", "Pow", "w"),
    gpu.MEMORY: Pmc("device_memory_usage", "MemUsg", "MB", 2**-20),
    gpu.CLOCK: Pmc("device_gfx_clock", "Clock", "MHz"),
    gpu.THROTTLED: Pmc("device_throttled", "Throttled", "%"),
    gpu.ENERGY: Pmc("device_energy", "Energy", "J", value_type="ACCUM"),
    gpu.VCN: Pmc("device_vcn_activity", "VCN Activity", "%"),
    gpu.JPEG: Pmc("device_jpeg_activity", "JPEG Activity", "%"),
    gpu.XGMI_READ: Pmc("device_xgmi_read_data", "XGMI Read Data", "KB", 2**-10, "ACCUM"),
    gpu.XGMI_WRITE: Pmc("device_xgmi_write_data", "XGMI Write Data", "KB", 2**-10, "ACCUM"),
    gpu.XGMI_WIDTH: Pmc("device_xgmi_link_width", "XGMI Link Width", "lanes"),
    gpu.XGMI_SPEED: Pmc("device_xgmi_link_speed", "XGMI Link Speed", "Gb/s"),
    gpu.PCIE: Pmc("device_pcie_bandwidth_inst", "PCIe Bandwidth", "GB/s"),
    gpu.PCIE_WIDTH: Pmc("device_pcie_link_width", "PCIe Link Width", "lanes"),
    gpu.PCIE_SPEED: Pmc("device_pcie_link_speed", "PCIe Link Speed", "GT/s"),
}


def of_gpu(series: str) -> Pmc:
    """`JPEG Activity XCP_1: [03]` is device_jpeg_activity_1_3."""
    pmc = _PMCS[gpu.kind_of(series)]
    numbers = (str(int(number)) for number in re.findall(r"\d+", series))
    return pmc._replace(name="_".join([pmc.name, *numbers]))
