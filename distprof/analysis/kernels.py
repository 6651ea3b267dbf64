"""What ran on the GPUs, and how long they had nothing to run while their ranks were in MPI."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from distprof.analysis import series
from distprof.analysis.series import Window
from distprof.capture.columns import Column
from distprof.capture.dispatches import COUNTER
from distprof.contract.records import Role
from distprof.model.job import Gpu, Job, Node


@dataclass
class Kernel:
    name: str
    count: int = 0
    time_ns: int = 0
    counters: dict[str, float] = field(default_factory=dict)  # sums over its dispatches


def totals(job: Job, window: Window) -> tuple[list[Kernel], list[Kernel]]:
    """Of kernels, and of memory copies, the costliest first."""
    found: dict[tuple[int, str], Kernel] = {}
    for process in (process for rank in job.ranks for process in rank.dispatches):
        for chunk in process.chunks():
            rows = np.flatnonzero((chunk["start"] >= window[0]) & (chunk["start"] <= window[1]))
            keys, which = np.unique(
                2 * chunk["name"][rows] + (chunk["is_copy"][rows] != 0), return_inverse=True
            )
            counts, times = np.bincount(which), np.zeros(len(keys), np.int64)
            np.add.at(times, which, (chunk["end"] - chunk["start"])[rows])
            values = {n[1:]: c[rows].view(np.float64) for n, c in chunk.items() if n[0] == COUNTER}
            sums = {
                n: (
                    np.bincount(which, np.nan_to_num(v, posinf=0, neginf=0)),
                    np.bincount(which, ~np.isnan(v)),
                )
                for n, v in values.items()
            }
            for place, key in enumerate(keys.tolist()):
                name = process.names[key // 2]
                kernel = found.setdefault((key % 2, name), Kernel(name))
                kernel.count += int(counts[place])
                kernel.time_ns += int(times[place])
                for counter, (total, known) in sums.items():
                    if known[place]:
                        kernel.counters[counter] = kernel.counters.get(counter, 0) + float(
                            total[place]
                        )
    ordered = sorted(found.items(), key=lambda item: -item[1].time_ns)
    return [k for (is_copy, _), k in ordered if not is_copy], [
        k for (is_copy, _), k in ordered if is_copy
    ]


def shares(node: Node, window: Window) -> dict[Gpu, tuple[float, float | None]]:
    """Of the window: with a kernel running, and with none while the GPU's ranks were in MPI."""
    spans: dict[str, list[Column]] = defaultdict(list)
    for process in (process for rank in node.ranks for process in rank.dispatches):
        for chunk in process.chunks():
            for number, device in process.devices.items():
                rows = (chunk["device"] == number) & (chunk["is_copy"] == 0)
                spans[device["pci"]].append(
                    np.column_stack([chunk["start"][rows], chunk["end"][rows]])
                )
    result, length = {}, max(1, window[1] - window[0])
    for gpu in node.gpus:
        if not len(every := np.concatenate(spans[gpu.pci] or [np.empty((0, 2), np.int64)])):
            continue
        times, busy = _running_total(every)
        starved = []
        for rank in (rank for rank in node.ranks if gpu.pci in rank.binding.gpus):
            if rank.mpi and rank.mpi.main:
                starved.append(0.0)
                for calls in rank.mpi.events(rank.mpi.main, window):
                    start, end = (np.clip(calls[name], *window) for name in ("start", "end"))
                    idle = (
                        end - start - (series.at(times, busy, end) - series.at(times, busy, start))
                    )
                    density = np.where(
                        calls["role"] == Role.FOLD,
                        calls["bytes"] / np.maximum(1, calls["end"] - calls["start"]),
                        1,
                    )
                    starved[-1] += float((idle * density)[calls["is_part"] == 0].sum())
        working = float(np.diff(series.at(times, busy, np.array(window)))[0])
        result[gpu] = working / length, sum(starved) / len(starved) / length if starved else None
    return result


def _running_total(spans: Column) -> tuple[Column, Column]:
    """Of the time in which at least one of them lasts."""
    starts, ends = spans[np.argsort(spans[:, 0], kind="stable")].T
    ends = np.maximum.accumulate(ends)
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    after = np.cumsum(ends - starts)
    return np.column_stack([starts, ends]).ravel(), np.column_stack(
        [after - (ends - starts), after]
    ).ravel()
