"""CPU frequency."""

from contextlib import suppress

from distprof.capture.series import DETAILS, Series
from distprof.sources import Context, Unavailable
from distprof.sources.kernel_files import EverySecond, optional


class Frequency:
    def __init__(self, context: Context) -> None:
        paths = (context.root / "sys/devices/system/cpu").glob("cpu[0-9]*/cpufreq/scaling_cur_freq")
        self._files = [file for path in paths if (file := optional(path))]
        if not self._files:
            raise Unavailable("no cpufreq driver is loaded, as is usual in a virtual machine")
        self._pace = EverySecond()  # one file for each CPU, and some drivers interrupt it
        self._table = context.recorder.table(
            [Series(f"CPU Frequency {which}", "MHz", DETAILS) for which in ("Mean", "Max")]
        )

    def sample(self, now: int) -> None:
        if not self._pace.is_due(now):
            return
        megahertz = []
        for file in self._files:
            with suppress(OSError, ValueError):  # that CPU is offline
                megahertz.append(int(file.read()) / 1000)
        if megahertz:
            self._table.add(now, sum(megahertz) / len(megahertz), max(megahertz))


SOURCE = Frequency
