"""distprof counters"""

import argparse
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from distprof.commands._parser import Parser
from distprof.contract.errors import UserError, printable
from distprof.counters import blocks, planner, request
from distprof.counters.catalog import Catalog, load
from distprof.counters.definitions import Counter


def add_arguments(parser: Parser) -> None:
    actions = parser.add_subparsers(required=True, metavar="{list,show,plan}")
    listing = actions.add_parser("list", help="every counter of an architecture")
    listing.add_argument("word", nargs="?", default="", help="to find in names and descriptions")
    show = actions.add_parser("show", help="what a counter means, and what it needs")
    show.add_argument("name", metavar="NAME", help="a name, an id, or a sample: 'TCC_HIT[37]'")
    plan = actions.add_parser("plan", help="pack counters into the fewest passes")
    plan.add_argument("names", nargs="*", metavar="NAME", help="separated by commas or spaces")
    plan.add_argument(
        "-i", "--input", action="append", default=[], metavar="FILE", help="a file of pmc: lines"
    )
    for each, action in ((listing, _list), (show, _show), (plan, _plan)):
        each.set_defaults(action=action)
    # Options may stand before the action or after it, so no level may impose a default.
    parser.set_defaults(arch=None, defs=None, counter_defs=None, json=False)
    for level in (parser, listing, show, plan):
        options = level.add_argument_group("catalog", argument_default=argparse.SUPPRESS)
        options.add_argument("--arch", help="such as gfx942 (default: this machine's first GPU)")
        options.add_argument("--defs", metavar="FILE", help="definitions to use in place of ROCm's")
        options.add_argument(
            "--counter-defs", metavar="FILE", help="your own additions (or DISTPROF_COUNTER_DEFS)"
        )
        options.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    arguments.action(load(arguments.arch, arguments.defs, arguments.counter_defs), arguments)


def _list(catalog: Catalog, arguments: argparse.Namespace) -> None:
    word, architecture = arguments.word.lower(), catalog.agent.architecture
    found = [c for c in catalog.counters.values() if word in f"{c.name} {c.description}".lower()]
    if arguments.json:
        counters = [_facts(catalog, counter) for counter in found]
        print(json.dumps({"architecture": architecture, "counters": counters}))
        return
    width = max((len(counter.name) for counter in found), default=0)
    room = max(40, shutil.get_terminal_size((160, 0)).columns - width - 11)
    lines = []
    for counter in sorted(found, key=lambda counter: counter.name):
        about = counter.description
        if problem := catalog.problem(counter.name):
            about = f"UNUSABLE: {problem}"
        elif len(about) > room:
            about = about[: room - 3] + "..."
        lines.append(f"{counter.name:{width}}  {counter.block or 'derived':7}  {about}")
    derived = sum(bool(counter.expression) for counter in found)
    _print([*lines, f"{architecture}: {len(found) - derived} raw, {derived} derived"])


def _show(catalog: Catalog, arguments: argparse.Namespace) -> None:
    name = arguments.name
    counter = catalog.by_id(int(name)) if re.fullmatch("[0-9]{1,9}", name) else catalog.find(name)
    passes = planner.plan(catalog, [counter.name]).passes  # raises if the counter is unusable
    facts = _facts(catalog, counter) | {"passes": len(passes), "source": str(counter.source)}
    if counter.name not in catalog.counters:
        facts["coordinates"] = catalog.place(counter.name)[1]
    if arguments.json:
        print(json.dumps(facts))
    else:
        shown = {key: _in_words(value) for key, value in facts.items()}
        _print(f"{key:12} {value}" for key, value in shown.items() if value)


def _plan(catalog: Catalog, arguments: argparse.Namespace) -> None:
    names = request.split_names(" ".join(arguments.names))
    names += (name for path in arguments.input for name in request.read_pmc_file(Path(path)))
    if not names:
        raise UserError("give the counters to plan: their names, or -i FILE with pmc: lines")
    plan = planner.plan(catalog, names)
    if arguments.json:
        print(json.dumps({"passes": [each.raw for each in plan.passes]}))
        return
    for number, each in enumerate(plan.passes, 1):
        used = (f"{block} {n}/{blocks.registers(block)}" for block, n in each.registers.items())
        heading = f"pass {number} of {len(plan.passes)}: {', '.join(used) or 'no registers'}"
        _print([heading, f"  {request.as_option(each)}"])
    if plan.split:
        _print([request.split_notice(plan)])
    print("Counting serialises kernels: take timings from a run without --counters.")


def _facts(catalog: Catalog, counter: Counter) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "name": counter.name,
        "id": catalog.ids.get(counter.name),
        "description": counter.description,
    }
    if not counter.expression:
        return facts | {
            "block": counter.block,
            "event": counter.event,
            "registers": blocks.registers(counter.block),
            "dimensions": blocks.dimensions(counter.block, catalog.agent),
        }
    facts["expression"] = counter.expression
    if problem := catalog.problem(counter.name):
        return facts | {"problem": problem}
    needs = catalog.resolve(counter.name)
    return facts | {
        "inputs": sorted(map(str, needs.readings)),
        "constants": {name: catalog.agent.constants.get(name) for name in sorted(needs.constants)},
    }


def _in_words(value: object) -> str:
    if isinstance(value, dict):
        value = [key if each is None else f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list):
        return ", ".join(value)
    return "" if value is None else str(value)


def _print(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))
