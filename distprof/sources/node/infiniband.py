"""InfiniBand traffic."""

from distprof.capture.series import rate
from distprof.sources import Context, Unavailable
from distprof.sources.kernel_files import optional

_BYTES_PER_COUNT = 4  # the counters count four-byte words


class InfiniBand:
    def __init__(self, context: Context) -> None:
        ports = (context.root / "sys/class/infiniband").glob("*/ports/*/counters")
        pairs = ((optional(p / "port_rcv_data"), optional(p / "port_xmit_data")) for p in ports)
        self._ports = [(received, sent) for received, sent in pairs if received and sent]
        if not self._ports:
            raise Unavailable("no port with counters in /sys/class/infiniband")
        self._table = context.recorder.table(
            [rate("InfiniBand In", "B/s"), rate("InfiniBand Out", "B/s")]
        )
        self._first = self._read()  # lifetime totals are too large for a double to hold exactly

    def _read(self) -> list[int]:
        return [sum(int(file.read()) for file in files) for files in zip(*self._ports, strict=True)]

    def sample(self, now: int) -> None:
        totals = zip(self._read(), self._first, strict=True)
        self._table.add(now, *((total - first) * _BYTES_PER_COUNT for total, first in totals))


SOURCE = InfiniBand
