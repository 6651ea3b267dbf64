"""The MPI events that an export shows, as one table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distprof.contract.records import MIXED, Role
from distprof.model.job import Job, Rank
from distprof.model.mpi import Thread

_TYPES = {
    **dict.fromkeys(("start", "end", "comm", "bytes"), np.int64),
    **dict.fromkeys(("peer", "tag", "lane"), np.int32),
    "number": np.uint32,
    "function": np.uint16,
    "role": np.uint8,
    "is_part": np.bool_,
}


@dataclass
class Timeline:
    lanes: list[tuple[Rank, Thread]]
    functions: list[str]  # by `function`; the last is for a fold of several
    events: dict[str, NDArray[Any]]  # lane after lane, each in time order

    @property
    def ranks(self) -> NDArray[Any]:
        """Of each event."""
        return np.take(
            np.array([rank.number for rank, _ in self.lanes], np.int32), self.events["lane"]
        )

    def names(self) -> tuple[list[str], NDArray[np.int32]]:
        """What events are called, and each one's index into those."""
        folds = np.flatnonzero(self.events["role"] == Role.FOLD)
        counts, which = np.unique(self.events["number"][folds], return_inverse=True)
        indices = self.events["function"].astype(np.int32)
        indices[folds] = len(self.functions) + which
        return [*self.functions, *(f"{count} calls" for count in counts.tolist())], indices


def build(job: Job) -> Timeline:
    traced = [(rank, rank.mpi) for rank in job.ranks if rank.mpi]
    functions = list(dict.fromkeys(name for _, mpi in traced for name in mpi.functions))
    places = {name: index for index, name in enumerate(functions)}
    lanes: list[tuple[Rank, Thread]] = []
    parts: dict[str, list[NDArray[Any]]] = {name: [np.empty(0, t)] for name, t in _TYPES.items()}
    for rank, mpi in traced:
        renumbered = np.array([*map(places.get, mpi.functions), len(functions)])
        for thread in mpi.threads:
            for chunk in mpi.events(thread):
                own = np.where(chunk["function"] == MIXED, -1, chunk["function"])
                chunk["function"], chunk["lane"] = renumbered[own], np.full(len(own), len(lanes))
                _separate(
                    chunk,
                    parts["end"][-1] if parts["lane"][-1][-1:].tolist() == [len(lanes)] else None,
                )
                if len(own):
                    for name, kind in _TYPES.items():
                        parts[name].append(chunk[name].astype(kind, copy=False))
            lanes.append((rank, thread))
    events = {name: np.concatenate(parts.pop(name)) for name in _TYPES}
    return Timeline(lanes, [*functions, "several"], events)


def _separate(chunk: dict[str, NDArray[Any]], earlier_ends: NDArray[Any] | None) -> None:
    """Move times by a few ns, so that calls never touch and each has room for marks inside."""
    is_whole = chunk["is_part"] == 0
    times = np.column_stack([chunk["start"][is_whole], chunk["end"][is_whole]]).ravel()
    if earlier_ends is not None and len(times):
        times[0] = max(times[0], earlier_ends[-1] + 3)
    steps = np.arange(0, 3 * len(times), 3)
    times = np.maximum.accumulate(times - steps) + steps
    owners = np.cumsum(is_whole) - is_whole
    chunk["start"], chunk["end"] = times[0::2][owners], times[1::2][owners]
