"""Host or GPU memory that keeps growing."""

from collections.abc import Iterator

import numpy as np

from distprof.analysis import series
from distprof.analysis.findings import Finding
from distprof.analysis.series import SECOND, Window
from distprof.analysis.study import Study
from distprof.capture import gpu_series
from distprof.model import words
from distprof.model.counters import Counter
from distprof.model.job import Node

_LEAST_BYTES, _LEAST_SHARE, _SHORTEST_S, _STEPS = 24 << 20, 0.1, 1.0, 4


def find(study: Study) -> Iterator[Finding]:
    start, end = study.window
    window = start + (end - start) // 5, end  # programs fill their memory as they start
    if study.runtime_s < _SHORTEST_S:
        return
    host, device = [], []
    for node in study.job.nodes:
        rates = {
            r.number: rate
            for r in node.ranks
            if (rate := _rate(series.named(r.counters, "RSS"), window))
        }
        if rates:
            host.append(
                (_room(node) / sum(rates.values()), max(rates.values()), list(rates), node.name)
            )
        for gpu in node.gpus:
            used = gpu.counters.get(gpu_series.MEMORY)
            if used and node.ranks_on(gpu) and (rate := _rate(used, window)):
                room = (gpu.info["memory_bytes"] or np.inf) - used.values.max()
                device.append(
                    (room / rate, rate, node.ranks_on(gpu), f"GPU {gpu.index} of {node.name}")
                )

    for cause, found in (("host", host), ("gpu", device)):
        if found:
            left_s, rate, _, where = min(found)
            ranks = sorted({rank for _, _, some, _ in found for rank in some})
            summary = (
                f"The {'GPU ' * (cause == 'gpu')}memory of {words.ranks(ranks)} grew steadily, by "
                f"{words.size(rate)} a second."
            )
            if np.isfinite(left_s) and study.job.first_failure is None:
                summary += f" At that rate {where} is full in {words.duration(max(0, left_s))}."
            advice = (
                "Look for memory, requests or communicators that each step makes and never frees."
            )
            evidence: dict[str, object] = {
                "bytes_a_second": rate,
                "left_s": float(max(0, left_s)) if np.isfinite(left_s) else None,
            }
            yield Finding("memory_growth", ranks, cause, 0.0, summary, advice, [window], evidence)


def _rate(used: Counter | None, window: Window) -> float | None:
    """Bytes a second, if its floor rose in every part of the window."""
    if not used:
        return None
    alive = (used.values > 0) & (used.times >= window[0]) & (used.times <= window[1])
    if alive.sum() < 2 * (_STEPS + 1):
        return None
    parts = list(
        zip(*(np.array_split(c[alive], _STEPS + 1) for c in (used.times, used.values)), strict=True)
    )
    floors = np.array([values.min() for _, values in parts])
    growth, span_s = floors[-1] - floors[0], (parts[-1][0][0] - parts[0][0][0]) / SECOND
    is_steady = np.diff(floors).min() > growth / _STEPS / 3
    return (
        float(growth / span_s)
        if is_steady and growth > max(_LEAST_BYTES, _LEAST_SHARE * floors[0])
        else None
    )


def _room(node: Node) -> float:
    """At the job's peak."""
    used, limit, own = (
        series.named(node.counters, n) for n in ("Memory", "Job Memory Limit", "Job Memory")
    )
    room = node.info.get("memory_bytes", np.inf) - (used.values.max() if used else 0)
    if limit and own:
        resident = sum(rank.peak_rss_bytes or 0 for rank in node.ranks)  # cache would make way
        room = min(room, limit.values[-1] - min(resident, own.values.max()))
    return float(room)
