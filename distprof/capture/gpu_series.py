"""The series of a GPU. Both vendors' readers and all views use these names."""

from distprof.capture.series import BYTES, PERCENT, Series, rate

GFX_BUSY, UMC_BUSY, MM_BUSY = "GFX Busy", "UMC Busy", "MM Busy"
TEMPERATURE, POWER, ENERGY = "Temperature", "Power", "Energy"
MEMORY, CLOCK, THROTTLED = "Memory Usage", "Clock", "Throttled"
VCN, JPEG = "VCN Activity", "JPEG Activity"
XGMI_READ, XGMI_WRITE = "XGMI Read", "XGMI Write"
XGMI_WIDTH, XGMI_SPEED = "XGMI Link Width", "XGMI Link Speed"
PCIE, PCIE_WIDTH, PCIE_SPEED = "PCIe Bandwidth", "PCIe Link Width", "PCIe Link Speed"

# In the order of their tracks.
KINDS = {
    series.name: series
    for series in (
        Series(GFX_BUSY, PERCENT),
        Series(UMC_BUSY, PERCENT),
        Series(MM_BUSY, PERCENT),
        Series(TEMPERATURE, "°C"),
        Series(POWER, "W"),
        Series(MEMORY, BYTES),
        Series(CLOCK, "MHz"),
        Series(THROTTLED, PERCENT),
        Series(ENERGY, "J"),  # the driver's running total
        Series(VCN, PERCENT),
        Series(JPEG, PERCENT),
        rate(XGMI_READ, "B/s"),
        rate(XGMI_WRITE, "B/s"),
        Series(XGMI_WIDTH, "lanes"),
        Series(XGMI_SPEED, "Gb/s"),
        Series(PCIE, "GB/s"),
        Series(PCIE_WIDTH, "lanes"),
        Series(PCIE_SPEED, "GT/s"),
    )
}


def group(index: int) -> str:
    return f"GPU {index}"


def numbered(kind: str, number: int, partition: int | None = None) -> str:
    """The name for one engine or link."""
    return f"{kind} {'' if partition is None else f'XCP_{partition}: '}[{number:02}]"


def kind_of(name: str) -> str:
    return name.partition(" [")[0].partition(" XCP_")[0]


def series(name: str, index: int) -> Series:
    return KINDS[kind_of(name)]._replace(name=name, group=group(index))
