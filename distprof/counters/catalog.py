"""The counters of one GPU, and what each derived metric needs."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from distprof.contract.errors import UserError
from distprof.counters import blocks, definitions, expression
from distprof.counters.agent import CONSTANTS, Agent, first_gpu, typical
from distprof.counters.definitions import Counter, Definitions

MAX_REFERENCE_DEPTH = 32

_INDEXED = re.compile(r"(\w+)\[([0-9]{1,9})\]")


class Reading(NamedTuple):
    """What the hardware counts: a raw counter, as it is or accumulated."""

    name: str
    resolution: str = "NONE"

    def __str__(self) -> str:
        if self.resolution == "NONE":
            return self.name
        return f"accumulate({self.name},{self.resolution})"


@dataclass(frozen=True)
class Resolved:
    tree: expression.Node | None  # of a derived metric
    readings: frozenset[Reading] = frozenset()
    constants: frozenset[str] = frozenset()
    depth: int = 0


class Catalog:
    def __init__(self, known: Definitions, agent: Agent) -> None:
        self.agent = agent
        self.counters = known[agent.architecture]
        self.ids = {name: number for number, name in enumerate(self.counters)}
        self._known = known
        self._resolved: dict[str, Resolved] = {}

    def find(self, name: str) -> Counter:
        """A raw counter with an index, such as TCC_HIT[37], is a selection of one sample."""
        if name in self.counters:
            return self.counters[name]
        raw, place = self.place(name)
        positions = ",".join(f"DIMENSION_{dimension}=[{at}]" for dimension, at in place.items())
        selection = f"select({raw.name},[{positions}])"
        return Counter(name, raw.description, raw.source, expression=selection)

    def by_id(self, number: int) -> Counter:
        if not 0 <= number < len(self.counters):
            last = len(self.counters) - 1
            raise UserError(f"{self.agent.architecture} has no id {number}: its last is {last}")
        return list(self.counters.values())[number]

    def place(self, name: str) -> tuple[Counter, dict[str, int]]:
        """The raw counter and the coordinates of a name such as TCC_HIT[37]."""
        match = _INDEXED.fullmatch(name)
        if not match or match[1] not in self.counters:
            raise UserError(self._unknown(match[1] if match else name))
        raw = self.counters[match[1]]
        if raw.expression:
            raise UserError(f"{name}: only a raw counter takes an index, and {raw.name} is derived")
        sizes = blocks.dimensions(raw.block, self.agent)
        if sizes is None:
            raise UserError(
                f"{name}: the layout of {raw.block} on {self.agent.architecture} is not known; "
                f"ask for {raw.name}"
            )
        try:
            return raw, blocks.coordinates(sizes, int(match[2]))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None

    def resolve(self, name: str) -> Resolved:
        """Raises unless this GPU can give the counter."""
        return self._resolve(self.find(name), ())

    def problem(self, name: str) -> str | None:
        """Why this GPU cannot give the counter, if it cannot."""
        try:
            self.resolve(name)
        except UserError as error:
            return str(error)
        return None

    def _resolve(self, counter: Counter, users: tuple[str, ...]) -> Resolved:
        path = (*users, counter.name)
        if counter.name in users:
            raise UserError(f"{_where(counter)} is defined by a cycle: {' -> '.join(path)}")
        known = self._resolved.get(counter.name)
        if len(users) + (known.depth if known else 0) > MAX_REFERENCE_DEPTH:
            raise UserError(f"{path[0]} goes through more than {MAX_REFERENCE_DEPTH} other metrics")
        if known is None:
            raw = Resolved(None, frozenset({Reading(counter.name)}))
            known = self._derive(counter, path) if counter.expression else raw
            self._resolved[counter.name] = known
        return known

    def _derive(self, counter: Counter, path: tuple[str, ...]) -> Resolved:
        who = _where(counter) + (f", which {path[0]} uses," if len(path) > 1 else "")
        try:
            tree = expression.parse(counter.expression)
        except expression.ExpressionError as error:
            raise UserError(f"{who} has a syntax error: {error}") from None
        used = dict.fromkeys(expression.names_in(tree))
        outside = {node.name for node in used if node.name not in self.counters}
        if lacking := sorted(outside - CONSTANTS):
            raise UserError(f"{who} lacks {', '.join(lacking[:8])}: {self._unknown(lacking[0])}")

        readings, constants, depth = set[Reading](), outside, 0
        for node in used:
            inner = self.counters.get(node.name)
            if isinstance(node, expression.Accumulate):
                if inner is None or inner.block != "SQ":
                    raise UserError(f"{who} accumulates {node.name}, which is no raw SQ counter")
                readings.add(Reading(node.name, node.resolution))
            elif inner:
                needs = self._resolve(inner, path)
                readings |= needs.readings
                constants |= needs.constants
                depth = max(depth, needs.depth + 1)
        return Resolved(tree, frozenset(readings), frozenset(constants), depth)

    def _unknown(self, name: str) -> str:
        name = name[:140]
        text = f"{name} is not a counter of {self.agent.architecture}"
        if others := [other for other, counters in self._known.items() if name in counters]:
            text += f" (only of {', '.join(sorted(others))})"
        spellings = {known.upper(): known for known in self.counters}
        if near := difflib.get_close_matches(name.upper(), spellings):
            return f"{text}; did you mean {', '.join(spellings[match] for match in near)}?"
        return f"{text}; see distprof counters list"


def _where(counter: Counter) -> str:
    return f"{counter.name} in {counter.source}"


def load(
    architecture: str | None = None,
    vendor_definitions: str | None = None,
    own_definitions: str | None = None,
) -> Catalog:
    """What is not given comes from this machine: its first GPU, its ROCm, its environment."""
    paths = [Path(vendor_definitions) if vendor_definitions else definitions.installed()]
    if own := own_definitions or os.environ.get("DISTPROF_COUNTER_DEFS"):
        paths.append(Path(own))
    known = definitions.read(*paths)
    choices = ", ".join(sorted(known)) or "none"

    agent = first_gpu()
    if architecture:
        architecture = architecture.partition(":")[0].strip().lower()  # gfx90a:xnack-
        if agent is None or agent.architecture != architecture:
            agent = typical(architecture)
    if agent is None:
        raise UserError(
            f"no AMD GPU is visible here; distprof counters works without one, given --arch "
            f"and one of {choices}"
        )
    if agent.architecture not in known:
        raise UserError(f"{paths[0]} has no counters for {agent.architecture}; it has {choices}")
    return Catalog(known, agent)
