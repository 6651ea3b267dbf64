"""Side-by-side measurements. Each module has `run(scratch)`, which yields `Figure`s."""

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.support import environment


class Figure(NamedTuple):
    what: str
    measured: str
    target: str = ""
    met: bool | None = None


def interleaved(rounds: int, **contestants: Callable[[], float]) -> dict[str, float]:
    """The median of each, taken in turns so that a noisy minute hits all alike."""
    results = [{name: run() for name, run in contestants.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(r[name] for r in results[1:]) for name in contestants}


def output(command: Sequence[object], folder: Path, env: Mapping[str, str] | None = None) -> str:
    words, variables = list(map(str, command)), environment(**(env or {}))
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stderr}")
    return done.stdout


def wall_time(command: Sequence[object], folder: Path) -> float:
    started = time.perf_counter()
    output(command, folder)
    return time.perf_counter() - started
