"""What the findings about GPUs share."""

from collections.abc import Iterator
from typing import NamedTuple

from distprof.analysis import series
from distprof.analysis.study import Study
from distprof.capture import gpu_series
from distprof.model import words
from distprof.model.job import Gpu, Node

IDLE_PERCENT = 10
_SHORTEST_S = 0.5


class Use(NamedTuple):
    node: Node
    gpu: Gpu
    busy: float  # %
    ranks: list[int]  # that are bound to it, and not just able to see it


def uses(study: Study) -> Iterator[Use]:
    for node in study.job.nodes if study.runtime_s >= _SHORTEST_S else ():
        bound = {rank.number for rank in node.ranks if rank.binding.evidence != "unbound"}
        for gpu in node.gpus:
            if (
                busy := series.mean(gpu.counters.get(gpu_series.GFX_BUSY), study.window)
            ) is not None:
                yield Use(node, gpu, busy, [n for n in node.ranks_on(gpu) if n in bound])


def crowded(every: list[Use]) -> list[Use]:
    """GPUs that are the only one of several ranks, on nodes that have a GPU with no rank."""
    roomy = {use.node.name for use in every if not use.node.ranks_on(use.gpu)}

    def tenants(use: Use) -> list[int]:
        return [rank.number for rank in use.node.ranks if rank.binding.gpus == [use.gpu.pci]]

    shared = (use._replace(ranks=tenants(use)) for use in every if use.node.name in roomy)
    return [use for use in shared if len(use.ranks) > 1]


def names(some: list[Use]) -> str:
    return words.listed(f"GPU {use.gpu.index} of {use.node.name}" for use in some)


def ranks_of(some: list[Use]) -> list[int]:
    return sorted({rank for use in some for rank in use.ranks})
