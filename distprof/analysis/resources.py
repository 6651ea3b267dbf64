"""Energy, and who sent how much to whom."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from distprof.model.job import Job, Node

_MICROJOULE_TOTALS = ("CPU Power", "DRAM Power")


def node_energy_j(node: Node) -> float | None:
    """Of all that is measured there: processors, memory and GPUs."""
    rises = {
        c.name: float(c.readings[-1] - c.readings[0]) / 1e6 for c in node.counters if c.unit == "W"
    }
    if "Node Power" in rises:  # a meter on the whole node
        return rises["Node Power"]
    return _sum([*map(rises.get, _MICROJOULE_TOTALS), *(gpu.energy_j for gpu in node.gpus)])


def job_energy_j(job: Job) -> float | None:
    return _sum(map(node_energy_j, job.nodes))


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def traffic(job: Job) -> NDArray[np.int64]:
    """Rows of sender, receiver, messages and bytes."""
    parts = [np.empty((0, 4), np.int64)]
    for rank in job.ranks:
        if rank.mpi and (rank.mpi.size or 0) > 1:
            sent = rank.mpi.peers[rank.mpi.peers[:, 1] > 0, :3]
            parts.append(np.column_stack([np.full(len(sent), rank.number), sent]))
    return np.concatenate(parts)


def matrix(job: Job, most: int) -> tuple[NDArray[np.float64], int]:
    """Bytes by sender and receiver, in at most `most` groups. Also returns a group's size."""
    step = -(-job.size // most)
    cells = np.zeros((-(-job.size // step),) * 2)
    rows = traffic(job)
    rows = rows[rows[:, 1] < job.size]
    np.add.at(cells, (rows[:, 0] // step, rows[:, 1] // step), rows[:, 3])
    return cells, step
