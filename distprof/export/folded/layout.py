"""A line for each call stack: its functions from the outermost in, and its CPU time in ms."""

from pathlib import Path

from distprof.analysis import hotspots
from distprof.capture.run_folder import drafting
from distprof.capture.stack_tree import NATIVE, PYTHON
from distprof.contract.errors import UserError, printable
from distprof.export.selection import Selection


def write(selection: Selection, path: Path) -> None:
    lines = []
    for language, root in ((NATIVE, ()), (PYTHON, ("[python]",))):
        for stack, weight in hotspots.on_core(selection.ranks, language, selection.window).items():
            names = (printable(name).replace(";", ":") for name in (*root, *stack))
            lines.append(f"{';'.join(names)} {round(weight / 1e6)}\n")
    if not lines:
        raise UserError("this run has no stack samples there; see distprof doctor")
    with drafting(path) as draft:
        draft.write_text("".join(sorted(lines)), encoding="utf-8")
