"""distprof merge"""

import argparse
import os
import sys
from pathlib import Path

from distprof import export
from distprof.capture.run_folder import RunFolder, drafting
from distprof.commands._parser import Parser
from distprof.contract.errors import UserError, message
from distprof.model.job import Job
from distprof.model.loading import load
from distprof.report import document, text


def add_arguments(parser: Parser) -> None:
    parser.add_runs()
    parser.add_argument(
        "--to",
        type=Path,
        metavar="FILE",
        help="write only the trace, to this file (default: trace and report, in the first RUN)",
    )
    parser.add_argument(
        "--unmerged",
        action="store_true",
        help="take each RUN as an output folder, and merge its ended runs that have no trace yet",
    )
    parser.add_argument("--format", choices=export.FORMATS, default="perfetto")


def run(arguments: argparse.Namespace) -> None:
    if arguments.unmerged:
        _finish_unmerged(arguments.runs)
        return
    runs = [RunFolder.find(given) for given in arguments.runs]
    target = arguments.to or runs[0].path / export.FORMATS[arguments.format]
    if target.exists() and not target.is_file():
        raise UserError(f"{target} is not a regular file; give --to the name of one")
    if any(target.resolve().is_relative_to(each.capture) for each in runs):
        raise UserError(f"{target} is inside the capture; give --to another place")
    job = load(runs)
    try:
        if arguments.to or target != runs[0].trace:
            export.write(job, arguments.format, target)
        else:
            write_outputs(job, runs[0])
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror}; try --to FILE") from None
    sys.stderr.write(
        text.summary(job, target) if arguments.format == "perfetto" else message(f"wrote {target}")
    )


def _finish_unmerged(outputs: list[str]) -> None:
    found = {path.resolve().parent for each in outputs for path in Path(each).glob("*/capture")}
    for folder in map(RunFolder, sorted(found)):
        if folder.path.stat().st_uid == os.geteuid() and not (
            folder.is_merged() or folder.is_growing()
        ):
            try:
                sys.stderr.write(finish(folder))
            except UserError as error:  # the other runs still get their turn
                sys.stderr.write(message(str(error)))


def finish(folder: RunFolder) -> str:
    """Write all that a run gets when it ends, and return its summary."""
    job = load([folder], may_be_running=False)
    write_outputs(job, folder)
    return text.summary(job, folder.path / folder.trace.name)


def write_outputs(job: Job, folder: RunFolder) -> None:
    export.write(job, "perfetto", folder.trace)
    with drafting(folder.report) as draft:
        draft.write_text(document.render(job))
