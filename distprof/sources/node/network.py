"""Network traffic through the kernel, which leaves out RDMA."""

from distprof.capture.series import rate
from distprof.sources import Context
from distprof.sources.kernel_files import required


class Network:
    def __init__(self, context: Context) -> None:
        self._devices = required(context.root / "proc/net/dev", "mount /proc")
        self._sysfs = context.root / "sys/class/net"
        self._counted: dict[bytes, bool] = {b"lo": False}
        self._previous: dict[bytes, tuple[int, int]] = {}
        self._received = self._sent = 0
        fabrics = (context.root / "sys/class" / name for name in ("infiniband", "cxi"))
        caveat = " (without RDMA)" * any(any(folder.glob("*")) for folder in fabrics)
        self._table = context.recorder.table(
            [rate(f"Network {way}{caveat}", "B/s") for way in ("In", "Out")]
        )

    def _is_counted(self, name: bytes) -> bool:
        """Bonds, bridges and VLANs repeat the traffic of the interfaces below them."""
        if name not in self._counted:
            folder = self._sysfs / name.decode(errors="surrogateescape")
            self._counted[name] = not any(folder.glob("lower_*"))
        return self._counted[name]

    def sample(self, now: int) -> None:
        current = {}
        for line in self._devices.read_table().splitlines()[2:]:
            name, _, counters = line.strip().rpartition(b":")
            if self._is_counted(name):
                words = counters.split()
                received, sent = current[name] = int(words[0]), int(words[8])
                # Interfaces come and go, so add up the rises.
                received_before, sent_before = self._previous.get(name, (received, sent))
                self._received += max(0, received - received_before)
                self._sent += max(0, sent - sent_before)
        self._previous = current
        self._table.add(now, self._received, self._sent)


SOURCE = Network
