"""Keeping a stream within its share of --max-size, without knowing how long the run will be."""

_FREE_SHARE = 0.3  # may be spent at any rate
_RESERVE = 0.15  # for the last batches
_HORIZON = 4  # the rest must last this many times as long as the run has so far
_LOOK_NS = 400_000_000


class Budget:
    def __init__(self, size: float, started: int, deadline: int | None = None) -> None:
        """`deadline` is when the run must end, if that is known."""
        self._size, self._started, self._deadline = size * (1 - _RESERVE), started, deadline
        self._spent = self._spent_before = 0
        self._looked = started
        self.slowdown = 1.0

    def spend(self, size: int, now: int) -> None:
        """Adjusts `slowdown`, by which all rates are to be divided."""
        self._spent += size
        if now - self._looked < _LOOK_NS:
            return
        rate = (self._spent - self._spent_before) / (now - self._looked)
        self._looked, self._spent_before = now, self._spent
        if self._spent > _FREE_SHARE * self._size:
            horizon = _HORIZON * (now - self._started)
            if self._deadline and self._deadline > now:
                horizon = min(horizon, (self._deadline - now) * 5 // 4)
            allowed = max(1.0, self._size - self._spent) / horizon
            self.slowdown = min(1e6, max(1.0, self.slowdown * min(64, max(0.7, rate / allowed))))
