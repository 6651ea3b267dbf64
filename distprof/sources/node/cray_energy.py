"""Node, CPU, memory and accelerator energy on HPE Cray nodes."""

from distprof.capture.series import DETAILS, Series
from distprof.sources import Context, Unavailable
from distprof.sources.kernel_files import optional

_NAMES = {"energy": "Node Power", "cpu_energy": "CPU Power", "memory_energy": "DRAM Power"}
_WINDOW_NS = 900_000_000  # they count whole joules, ten times a second


class CrayEnergy:
    def __init__(self, context: Context) -> None:
        folder = context.root / "sys/cray/pm_counters"
        names = _NAMES | {
            path.name: f"Accelerator Power [{path.name.removeprefix('accel').partition('_')[0]}]"
            for path in sorted(folder.glob("accel*_energy"))
        }
        self._files = {
            title: file for name, title in names.items() if (file := optional(folder / name))
        }
        if not self._files:
            raise Unavailable("no /sys/cray/pm_counters")
        self._table = context.recorder.table(
            [
                Series(title, "W", DETAILS * (title != "Node Power"), 1e-6, _WINDOW_NS)
                for title in self._files
            ]
        )

    def sample(self, now: int) -> None:
        """Each reads like `1234 J 1700000000000000 us`. Totals are kept in microjoules."""
        self._table.add(now, *(int(file.read().split()[0]) * 1e6 for file in self._files.values()))


SOURCE = CrayEnergy
