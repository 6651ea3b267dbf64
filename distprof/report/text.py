"""The report as plain text, fit for a batch job's log."""

import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from distprof.capture import gpu_series
from distprof.contract.errors import printable
from distprof.model import words
from distprof.model.job import Gpu, Job, Rank

_MOST_ROWS = 32
_MOST_ENDINGS = 4


def summary(job: Job, trace: Path) -> str:
    """What a run prints when it ends."""
    first, *rest = *_overview(job), _trace_line(trace)
    return _joined([f"distprof: {first}", *(f"  {line}" for line in rest)])


def report(job: Job, trace: Path | None) -> str:
    first, *rest = _overview(job)
    lines = [first, *(f"  {line}" for line in rest), "", *_node_table(job), "", *_rank_table(job)]
    if any(gpu.counters for node in job.nodes for gpu in node.gpus):
        lines += ["", *_gpu_table(job)]
    return _joined([*lines, "", _trace_line(trace)] if trace else lines)


def _joined(lines: list[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)


def _trace_line(trace: Path) -> str:
    return f"Trace: {trace} (open it at https://ui.perfetto.dev)"


def _overview(job: Job) -> Iterator[str]:
    programs = list(dict.fromkeys(os.path.basename(rank.command[0]) for rank in job.ranks))
    verb = {"completed": "completed in", "running": "running for"}.get(
        job.state, f"{job.state} after"
    )
    yield (
        f"{', '.join(programs[:3]) or 'job'}{', ...' if programs[3:] else ''}: "
        f"{words.count(job.size, 'rank')} on {words.count(len(job.nodes), 'node')}, "
        f"{verb} {words.duration((job.end - job.start) / 1e9)}"
    )
    yield from _endings(job)
    yield from _spread("CPU", job.ranks, _cpu_share, lambda share: f"{share:.0%}")
    yield from _spread("Time in MPI", job.ranks, _mpi_share, lambda share: f"{share:.0%}")
    if (
        job.mpi_mode != "off"
        and job.launcher != "torchrun"
        and (unseen := [r.number for r in job.ranks if not r.mpi])
    ):
        where = "" if len(unseen) == len(job.ranks) else f" in {words.ranks(unseen)}"
        yield f"MPI was not seen{where}: the program uses none, or has it linked statically"
    yield from _spread("Peak RSS", job.ranks, lambda rank: rank.peak_rss_bytes, words.size)
    yield from _gpus(job)
    yield from _quality(job)


def _endings(job: Job) -> Iterator[str]:
    by_ending = defaultdict(list)
    for rank in sorted(job.ranks, key=lambda rank: (rank is not job.first_failure, rank.end)):
        if rank.ending != "running" and (rank.ending != "exit" or rank.exit_code):
            by_ending[words.ending(rank)].append(rank)
    for ending, ranks in list(by_ending.items())[:_MOST_ENDINGS]:
        when = "after" if ranks[0].has_exited else "last seen at"
        numbers = words.ranks([rank.number for rank in ranks]).capitalize()
        time = words.duration((ranks[0].end - job.start) / 1e9)
        is_first = (
            ranks[0] is job.first_failure and len(by_ending) > 1 and ranks[0].ending != "unknown"
        )
        first = f" (rank {ranks[0].number} was first)" if len(ranks) > 1 else " (first)"
        yield f"{numbers}: {ending}, {when} {time}{first * is_first}"
    if missing := job.missing_ranks:
        yield (
            f"No data from {words.ranks(missing)}: not started under distprof, or writing to "
            "another folder. Give distprof merge the folders of all nodes."
        )


def _cpu_share(rank: Rank) -> float | None:
    return None if rank.cpu_s is None else rank.cpu_s * 1e9 / max(1, rank.end - rank.start)


def _mpi_share(rank: Rank) -> float | None:
    return (
        rank.mpi.threads[0].time_ns / max(1, rank.end - rank.start)
        if rank.mpi and rank.mpi.threads
        else None
    )


def _spread(
    title: str,
    ranks: list[Rank],
    measure: Callable[[Rank], float | None],
    show: Callable[[float], str],
) -> Iterator[str]:
    known = sorted((value, rank.number) for rank in ranks if (value := measure(rank)) is not None)
    if not known:
        return
    (low, lowest), (high, highest) = known[0], known[-1]
    if show(low) == show(high):
        yield f"{title}: {show(low)}{' on every rank' if len(known) > 1 else ''}"
    else:
        median = show(statistics.median(value for value, _ in known))
        yield (
            f"{title}: median {median}, from {show(low)} (rank {lowest}) "
            f"to {show(high)} (rank {highest})"
        )


def _gpus(job: Job) -> Iterator[str]:
    if not (gpus := [gpu for node in job.nodes for gpu in node.gpus if gpu.counters]):
        return
    parts = [f"{len(gpus):,} sampled"]
    if busy := [c.mean for gpu in gpus if (c := gpu.counters.get(gpu_series.GFX_BUSY))]:
        low, high = f"{min(busy):.0f}%", f"{max(busy):.0f}%"
        parts.append(f"{low if low == high else f'{low} to {high}'} busy")
    if joules := sum(gpu.energy_j or 0 for gpu in gpus):
        parts.append(words.energy(joules))
    yield f"GPUs: {', '.join(parts)}"


def _quality(job: Job) -> Iterator[str]:
    quality = job.quality
    parts = [words.count(quality.stored, "record"), f"{quality.lost:,} lost"]
    if quality.skipped_ticks:
        parts.append(f"{words.count(quality.skipped_ticks, 'tick')} skipped")
    if quality.damaged_blocks:
        parts.append(words.count(quality.damaged_blocks, "damaged block"))
    errors = [node.clock_error_ns for node in job.nodes]
    if None in errors:
        parts.append(f"{words.count(errors.count(None), 'node')} aligned by wall clock only")
    elif len(errors) > 1:
        parts.append(f"clocks within {words.duration(max(e or 0 for e in errors) / 1e9)}")
    yield f"Data: {', '.join(parts)}; distprof used {words.duration(quality.profiler_cpu_s)} of CPU"
    yield from (f"Note: {note}" for note in quality.notes[:_MOST_ENDINGS])


def _node_table(job: Job) -> Iterator[str]:
    rows = [
        (
            node.name,
            words.ranges((rank.number for rank in node.ranks), 4),
            f"{node.info['cpus']} x {node.info['cpu_model']}" if node.info else "-",
            words.size(node.info["memory_bytes"]) if node.info else "-",
            words.clock(node),
        )
        for node in job.nodes
    ]
    return _table(("Node", "Ranks", "CPUs", "Memory", "Clock"), rows)


def _rank_table(job: Job) -> Iterator[str]:
    rows = [
        (
            str(rank.number),
            rank.node,
            words.duration((rank.end - rank.start) / 1e9),
            "-" if rank.cpu_s is None else words.duration(rank.cpu_s),
            "-" if rank.peak_rss_bytes is None else words.size(rank.peak_rss_bytes),
            words.ranges(rank.affinity, 4),
            words.ending(rank),
        )
        for rank in job.ranks
    ]
    return _table(("Rank", "Node", "Wall", "CPU", "Peak RSS", "Cores", "Ending"), rows)


def _gpu_table(job: Job) -> Iterator[str]:
    def cell(gpu: Gpu, name: str, peak: bool = False) -> str:
        if not (counter := gpu.counters.get(name)):
            return "-"
        return words.quantity(counter.values.max() if peak else counter.mean, counter.unit)

    rows = [
        (
            f"{node.name} {gpu.index}",
            gpu.pci,
            words.ranges(node.ranks_on(gpu), 4) or "-",
            cell(gpu, gpu_series.GFX_BUSY),
            cell(gpu, gpu_series.POWER),
            cell(gpu, gpu_series.TEMPERATURE, peak=True),
            cell(gpu, gpu_series.MEMORY, peak=True),
            words.energy(gpu.energy_j) if gpu.energy_j else "-",
        )
        for node in job.nodes
        for gpu in node.gpus
        if gpu.counters
    ]
    titles = "GPU", "Address", "Ranks", "Busy", "Power", "Hottest", "Peak memory", "Energy"
    return _table(titles, rows)


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    shown = [titles, *([printable(cell) for cell in row] for row in rows[:_MOST_ROWS])]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    for row in shown:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    if len(rows) > _MOST_ROWS:
        yield f"... and {len(rows) - _MOST_ROWS:,} more; --json lists all"
