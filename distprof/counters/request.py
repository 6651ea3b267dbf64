"""The counters that a user asks for: reading the list, and checking it before a run."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from distprof.contract.errors import UserError
from distprof.counters import catalog, planner
from distprof.counters._files import read_text

MAX_NAMES = 10_000

_FILTERS = ("gpu", "range", "kernel")


def check(
    names: Sequence[str], architecture: str | None = None, own_definitions: str | None = None
) -> None:
    """Raises UserError unless rocprofv3 can count all of these in one pass."""
    known = catalog.load(architecture, own_definitions=own_definitions)
    for name in names:
        if name not in known.counters:
            raw, _ = known.place(name)  # raises for an unknown name
            raise UserError(
                f"rocprofv3 does not know {name}: ask for {raw.name}, or define {name} as "
                f"{known.find(name).expression} in a file for --counter-defs"
            )
    plan = planner.plan(known, names)
    if len(plan.passes) > 1:
        split = f"; {split_notice(plan)}" if plan.split else ""
        raise UserError(
            f"these counters need {len(plan.passes)} passes on {known.agent.architecture}{split}; "
            f"run the job once with each of: {'  '.join(map(as_option, plan.passes))}"
        )


def as_option(one_pass: planner.Pass) -> str:
    return f"--counters {shlex.quote(','.join(one_pass.names))}"


def split_notice(plan: planner.Plan) -> str:
    return f"no single pass holds the inputs of {', '.join(plan.split)}, so they are listed instead"


def read_list(text: str) -> list[str]:
    """The names in the value of --counters, or in the file that it names."""
    if os.path.isfile(text):
        return read_pmc_file(Path(text))
    if "/" in text or text.endswith(".txt"):
        raise UserError(f"{text} is not a file, nor a list of counter names")
    if names := split_names(text):
        return names
    raise UserError("--counters needs names, such as SQ_WAVES,GRBM_COUNT, or a file of pmc: lines")


def read_pmc_file(path: Path) -> list[str]:
    """The names of all its pmc: lines together."""
    lists = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        content = line.partition("#")[0].lstrip("\ufeff").strip()  # joined files keep their BOMs
        key, colon, value = (part.strip() for part in content.partition(":"))
        if colon and key.lower() == "pmc":
            lists.append(value)
        elif colon and key.lower() in _FILTERS:
            if value:
                raise UserError(f"{path}, line {number}: distprof has no {key}: filter; remove it")
        elif content:
            raise UserError(f"{path}, line {number}: expected pmc: and names, not {content[:40]!r}")
    if names := split_names(" ".join(lists)):
        return names
    raise UserError(f"{path} names no counters; write a line such as pmc: SQ_WAVES GRBM_COUNT")


def split_names(text: str) -> list[str]:
    names = list(dict.fromkeys(re.findall(r"[^\s,;]+", text)))
    if len(names) > MAX_NAMES:
        raise UserError(f"{len(names):,} counters are more than the limit of {MAX_NAMES:,}")
    return names
