"""Packs counters into passes, each of which the hardware can count at once."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from distprof.counters import blocks
from distprof.counters.catalog import Catalog, Reading

Group = frozenset[Reading]  # readings that must share a pass

# Packing is NP-hard. Beyond these the first-fit answer stands; they are counts, and not a time,
# so that every rank reaches the same plan.
_ATTEMPTS = 40
_STEPS_PER_ATTEMPT = 1500
_MOST_GROUPS_SEARCHED = 300


@dataclass(frozen=True)
class Pass:
    names: list[str]  # to ask for: the user's own, or the inputs of a metric that fits no pass
    raw: list[str]
    registers: dict[str, int]  # in use, by block


@dataclass(frozen=True)
class Plan:
    passes: list[Pass]
    split: list[str]  # metrics whose inputs fit no single pass


def plan(catalog: Catalog, names: Iterable[str]) -> Plan:
    """The fewest passes found that keep whole every metric that fits in one."""
    packer = _Packer(catalog)
    wanted: dict[str, Group] = {}
    split = []
    for name in dict.fromkeys(names):
        readings = catalog.resolve(name).readings
        if packer.fits(_group(readings)):
            wanted[name] = _group(readings)
        else:
            split.append(name)
            wanted |= {str(reading): _group([reading]) for reading in sorted(readings)}

    packed = packer.pack(list(dict.fromkeys(wanted.values())))
    members: dict[int, list[str]] = {}
    for name, group in wanted.items():
        home = next(number for number, held in enumerate(packed) if group <= held)
        members.setdefault(home, []).append(name)

    passes = []
    for asked in members.values():
        held = Group().union(*(wanted[name] for name in asked))
        registers = packer.registers(held)
        if blocks.always_counts_grbm(catalog.agent.architecture):
            registers.setdefault("GRBM", 1)
        # An accumulation has no name of its own to ask for; its counter is the nearest thing.
        usable = (min(wanted[n]).name if n.startswith("accumulate(") else n for n in asked)
        raw = sorted({reading.name for reading in held})
        passes.append(Pass(list(dict.fromkeys(usable)), raw, dict(sorted(registers.items()))))
    return Plan(passes, split)


def _group(readings: Iterable[Reading]) -> Group:
    """An accumulation adds up the register before it, which must count the plain event."""
    return Group(each for reading in readings for each in (reading, Reading(reading.name)))


class _Packer:
    def __init__(self, catalog: Catalog) -> None:
        self._blocks = {
            name: counter.block
            for name, counter in catalog.counters.items()
            if counter.event is not None and blocks.takes_register(counter.block, counter.event)
        }
        self._steps_left = 0

    def registers(self, readings: Group) -> dict[str, int]:
        used: dict[str, int] = {}
        for name, resolution in readings:
            if block := self._blocks.get(name):
                # Two resolutions of one event cannot share its plain register.
                is_second = resolution == "LOW_RES" and (name, "HIGH_RES") in readings
                used[block] = used.get(block, 0) + 1 + is_second
        return used

    def fits(self, readings: Group) -> bool:
        return all(n <= blocks.registers(block) for block, n in self.registers(readings).items())

    def pack(self, groups: Sequence[Group]) -> list[Group]:
        by_size = sorted(groups, key=lambda group: (-self._crowding(group), sorted(group)))
        joint = [group for group in by_size if len(group) > 1]
        singles = [group for group in groups if len(group) <= 1]
        best = self._fill(self._fill([], joint), singles)
        needed = self.registers(Group().union(*groups))
        fewest = max((math.ceil(n / blocks.registers(b)) for b, n in needed.items()), default=1)
        while len(best) > fewest and len(joint) <= _MOST_GROUPS_SEARCHED:
            count = len(best) - 1
            spare = {block: count * blocks.registers(block) - n for block, n in needed.items()}
            found = self._search_in_many_orders(count, joint, spare)
            if found is None or len(filled := self._fill(found, singles)) > count:
                break
            best = filled
        return best

    def _crowding(self, group: Group) -> float:
        return sum(n / blocks.registers(block) for block, n in self.registers(group).items())

    def _choices(self, passes: list[Group], group: Group) -> list[int]:
        """The passes with room for a group, those that already hold most of it first."""
        for number, held in enumerate(passes):
            if group <= held:
                return [number]
        roomy = (number for number, held in enumerate(passes) if self.fits(held | group))
        return sorted(roomy, key=lambda number: len(group - passes[number]))

    def _fill(self, passes: list[Group], groups: Iterable[Group]) -> list[Group]:
        for group in groups:
            if choices := self._choices(passes, group):
                passes[choices[0]] |= group
            else:
                passes.append(group)
        return passes

    def _search_in_many_orders(
        self, count: int, groups: list[Group], spare: dict[str, int]
    ) -> list[Group] | None:
        """A long search seldom undoes a bad early choice; a fresh start does."""
        order = [group for group in groups if not any(group < other for other in groups)]
        shuffler = random.Random(0)
        for _ in range(_ATTEMPTS):
            self._steps_left = _STEPS_PER_ATTEMPT + count * len(order)
            found = self._search([Group()] * count, order, spare)
            if found or self._steps_left >= 0:  # with steps left, it has tried everything
                return found
            shuffler.shuffle(order)
        return None

    def _search(
        self, passes: list[Group], groups: list[Group], spare: dict[str, int]
    ) -> list[Group] | None:
        """Backtracking. `spare` is how many registers can go to counting something twice."""
        if not groups:
            return passes
        self._steps_left -= len(passes)
        group, tried = groups[0], set()
        counted = Group().union(*(group & held for held in passes))
        for number in self._choices(passes, group):
            held = passes[number]
            if held in tried or self._steps_left < 0:
                continue
            tried.add(held)
            repeated = self.registers(counted - held)
            left = {block: n - repeated.get(block, 0) for block, n in spare.items()}
            grown = [*passes[:number], held | group, *passes[number + 1 :]]
            if min(left.values()) >= 0 and (found := self._search(grown, groups[1:], left)):
                return found
        return None
