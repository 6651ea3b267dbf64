"""One process in /proc, read with as few system calls as its activity allows."""

import os
import time
from collections.abc import Callable
from typing import Protocol

from distprof.contract import usage
from distprof.sources.kernel_files import JIFFY_S, KernelFile, field, optional

_JIFFY_NS = round(JIFFY_S * 1e9)
_PAGE = os.sysconf("SC_PAGE_SIZE")
_FORKED_WITHOUT_EXEC = 0x40
# Fields of /proc/PID/stat, counted from the one after the name.
_FLAGS, _MINOR, _CHILD_MINOR, _MAJOR, _CHILD_MAJOR = 6, 7, 8, 9, 10
_USER, _SYSTEM, _CHILD_USER, _CHILD_SYSTEM, _THREADS, _RSS, _CORE = 11, 12, 13, 14, 17, 21, 36

GONE = (ProcessLookupError, FileNotFoundError)


class ThreadLog(Protocol):
    def ran(self, now: int, name: bytes, cpu_ns: int, core: int) -> None: ...
    def rested(self, now: int) -> None: ...


def split_stat(text: bytes) -> tuple[bytes, list[bytes]]:
    name, _, rest = text.rpartition(b") ")
    return name.partition(b"(")[2], rest.split(None, _CORE + 1)


class _Thread:
    __slots__ = ("children", "cpu", "delay", "log", "schedstat", "stat", "switches")

    def __init__(self, folder: str, log: ThreadLog) -> None:
        self.stat = KernelFile(f"{folder}/stat")
        self.schedstat = optional(f"{folder}/schedstat")
        self.children = optional(f"{folder}/children")
        self.cpu = self.delay = self.switches = 0
        self.log = log


class Process:
    """Every method raises one of GONE once the process has been reaped."""

    def __init__(
        self, pid: int, parent: "Process | None", log_for: Callable[[int], ThreadLog]
    ) -> None:
        self.pid, self.parent = pid, parent
        self.own = [0] * usage.FIELDS
        self.reaped = [0] * usage.FIELDS  # the kernel's totals for the children it waited for
        self.departed = [0] * usage.FIELDS  # ours, for the children that we saw go
        self.rss = self.peak_rss = self.thread_count = 0
        self._log_for = log_for
        self._cpu_clock = ~pid << 3 | 2  # what clock_getcpuclockid returns
        self._stat = KernelFile(f"/proc/{pid}/stat")
        self._status = KernelFile(f"/proc/{pid}/status")
        self._io = optional(f"/proc/{pid}/io")
        self._threads: dict[int, _Thread] = {}
        self._active: list[int] = []  # the threads that ran during the previous tick
        self._is_new = True

    def total(self) -> list[int]:
        """With its former children, whom neither the kernel nor we have all seen."""
        return [
            own + (reaped if reaped > departed else departed)
            for own, reaped, departed in zip(self.own, self.reaped, self.departed, strict=True)
        ]

    def update(self, now: int, thorough: bool) -> list[bytes]:
        """Read what may have changed. Returns the pids of children, at least of all new ones."""
        try:
            cpu = time.clock_gettime_ns(self._cpu_clock)
        except OSError:
            raise ProcessLookupError from None
        own, thorough = self.own, thorough or self._is_new
        used = cpu - own[usage.CPU]
        if not (used or thorough or self._active):
            return []

        name, stat = split_stat(self._stat.read())
        own[usage.CPU] = cpu
        own[usage.USER] = int(stat[_USER]) * _JIFFY_NS
        own[usage.SYSTEM] = int(stat[_SYSTEM]) * _JIFFY_NS
        own[usage.MINOR_FAULTS], own[usage.MAJOR_FAULTS] = int(stat[_MINOR]), int(stat[_MAJOR])
        if stat[_CHILD_MINOR] != b"0":
            user, system = int(stat[_CHILD_USER]) * _JIFFY_NS, int(stat[_CHILD_SYSTEM]) * _JIFFY_NS
            faults = int(stat[_CHILD_MINOR]), int(stat[_CHILD_MAJOR])
            self.reaped[: usage.IO.start] = user + system, user, system, 0, 0, *faults
        self._update_io()
        # Between vfork and exec, a child shows all of its parent's memory as its own.
        if not (self._is_new and int(stat[_FLAGS]) & _FORKED_WITHOUT_EXEC):
            self.rss = int(stat[_RSS]) * _PAGE
            if thorough and self.rss:
                self._update_peak()
        self._is_new = False

        count, self.thread_count = self.thread_count, int(stat[_THREADS])
        return self._update_threads(now, name, stat, used, thorough or count != self.thread_count)

    def _update_io(self) -> None:
        try:
            if self._io:
                self.own[usage.IO] = usage.parse_io(self._io.read())
        except PermissionError:  # it ran a set-uid program, or is a zombie
            self._io = None

    def _update_peak(self) -> None:
        if b"VmHWM" in (status := self._status.read()):
            self.peak_rss = field(status, b"VmHWM:") * 1024

    def _update_threads(
        self, now: int, name: bytes, stat: list[bytes], unexplained: int, relist: bool
    ) -> list[bytes]:
        children: list[bytes] = []
        was_active, self._active = self._active, []
        for tid in was_active:
            unexplained -= self._update_thread(tid, now, name, stat, children)
        # Usually the same threads as before account for all the time, and the rest have slept.
        if unexplained > 0 or relist:
            for tid in sorted(self._list_threads().difference(was_active)):
                self._update_thread(tid, now, name, stat, children)
        return children

    def _list_threads(self) -> set[int]:
        present = set(map(int, os.listdir(f"/proc/{self.pid}/task")))
        for tid in self._threads.keys() - present:
            del self._threads[tid]
        return present

    def _update_thread(
        self, tid: int, now: int, name: bytes, stat: list[bytes], children: list[bytes]
    ) -> int:
        """Returns the CPU time that it has used. `name` and `stat` are the main thread's."""
        thread = self._threads.get(tid)
        try:
            if thread is None:
                thread = _Thread(f"/proc/{self.pid}/task/{tid}", self._log_for(tid))
                self._threads[tid] = thread
            if thread.schedstat:
                cpu, delay, switches = map(int, thread.schedstat.read().split())
            else:
                own = split_stat(thread.stat.read())[1]
                cpu, delay, switches = (int(own[_USER]) + int(own[_SYSTEM])) * _JIFFY_NS, 0, 0
            if cpu == thread.cpu and switches == thread.switches:
                thread.log.rested(now)
                return 0
            if tid != self.pid:
                name, stat = split_stat(thread.stat.read())
            if thread.children:
                children += thread.children.read().split()
        except GONE:
            if thread:
                thread.log.rested(now)
            return 0
        used = cpu - thread.cpu
        self.own[usage.RUN_DELAY] += delay - thread.delay
        self.own[usage.SWITCHES] += switches - thread.switches
        thread.cpu, thread.delay, thread.switches = cpu, delay, switches
        thread.log.ran(now, name, cpu, int(stat[_CORE]))
        self._active.append(tid)
        return used

    def end(self, now: int) -> None:
        for tid in self._active:
            if thread := self._threads.get(tid):
                thread.log.rested(now)
