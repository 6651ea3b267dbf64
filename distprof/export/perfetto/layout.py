"""A job as tracks: job > node > rank."""

import os
import shlex
from pathlib import Path

import numpy as np

from distprof import __version__
from distprof.analysis.findings import Finding
from distprof.analysis.study import Study
from distprof.capture import gpu_series
from distprof.capture.series import DETAILS
from distprof.capture.stack_tree import PYTHON
from distprof.export.perfetto import mpi
from distprof.export.perfetto.encoder import TraceWriter, Track
from distprof.export.perfetto.stacks import StackWriter
from distprof.model import timeline, words
from distprof.model.counters import Counter
from distprof.model.job import Gpu, Node, Rank

_Lanes = dict[int, Track]  # by the identity of an MPI thread
_LEADING = ("% in MPI", "CPU", "Memory", "RSS", "Network In", "Network Out")


def write(study: Study, path: Path) -> None:
    with path.open("wb") as file:
        _job(TraceWriter(file), study)


def _job(trace: TraceWriter, study: Study) -> None:
    job, root = study.job, trace.track("job")
    for finding in study.findings:
        _finding(trace, trace.track("Findings", root), finding)
    quality = job.quality
    about: dict[str, object] = {
        "id": job.id,
        "launcher": job.launcher,
        "size": job.size,
        "state": job.state,
        "missing_ranks": words.ranges(job.missing_ranks) or None,
        "lost_samples": quality.lost,
        "damaged_blocks": quality.damaged_blocks,
        "notes": "; ".join(quality.notes) or None,
        "cause": job.first_failure and words.ending(job.first_failure),
        "first_failed_rank": job.first_failure and job.first_failure.number,
        **{f"slurm_{name}": value for name, value in job.slurm.items()},
        "distprof_version": __version__,
    }
    title = f"{job.id}: {words.count(job.size, 'rank')}, {job.state}"
    if job.missing_ranks:
        title += f", no data from {words.ranks(job.missing_ranks)}"
    trace.slice(trace.track("Run", root), title, job.start, job.end, about)
    lanes: _Lanes = {}
    for node in job.nodes:
        _node(trace, trace.track(node.name, root), node, lanes)
    calls = timeline.build(job)
    mpi.write(trace, calls, [lanes[id(thread)] for _, thread in calls.lanes])
    stacks = StackWriter(trace)
    for rank in job.ranks:
        _stacks(stacks, rank)
    trace.finish()


def _stacks(writer: StackWriter, rank: Rank) -> None:
    for language, stacks in rank.stacks.items():
        if (chosen := stacks.is_on_core).any():
            name = f"rank {rank.number} {'Python ' * (language == PYTHON)}stacks"
            pid = writer.process(name)
            for tid in np.unique(stacks.threads[chosen]).tolist():
                rows = chosen & (stacks.threads == tid)
                writer.thread(
                    pid, f"thread {tid}", stacks.paths, stacks.times[rows], stacks.nodes[rows]
                )


def _finding(trace: TraceWriter, track: Track, finding: Finding) -> None:
    about = {name: getattr(finding, name) for name in ("kind", "cause", "cost_s", "advice")}
    about["ranks"] = words.ranges(finding.ranks)
    for start, end in finding.times:
        trace.slice(track, f"{finding.kind}: {finding.summary}", start, end, about)


def _node(trace: TraceWriter, group: Track, node: Node, lanes: _Lanes) -> None:
    about: dict[str, object] = {"hostname": node.name, **node.info}
    about["numa_cpus"] = "; ".join(node.info.get("numa_cpus", [])) or None
    about["clock"] = words.clock(node)
    about["clock_error_ns"], about["clock_drift_ppm"] = node.clock_error_ns, node.clock_drift_ppm
    for agent in node.agents:
        prefix = f"{agent['type'].lower()}{agent['index']}"
        about |= {f"{prefix}_{k}": v for k, v in agent.items() if k not in ("type", "index")}
    title = node.name
    if info := node.info:
        title += f": {info['cpu_model']}, {words.count(info['cpus'], 'CPU')}"
        title += f", {words.size(info['memory_bytes'])}"
    trace.slice(trace.track("info", group), title, node.start, node.end, about)
    _counters(trace, group, node.counters, "node")
    for gpu in node.gpus:
        if gpu.counters:
            _gpu(trace, trace.track(gpu_series.group(gpu.index), group), gpu, node)
    for rank in node.ranks:
        _rank(trace, trace.track(f"rank {rank.number}", group), rank, lanes)


def _gpu(trace: TraceWriter, group: Track, gpu: Gpu, node: Node) -> None:
    users = node.ranks_on(gpu)
    about = {"pci": gpu.pci, **gpu.info, "ranks": words.ranges(users), "energy_j": gpu.energy_j}
    title = f"{gpu.info['model'] or gpu.info['vendor']} at {gpu.pci}"
    title += f": {words.ranks(users)}" if users else ""
    trace.slice(trace.track("info", group), title, node.start, node.end, about)
    for name, counter in gpu.counters.items():
        scale = f"gpu {gpu_series.kind_of(name)}"
        trace.counter(name, group, counter.unit, counter.times, counter.values, scale)


def _rank(trace: TraceWriter, group: Track, rank: Rank, lanes: _Lanes) -> None:
    about: dict[str, object] = {
        "rank": rank.number,
        "local_rank": rank.local_rank,
        "pid": rank.pid,
        "command": shlex.join(rank.command),
        "affinity": words.ranges(rank.affinity),
        "gpus": ", ".join(rank.binding.gpus) or None,
        "mpi": rank.mpi.library if rank.mpi else None,
        "ending": words.ending(rank),
        "exit_code": rank.exit_code,
        "signal": rank.signal,
        "cpu_s": rank.cpu_s,
        "peak_rss_bytes": rank.peak_rss_bytes,
        **rank.environment,
    }
    title = os.path.basename(rank.command[0])
    if rank.exit_code != 0 or rank.ending != "exit":
        title += f" ({words.ending(rank)})"
    trace.slice(trace.track("Process", group), title, rank.start, rank.end, about)
    for number, thread in enumerate(rank.mpi.threads if rank.mpi else ()):
        lanes[id(thread)] = trace.track(f"MPI thread {thread.tid}" if number else "MPI", group)
    _counters(trace, group, rank.counters, "rank")


def _counters(trace: TraceWriter, parent: Track, counters: list[Counter], scope: str) -> None:
    def place(counter: Counter) -> tuple[bool, bool, int]:
        leading = _LEADING.index(counter.name) if counter.name in _LEADING else len(_LEADING)
        return bool(counter.group), counter.group == DETAILS, leading

    groups = {"": parent}
    for counter in sorted(counters, key=place):
        if counter.group not in groups:
            groups[counter.group] = trace.track(counter.group, parent)
        # One scale for a series across ranks, so that the odd one out looks odd.
        kind = counter.name if counter.group in ("", DETAILS) else f"{counter.group} {counter.unit}"
        trace.counter(
            counter.name,
            groups[counter.group],
            counter.unit,
            counter.times,
            counter.values,
            scale_with=f"{scope} {kind}",
        )
