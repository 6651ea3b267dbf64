"""How often the first finding is right, on real programs with one planted fault each."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks import Figure
from tests.planted import FAULTS, first_finding
from tests.support.shell import Shell

_RUNS = int(os.environ.get("RUNS", 10))


def run(scratch: Path) -> Iterator[Figure]:
    for name, planted in FAULTS.items():
        right, errors, wrong = 0, [0.0], ""
        for number in range(_RUNS):
            (folder := scratch / f"{name}-{number}").mkdir()
            found = first_finding(Shell(folder), name)
            if [found.get(key) for key in ("kind", "ranks", "cause")] != list(planted[:3]):
                wrong = f"; wrong: {found.get('summary')}"
                continue
            right += 1
            errors.append(abs(found["cost_s"] / planted.cost_s - 1) if planted.cost_s else 0)
        cost = f", cost within {max(errors):.0%}" if planted.cost_s else ""
        is_met = right == _RUNS and max(errors) <= 0.2
        yield Figure(name, f"{right} of {_RUNS}{cost}{wrong}", "all, 20%", is_met)
