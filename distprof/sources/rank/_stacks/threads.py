"""Sampling the threads of one process."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from distprof.capture.stack_tree import BLOCKED, KERNEL, LOST, Frame, StackTree
from distprof.contract.host import read_or_empty
from distprof.sources.kernel_files import KernelFile
from distprof.sources.rank._stacks import perf
from distprof.sources.rank._stacks.address_space import AddressSpace

_BUSY_NS = 3_000_000  # a thread gets an event, and its locked memory, once it has used this
_BLOCKED_COPY = 32 << 10


class Threads:
    def __init__(
        self, pid: int, tree: StackTree, open_event: Callable[[int], perf.Event | None]
    ) -> None:
        self.pid, self._tree, self._open_event = pid, tree, open_event
        self.space = AddressSpace(pid, tree)
        self.events: dict[int, perf.Event] = {}
        self._idle: dict[int, int] = {}  # the CPU time of threads without an event, when first seen
        self._explained: dict[int, int] = {}  # by samples, of each event's CPU time
        self._unsampled = 0  # CPU time that no event covers, and that no row shows yet
        self._covered, self._clock_offset = 0, perf.clock_offset()
        self.cpu_ns = self._cpu_at_tick = self._read_cpu()
        self._settled = time.monotonic_ns()
        self._blocked: tuple[bytes, int, int] | None = None  # where, the CPU time, and the node
        self._syscall: KernelFile | None = None
        with suppress(OSError):
            self._syscall = KernelFile(f"/proc/{pid}/syscall")

    def close(self) -> None:
        for event in self.events.values():
            event.close()
        self.space.close()

    def _read_cpu(self) -> int:
        return time.clock_gettime_ns(~self.pid << 3 | 2)

    def discover(self) -> None:
        """Raises OSError once the process has gone."""
        present = set(map(int, os.listdir(f"/proc/{self.pid}/task")))
        for tid in self.events.keys() - present:
            self._covered += self.events[tid].cpu_ns()
            self.events.pop(tid).close()
        self._idle = {tid: cpu for tid, cpu in self._idle.items() if tid in present}
        for tid in sorted(present - self.events.keys()):
            cpu = int(
                read_or_empty(f"/proc/{self.pid}/task/{tid}/schedstat").partition(" ")[0] or 0
            )
            is_busy = tid == self.pid or cpu - self._idle.setdefault(tid, 0) > _BUSY_NS
            if is_busy and (event := self._open_event(tid)):
                self.events[tid], self._explained[tid] = event, 0
                self.space.read_maps()

    def drain(self, period_ns: int) -> int:
        """Returns the number of samples."""
        records = [(r, tid) for tid, event in self.events.items() for r in event.records()]
        if len(self.events) > 1:
            records.sort(key=lambda pair: pair[0].time)
        for record, tid in records:
            if isinstance(record, perf.Mapping):
                self.space.map(record)
                continue
            registers = record.registers
            frames = self.space.unwind(
                registers, registers[perf.STACK_POINTER], registers[-1], record.stack
            )
            self._tree.add(
                record.time + self._clock_offset, self._tree.node(frames), tid, period_ns
            )
            self._explained[tid] += period_ns
        return len(records)

    def settle(self, now: int, period_ns: int) -> None:
        """Show the CPU time that gave no samples, spread over the time since the last call."""

        def show(mark: Frame, tid: int, count: int) -> int:
            for number in range(count):
                when = self._settled + (now - self._settled) * (2 * number + 1) // (2 * count)
                self._tree.add(when, self._tree.node([self._tree.frame(mark)]), tid, period_ns)
            return max(0, count) * period_ns

        covered = 0
        for tid, event in self.events.items():
            self._explained[tid] += show(LOST, tid, event.lost)
            event.lost, covered = 0, covered + (cpu := event.cpu_ns())
            # One period is the sample that is on its way, and one may be in the ring by now.
            self._explained[tid] += show(KERNEL, tid, (cpu - self._explained[tid]) // period_ns - 1)
        with suppress(OSError):  # it has ended
            used, self.cpu_ns = self._read_cpu() - self.cpu_ns, self._read_cpu()
            self._unsampled += used - (covered + self._covered)
            self._unsampled -= show(
                LOST, self.pid, self._unsampled // period_ns - 1 if self.events else 0
            )
        self._covered, self._settled = -covered, now

    def sample_if_blocked(self, now: int, weight_ns: int) -> bool:
        """Where the main thread stands while it is off the cores, without stopping it."""
        try:
            cpu = self._read_cpu()
            used, self._cpu_at_tick = cpu - self._cpu_at_tick, cpu
            if not self._syscall or (len(self.events) == 1 and used > 0.9 * weight_ns):
                return False
            if (where := self._syscall.read()).startswith(b"running"):
                return False
            if not self._blocked or self._blocked[:2] != (where, cpu):
                sp, pc = (int(word, 16) for word in where.split()[-2:])
                with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
                    stack = os.pread(memory.fileno(), _BLOCKED_COPY, sp)
                if self._syscall.read() != where:
                    return False
                frames = self.space.unwind({perf.STACK_POINTER: sp}, sp, pc, stack)
                self._blocked = where, cpu, self._tree.node([*frames, self._tree.frame(BLOCKED)])
        except OSError:  # it has ended, or Yama forbids it; its last sample then stands
            return False
        self._tree.add(now, self._blocked[2], self.pid, weight_ns)
        return True
