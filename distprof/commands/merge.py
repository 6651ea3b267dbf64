"""distprof merge"""

import argparse
import os
import sys
from pathlib import Path

from distprof import export
from distprof.analysis.study import Study
from distprof.capture.run_folder import RunFolder, drafting
from distprof.commands._parser import Parser
from distprof.commands._scheduler import load_with_verdict
from distprof.contract.errors import UserError, message
from distprof.model.loading import load
from distprof.report import document, page, text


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
    study = Study(load_with_verdict(runs))
    try:
        if arguments.to or target != runs[0].trace:
            export.write(study, arguments.format, target)
            sys.stderr.write(message(f"wrote {target}"))
        else:
            write_outputs(study, runs[0])
            sys.stderr.write(text.summary(study, runs[0].path))
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror}; try --to FILE") from None


def _finish_unmerged(outputs: list[str]) -> None:
    found = {path.resolve().parent for each in outputs for path in Path(each).glob("*/capture")}
    for folder in map(RunFolder, sorted(found)):
        if folder.path.stat().st_uid == os.geteuid() and not (
            folder.is_merged() or folder.is_growing()
        ):
            try:
                sys.stderr.write(finish(folder, may_ask_slurm=True))
            except UserError as error:  # the other runs still get their turn
                sys.stderr.write(message(str(error)))


def finish(folder: RunFolder, may_ask_slurm: bool = False) -> str:
    """Write all that a run gets when it ends, and return its summary."""
    study = Study((load_with_verdict if may_ask_slurm else load)([folder], False))
    write_outputs(study, folder)
    return text.summary(study, folder.path)


def write_outputs(study: Study, folder: RunFolder) -> None:
    """report.json comes last, since it shows others that the run is merged."""
    export.write(study, "perfetto", folder.trace)
    for path, view in ((folder.page, page), (folder.report, document)):
        with drafting(path) as draft:
            draft.write_text(view.render(study), encoding="utf-8")
