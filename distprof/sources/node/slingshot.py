"""Slingshot traffic, from the counters of its CXI cards."""

from distprof.capture.series import rate
from distprof.sources import Context, Unavailable
from distprof.sources.kernel_files import EverySecond, optional


class Slingshot:
    def __init__(self, context: Context) -> None:
        cards = sorted(context.root.glob("sys/class/cxi/cxi*/device/telemetry"))
        self._files = [
            [file for card in cards if (file := optional(card / f"hni_sts_{way}_ok_octets"))]
            for way in ("rx", "tx")
        ]
        if not all(self._files):
            raise Unavailable("no card with telemetry in /sys/class/cxi")
        self._table = context.recorder.table(
            [rate("Slingshot In", "B/s"), rate("Slingshot Out", "B/s")]
        )
        self._schedule = EverySecond()  # a read makes the card copy out all of its counters

    def sample(self, now: int) -> None:
        """Each reads like `1234@1700000000.5`."""
        if self._schedule.is_due(now):
            totals = (sum(int(f.read().partition(b"@")[0]) for f in files) for files in self._files)
            self._table.add(now, *totals)


SOURCE = Slingshot
