"""What an export shows: what was asked for, thinned to what a viewer can open."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from distprof.analysis.study import Study
from distprof.capture.columns import Columns
from distprof.capture.series import DETAILS
from distprof.export import thinning
from distprof.model import timeline, words
from distprof.model.counters import Counter
from distprof.model.job import Node, Rank
from distprof.model.mpi import ALL_TIME, Thread
from distprof.model.named_events import NamedEvents
from distprof.model.stacks import Stacks

MOST_EVENTS, MOST_TRACKS = 5_000_000, 10_000
_MOST_NAMED, _PEERS_OF_EACH, _NAMED_WEIGHT = 16, 4, 200
_EVENTS_A_CALL = 1.4  # some have a mark for their arrow
_SUMMARY_TRACKS, _BRIEF_TRACKS = 6, 3
_SECOND = 10**9


class Selection:
    """A rank is shown in full, in brief (its calls and its share of time in MPI), or only in
    its node's summary."""

    def __init__(
        self,
        study: Study,
        ranks: frozenset[int] | None = None,
        most_events: float = MOST_EVENTS,
        most_tracks: float = MOST_TRACKS,
    ) -> None:
        self.study, self.job, self.window = study, study.job, study.asked
        self.ranks = [rank for rank in self.job.ranks if ranks is None or rank.number in ranks]
        # Findings take all ranks and all of the time, and a cut must not read those.
        self.findings = study.findings if ranks is None and self.window == ALL_TIME else []
        self.moments = [
            (start - _SECOND, min(end, start + _SECOND))
            for finding in self.findings
            for start, end in finding.times
            if finding.kind in ("crash", "hang")
        ]
        self._named = self._name_ranks()
        self._choose_tracks(most_tracks)
        self._share_out(most_events)

    def _name_ranks(self) -> set[int]:
        """Those in findings, and their main peers, so that their arrows have another end."""
        named = list(dict.fromkeys(rank for f in self.findings for rank in f.ranks[:4]))[
            :_MOST_NAMED
        ]
        for rank in [rank for rank in self.ranks if rank.number in named]:
            if rank.mpi:
                peers = rank.mpi.peers
                named += peers[np.argsort(-peers[:, 1] - peers[:, 3])[:_PEERS_OF_EACH], 0].tolist()
        return set(named)

    def _choose_tracks(self, room: float) -> None:
        chosen = {rank.node for rank in self.ranks}
        nodes = [node for node in self.job.nodes if node.name in chosen or not node.ranks]
        first = sorted(self.ranks, key=lambda rank: rank.number not in self._named)
        self.nodes, self.full_nodes = nodes, {node.name for node in nodes}
        self.full, self.brief = {rank.number for rank in first}, set[int]()
        if sum(map(_tracks, nodes)) + sum(map(_tracks, first)) <= room:
            return

        homes = list(dict.fromkeys(rank.node for rank in first))[: int(room / 2 / _SUMMARY_TRACKS)]
        self.nodes = [node for node in nodes if node.name in set(homes)]
        room -= _SUMMARY_TRACKS * len(self.nodes)
        self.full, self.full_nodes = set(), set()
        for rank in first[: max(1, len(self._named))]:
            node = self.study.nodes[rank.node]
            if (
                needed := _tracks(rank) + _tracks(node) * (rank.node not in self.full_nodes)
            ) <= room:
                room -= needed
                self.full.add(rank.number)
                self.full_nodes.add(rank.node)
        others = [rank for rank in first if rank.number not in self.full]
        if (
            len(self.nodes) == len(nodes)
            and (needed := sum(_BRIEF_TRACKS + _lanes(r) - 1 for r in others)) <= room
        ):
            self.brief, room = {rank.number for rank in others}, room - needed
        if sum(map(_tracks, self.nodes)) <= room:
            self.full_nodes = {node.name for node in self.nodes}

    def _share_out(self, most_events: float) -> None:
        """Everything may have the same number of events, so only the largest are thinned."""
        demands = list(self._demands())
        self._sizes = {id(item): size for item, size, _ in demands}
        sizes, weights = np.reshape([demand[1:] for demand in demands], (-1, 2)).T
        self.is_thinned = sizes.sum() > most_events
        low, high = 0.0, float(sizes.sum()) * 4
        while self.is_thinned and high - low > 0.5:
            middle = (low + high) / 2
            fits = np.minimum(sizes, middle * weights).sum() <= most_events
            low, high = (middle, high) if fits else (low, middle)
        allowed = low * weights if self.is_thinned else sizes
        self._allowed = dict(zip(self._sizes, allowed.tolist(), strict=True))

    def _demands(self) -> Iterator[tuple[Any, float, float]]:
        """Each thing that has events, how many in the window, and its weight."""
        start, end = self.job.start, self.job.end
        part = max(0, min(end, self.window[1]) - max(start, self.window[0])) / max(1, end - start)
        for node in self.nodes:
            for counter in self.counters_of(node):
                yield counter, len(counter.times) * part, 0.25
            for gpu in node.gpus if node.name in self.full_nodes else ():
                yield from ((c, len(c.times) * part, 0.25) for c in gpu.counters.values())
        for rank in self.shown_ranks:
            weight = _NAMED_WEIGHT if rank.number in self._named else 1
            for counter in self.counters_of(rank):
                yield counter, len(counter.times) * part, weight / 4
            for thread in rank.mpi.threads if rank.mpi else ():
                assert rank.mpi
                rows = sum(block.about.rows for block in rank.mpi.blocks_in(thread, self.window))
                yield thread, _EVENTS_A_CALL * (rows + len(thread.unwritten)), weight
            if rank.number in self.full:
                yield from (
                    (each, each.rows * part, weight) for each in rank.dispatches + rank.regions
                )
                yield from (
                    (each, len(each.times) * part, weight / 2) for each in rank.stacks.values()
                )

    @property
    def shown_ranks(self) -> list[Rank]:
        return [
            rank for rank in self.ranks if rank.number in self.full or rank.number in self.brief
        ]

    def counters_of(self, owner: Node | Rank) -> list[Counter]:
        if isinstance(owner, Node):
            return [
                c for c in owner.counters if owner.name in self.full_nodes or c.name == "Memory"
            ]
        main = "% in MPI" if owner.mpi else "CPU"
        return [c for c in owner.counters if owner.number in self.full or c.name == main]

    def _share(self, item: object) -> float:
        size = self._sizes.get(id(item))
        return min(1, self._allowed[id(item)] / size) if size else 1

    def counter(self, counter: Counter) -> Counter:
        most = len(counter.times) if self._share(counter) == 1 else self._allowed[id(counter)]
        return thinning.counter(counter, self.window, int(most))

    def calls(self, ranks: list[Rank]) -> timeline.Timeline:
        def thin(thread: Thread, chunk: Columns) -> Columns:
            share = self._share(thread)
            return thinning.calls(chunk, share, self.moments) if share < 1 else chunk

        return timeline.build(ranks, self.window, thin, self.study.team if len(ranks) > 1 else None)

    def named_events(self, events: NamedEvents) -> Columns | None:
        chunks, share = [], self._share(events)
        for chunk in events.chunks():
            rows = (chunk["end"] >= self.window[0]) & (chunk["start"] <= self.window[1])
            rows &= thinning.longest(chunk, share, self.moments) if share < 1 else True
            chunks.append({name: column[rows] for name, column in chunk.items()})
        if not any(len(chunk["start"]) for chunk in chunks):
            return None
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def samples(self, stacks: Stacks) -> Any:
        rows = np.flatnonzero(stacks.is_on_core & stacks.within(self.window))
        return rows[np.linspace(0, len(rows) - 1, int(len(rows) * self._share(stacks))).astype(int)]

    @property
    def notice(self) -> str | None:
        """What has been left out, and how to get it."""
        parts = []
        if self.is_thinned:
            parts.append(
                "counters keep their extremes, short calls are folded, and short kernels are "
                "left out"
            )
        if brief := len(self.brief):
            parts.append(f"{words.count(brief, 'rank')} show only their MPI")
        if hidden := len(self.ranks) - len(self.full) - brief:
            parts.append(f"{words.count(hidden, 'rank')} are only in their nodes' summaries")
        if not parts:
            return None
        example = min(self._named or self.full or {0})
        return (
            f"Thinned: {'; '.join(parts)}. For full detail: distprof merge RUN --ranks {example} "
            "--from 0 --until 10s"
        )


def _lanes(rank: Rank) -> int:
    return len(rank.mpi.threads) if rank.mpi else 1


def _tracks(owner: Node | Rank) -> int:
    groups = {counter.group for counter in owner.counters} | {DETAILS}
    if isinstance(owner, Node):
        return 1 + len(groups) + len(owner.counters) + sum(2 + len(g.counters) for g in owner.gpus)
    threads = sum(len(np.unique(stacks.threads)) + 1 for stacks in owner.stacks.values())
    return (
        1
        + len(groups)
        + len(owner.counters)
        + _lanes(owner)
        + threads
        + len(owner.regions)
        + 8 * len(owner.dispatches)
    )
