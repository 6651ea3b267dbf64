"""CPU and DRAM energy (RAPL)."""

from pathlib import Path

from distprof.capture.series import DETAILS, Series
from distprof.sources import Context, Unavailable
from distprof.sources.kernel_files import required

_KINDS = {"package": "CPU Power", "dram": "DRAM Power"}  # the other zones are parts or sums


class _Zone:
    def __init__(self, folder: Path) -> None:
        remedy = "only root may since Linux 5.10, unless the site makes it readable"
        self._energy = required(folder / "energy_uj", remedy)
        self._range = int((folder / "max_energy_range_uj").read_text())
        self._previous, self._total = int(self._energy.read()), 0

    def microjoules(self) -> int:
        reading = int(self._energy.read())
        self._total += (reading - self._previous) % self._range  # it wraps within minutes
        self._previous = reading
        return self._total


class Rapl:
    def __init__(self, context: Context) -> None:
        if (context.root / "sys/cray/pm_counters/cpu_energy").exists():
            raise Unavailable("the Cray node's own counters serve instead")
        self._zones: dict[str, list[_Zone]] = {}
        for folder in sorted((context.root / "sys/class/powercap").glob("intel-rapl:*")):
            kind = (folder / "name").read_text().strip().partition("-")[0]
            if kind in _KINDS:
                self._zones.setdefault(_KINDS[kind], []).append(_Zone(folder))
        if not self._zones:
            raise Unavailable("no RAPL zone in /sys/class/powercap; load intel_rapl_msr")
        self._table = context.recorder.table(
            [Series(name, "W", DETAILS, rate_scale=1e-6) for name in self._zones]
        )

    def sample(self, now: int) -> None:
        totals = (sum(zone.microjoules() for zone in zones) for zones in self._zones.values())
        self._table.add(now, *totals)


SOURCE = Rapl
