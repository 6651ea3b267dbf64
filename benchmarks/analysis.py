"""Findings from generated captures, on one core, reading the capture included."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import Figure
from distprof.analysis.study import Study
from distprof.model.loading import load
from distprof.report import page
from tests.support.generated import generate


def run(scratch: Path) -> Iterator[Figure]:
    for ranks, millions in ((64, 1), (64, 10), (4, 10), (4096, 10)):
        folder = generate(scratch / f"{ranks}-{millions}", ranks, millions * 10**6)
        started = time.process_time()
        study = Study(load([folder], may_be_running=False))
        assert study.findings[0].ranks == [1]
        took = time.process_time() - started
        goal = ("5 s", took <= 5) if millions == 10 else ("", None)
        yield Figure(f"{millions} million events of {ranks} ranks", f"{took:.2f} s", *goal)
    size = len(page.render(study)) / 1e6
    yield Figure("report.html at 4,096 ranks", f"{size:.1f} MB", "5 MB", size < 5)
