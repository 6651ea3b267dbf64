"""Node memory use."""

from distprof.capture.series import BYTES, DETAILS, Series
from distprof.sources import Context
from distprof.sources.kernel_files import field, required


class Memory:
    def __init__(self, context: Context) -> None:
        self._meminfo = required(context.root / "proc/meminfo", "mount /proc")
        self._table = context.recorder.table(
            [
                Series("Memory", BYTES),
                Series("Page Cache", BYTES, DETAILS),
                Series("Swap", BYTES, DETAILS),
            ]
        )

    def sample(self, now: int) -> None:
        text = self._meminfo.read()
        used = field(text, b"MemTotal:") - field(text, b"MemAvailable:")
        swap = field(text, b"SwapTotal:") - field(text, b"SwapFree:")
        self._table.add(now, used * 1024, field(text, b"Cached:") * 1024, swap * 1024)


SOURCE = Memory
