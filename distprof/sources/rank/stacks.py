"""Call stacks."""

import errno
import os
import select
import time
from contextlib import suppress

from distprof.capture.stack_tree import NATIVE, StackTree
from distprof.contract.host import read_or_empty
from distprof.contract.options import DEFAULT_STACK_RATE
from distprof.sources import Context, Unavailable
from distprof.sources.kernel_files import SECOND
from distprof.sources.rank._family import LessAndLess, descendants
from distprof.sources.rank._stacks import libdw, perf
from distprof.sources.rank._stacks.python import PythonStacks
from distprof.sources.rank._stacks.threads import Threads

_MOST_PROCESSES, _MOST_EVENTS, _LARGE_RINGS = 16, 512, 2
_OWN_SHARE = 0.007  # of the CPU time that is sampled; above it, the default rate is lowered
_SAMPLES_TO_JUDGE = 500


class Stacks:
    def __init__(self, context: Context) -> None:
        self._context, self._rank = context, context.assignment
        if not (rate := self._rank.options.stacks):
            raise Unavailable("switched off by --stacks off")
        try:
            libdw.library()
        except OSError:
            context.warn("no call stacks without libdw.so.1; install libdw1 or elfutils-libs")
            raise Unavailable("libdw.so.1 is missing; install libdw1 or elfutils-libs") from None
        self._least_period = self._period = round(SECOND / rate)
        self._tree = StackTree(context.recorder, NATIVE)
        self._python: PythonStacks | None = None
        self._processes: dict[int, Threads] = {}
        self._schedule = LessAndLess(self._rank.started, SECOND // 2)
        self._full_rings = select.epoll()
        self.doorbell: int | None = self._full_rings.fileno()
        self._is_refused = self._is_over = False
        self._last_tick = self._last_running = self._settled = self._cost_ns = self._samples = 0

    def sample(self, now: int) -> None:
        options = self._rank.options
        self._drain_rings()
        if options.duration and now >= self._rank.started + options.delay + options.duration:
            self._finish()
            return
        if self._schedule.is_due(now):
            self._discover()
        elapsed, self._last_tick = now - (self._last_tick or now), now
        if elapsed and not ((main := self._main()) and main.sample_if_blocked(now, elapsed)):
            self._last_running = now

    def drain(self, last: bool) -> bool:
        for fd, what in self._full_rings.poll(0):
            if what & select.EPOLLHUP:
                self._full_rings.unregister(fd)
        self._drain_rings()
        if last:
            self._finish()
        elif (now := time.monotonic_ns()) > self._settled + SECOND // 4:
            self._settled = now
            for process in self._processes.values():
                process.settle(now, self._period)
            self._follow_python()
            self._adjust_rate()
        self._tree.publish()
        return False

    def _main(self) -> Threads | None:
        """The program, and not a script that waits for it."""
        busiest_first = reversed(self._processes.values())
        return max(
            busiest_first, key=lambda process: process.cpu_ns // (SECOND // 20), default=None
        )

    def _drain_rings(self) -> None:
        started = time.thread_time_ns()
        self._samples += sum(process.drain(self._period) for process in self._processes.values())
        self._cost_ns += time.thread_time_ns() - started

    def _discover(self) -> None:
        for pid in [] if self._is_over else descendants(self._rank.pid):
            if pid not in self._processes and len(self._processes) < _MOST_PROCESSES:
                with suppress(OSError):  # it has ended, or is set-uid
                    self._processes[pid] = Threads(pid, self._tree, self._open_event)
        for pid, process in list(self._processes.items()):
            try:
                process.discover()
            except OSError:
                process.drain(self._period)
                self._processes.pop(pid).close()

    def _open_event(self, tid: int) -> perf.Event | None:
        count = sum(len(process.events) for process in self._processes.values())
        if self._is_refused or count >= _MOST_EVENTS:
            return None
        try:
            event = perf.Event(tid, self._period, perf.SIZES[count >= _LARGE_RINGS :])
        except ProcessLookupError:
            return None
        except OSError as error:
            self._is_refused = True
            self._context.warn(_refusal(error))
            return None
        # Where ticks come often enough, waking only at those keeps all ranks in step.
        if SECOND / self._rank.options.rate / self._period > event.capacity / 2:
            self._full_rings.register(event.fd, select.EPOLLIN)
        return event

    def _follow_python(self) -> None:
        if (main := self._main()) and main.space.is_python:
            self._python = self._python or PythonStacks(self._context.recorder)
            had_failed = self._python.has_failed
            self._python.follow(main.pid, self._last_tick - self._last_running > SECOND // 2)
            if self._python.has_failed and not had_failed:
                self._context.warn(
                    "no Python frames: py-spy cannot read this Python, or "
                    "kernel.yama.ptrace_scope is above 1"
                )

    def _adjust_rate(self) -> None:
        slowest = round(self._least_period * self._context.recorder.slowdown)
        wanted = max(slowest, self._period if self._samples < _SAMPLES_TO_JUDGE else 0)
        if self._samples >= _SAMPLES_TO_JUDGE:
            if self._rank.options.stacks <= DEFAULT_STACK_RATE:
                wanted = max(slowest, round(self._cost_ns / self._samples / _OWN_SHARE))
            self._cost_ns = self._samples = 0
        if abs(wanted - self._period) > self._period // 5:
            self._period = wanted
            for process in self._processes.values():
                for event in process.events.values():
                    event.set_period(wanted)

    def _finish(self) -> None:
        self._is_over = True
        if self._python:
            self._python.collect(stop=True, ended=self._last_tick)
        while self._processes:
            process = self._processes.popitem()[1]
            process.settle(max(self._last_tick, self._settled), self._period)
            process.close()


def _refusal(error: OSError) -> str:
    if error.errno == errno.ENOMEM:
        return "some threads have no call stacks; raise ulimit -l, or kernel.perf_event_mlock_kb"
    level = read_or_empty("/proc/sys/kernel/perf_event_paranoid").strip()
    remedy = f"kernel.perf_event_paranoid=2 (it is {level})"
    if not level.isdecimal() or int(level) <= 2 or not os.geteuid():
        remedy = "a kernel and container that allow perf_event_open"
    return f"running threads have no call stacks ({error.strerror}); that needs {remedy}"


SOURCE = Stacks
