"""Ranks or threads that are bound on top of each other, while the node has other cores."""

from collections.abc import Iterator

from distprof.analysis.findings import Finding
from distprof.analysis.series import SECOND
from distprof.analysis.study import Study
from distprof.model import words
from distprof.model.job import Node, Rank


def find(study: Study) -> Iterator[Finding]:
    crowded = []
    for node in study.job.nodes:
        for cores, ranks in _overlapping(node):
            ran_s, waited_s = (
                sum(study.rise(rank.counters, name) for rank in ranks) / SECOND
                for name in ("CPU", "Run-queue Delay")
            )
            waited_s -= node.profiler_cpu_s + sum(rank.profiler_cpu_s for rank in ranks)
            wanted = (ran_s + waited_s) / max(study.runtime_s, 1e-9)
            if wanted > 1.25 * len(cores):
                cost_s = study.runtime_s * (1 - len(cores) / wanted)
                crowded.append((cost_s, wanted, cores, ranks))
    if not (crowded := [each for each in crowded if study.matters(each[0])]):
        return

    cost_s, wanted, cores, ranks = max(crowded, key=lambda each: each[0])
    numbers = sorted(rank.number for *_, group in crowded for rank in group)
    who = words.ranks([rank.number for rank in ranks])
    advice = "Give each rank cores of its own: srun --cpu-bind=cores, or mpirun --bind-to core."
    if len(ranks) == 1:
        who = f"the threads of {who}"
        count = round(wanted)
        advice = (
            f"Give each rank {count} cores: srun -c {count}, or mpirun --map-by slot:PE={count}."
        )
    summary = (
        f"{who.capitalize()} needed {wanted:.1f} cores, but were bound to only "
        f"core{'s' * (len(cores) > 1)} {words.ranges(cores, 4)} of {ranks[0].node}."
    )
    if len(crowded) > 1:
        summary += f" In all, {len(numbers):,} ranks are crowded like this."
    evidence: dict[str, object] = {"cores": sorted(cores), "cores_needed": wanted}
    yield Finding(
        "shared_core", numbers, "shared_core", cost_s, summary, advice, [study.window], evidence
    )


def _overlapping(node: Node) -> list[tuple[set[int], list[Rank]]]:
    groups: list[tuple[set[int], list[Rank]]] = []
    for rank in (rank for rank in node.ranks if 0 < len(rank.affinity) < node.info.get("cpus", 0)):
        joined = [group for group in groups if not group[0].isdisjoint(rank.affinity)]
        groups = [group for group in groups if group[0].isdisjoint(rank.affinity)]
        cores = set(rank.affinity).union(*(cores for cores, _ in joined))
        groups.append((cores, [*(each for _, ranks in joined for each in ranks), rank]))
    return [group for group in groups if len(group[0]) < node.info["cpus"]]
