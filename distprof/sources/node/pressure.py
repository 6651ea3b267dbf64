"""Pressure: the share of time in which some task waited for CPU, memory or I/O."""

from distprof.capture.series import DETAILS, share_of_time
from distprof.sources import Context
from distprof.sources.kernel_files import required

_RESOURCES = {"cpu": "CPU", "memory": "Memory", "io": "I/O"}


class Pressure:
    def __init__(self, context: Context) -> None:
        self._files = [
            required(context.root / "proc/pressure" / name, "boot the kernel with psi=1")
            for name in _RESOURCES
        ]
        self._table = context.recorder.table(
            [share_of_time(f"{name} Pressure", 1e-6, DETAILS) for name in _RESOURCES.values()]
        )

    def sample(self, now: int) -> None:
        totals = (file.read().partition(b"total=")[2].split(None, 1)[0] for file in self._files)
        self._table.add(now, *map(int, totals))


SOURCE = Pressure
