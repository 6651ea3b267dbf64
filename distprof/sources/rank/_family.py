"""Listing a rank's processes, for sources that look at them only now and then."""

import os
from contextlib import suppress

from distprof.contract.host import read_or_empty
from distprof.sources.kernel_files import SECOND


def descendants(pid: int) -> list[int]:
    """`pid` and all below it, parents first."""
    found = [pid]
    for parent in found:
        with suppress(OSError):  # it has ended
            for thread in os.listdir(f"/proc/{parent}/task"):
                found += map(int, read_or_empty(f"/proc/{parent}/task/{thread}/children").split())
    return found


class LessAndLess:
    """For what a program mostly settles as it starts: due at every tick, then ever more rarely."""

    def __init__(self, started: int, longest_ns: int = 5 * SECOND) -> None:
        self._started, self._longest, self._next = started, longest_ns, 0

    def is_due(self, now: int) -> bool:
        if now < self._next:
            return False
        self._next = now + min((now - self._started) // 8, self._longest)
        return True
