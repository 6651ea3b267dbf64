"""Python frames, through py-spy. It writes only when it ends, so it runs a window at a time."""

import os
import re
import shutil
import signal
import sys
import time
from typing import NamedTuple

from distprof.capture.recorder import Recorder
from distprof.capture.stack_tree import BLOCKED, PYTHON, Frame, StackTree

RATE, WINDOW_S = 10, 5
_FRAME = re.compile(r"(.*) \((.*?)(?::(\d+))?\)")
_STACK = re.compile(r"thread \((\d+|0x[\dA-Fa-f]+)\)[^;]*;(.+) (\d+)")
_MOST_FAILURES, _PATIENCE_S = 3, 0.4


class _Spy(NamedTuple):
    child: int
    pid: int
    output: int
    started: int
    is_for_blocked: bool


class PythonStacks:
    def __init__(self, recorder: Recorder) -> None:
        self._tree = StackTree(recorder, PYTHON)
        self._program = shutil.which("py-spy", path=f"{os.path.dirname(sys.argv[0])}:{os.defpath}")
        self._spy: _Spy | None = None
        self._failures = 0
        self._has_blocked_stack = False

    @property
    def has_failed(self) -> bool:
        return not self._program or self._failures >= _MOST_FAILURES

    def follow(self, pid: int, is_blocked: bool) -> None:
        """A process that has long been blocked gets one stack of where it stands."""
        self._has_blocked_stack &= is_blocked
        if self._spy:
            is_wrong = pid != self._spy.pid or is_blocked != self._spy.is_for_blocked
            self.collect(stop=is_wrong)
        if not (self._spy or self._has_blocked_stack or self.has_failed):
            self._start(pid, is_blocked)
            self._has_blocked_stack = is_blocked

    def _start(self, pid: int, is_blocked: bool) -> None:
        assert self._program
        output = os.memfd_create("stacks", 0)
        options = (
            f"--nonblocking --threads --format raw --rate {RATE} --pid {pid} -o /dev/fd/{output}"
        )
        options += " --idle --duration 1" if is_blocked else f" --duration {WINDOW_S}"
        child = os.posix_spawn(
            self._program, ["py-spy", "record", *options.split()], {}, setsigmask=()
        )
        self._spy = _Spy(child, pid, output, time.monotonic_ns(), is_blocked)

    def collect(self, stop: bool, ended: int | None = None) -> None:
        if not (spy := self._spy):
            return
        if stop:
            os.kill(spy.child, signal.SIGINT)
        deadline = time.monotonic() + _PATIENCE_S
        while not (waited := os.waitpid(spy.child, os.WNOHANG))[0]:
            if not stop:
                return
            if time.monotonic() > deadline:
                os.kill(spy.child, signal.SIGKILL)
            time.sleep(0.005)
        self._spy = None
        with open(spy.output, errors="backslashreplace") as file:
            self._record(spy, file.read().splitlines(), ended or time.monotonic_ns())
        self._failures = self._failures + 1 if waited[1] and not stop else 0

    def _record(self, spy: _Spy, lines: list[str], ended: int) -> None:
        """py-spy keeps no times, so each stack's samples are spread over the window."""
        tree = self._tree
        for match in filter(None, map(_STACK.fullmatch, lines)):
            tid, count = int(match[1], 0) % (1 << 32), int(match[3])
            if spy.is_for_blocked and tid != spy.pid:
                continue
            frames = [*map(_frame, match[2].split(";")), *[BLOCKED] * spy.is_for_blocked]
            node = tree.node(map(tree.frame, frames))
            for number in range(count):
                when = spy.started + (ended - spy.started) * (2 * number + 1) // (2 * count)
                tree.add(when, node, tid, 10**9 // RATE)
        tree.publish()


def _frame(text: str) -> Frame:
    match = _FRAME.fullmatch(text)
    return Frame(match[1], match[2], int(match[3] or 0), PYTHON) if match else Frame(text)
