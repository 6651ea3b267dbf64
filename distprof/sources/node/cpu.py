"""Node CPU use."""

from distprof.capture.series import DETAILS, share_of_time
from distprof.sources import Context
from distprof.sources.kernel_files import JIFFY_S, JIFFY_WINDOW_NS, required


class Cpu:
    def __init__(self, context: Context) -> None:
        self._stat = required(context.root / "proc/stat", "mount /proc")
        each = JIFFY_S / self._stat.read().count(b"\ncpu")  # 100% is every CPU busy
        self._table = context.recorder.table(
            [
                share_of_time("CPU", each, window_ns=JIFFY_WINDOW_NS),
                share_of_time("CPU System", each, DETAILS, JIFFY_WINDOW_NS),
                share_of_time("CPU I/O Wait", each, DETAILS, JIFFY_WINDOW_NS),
                share_of_time("CPU Steal", each, DETAILS, JIFFY_WINDOW_NS),
            ]
        )

    def sample(self, now: int) -> None:
        totals = self._stat.read().split(None, 9)[1:9]
        user, nice, system, _idle, io_wait, irq, soft_irq, steal = map(int, totals)
        kernel = system + irq + soft_irq
        self._table.add(now, user + nice + kernel, kernel, io_wait, steal)


SOURCE = Cpu
