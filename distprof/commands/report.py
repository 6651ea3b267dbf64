"""distprof report"""

import argparse
import sys
from contextlib import suppress

from distprof.analysis.study import Study
from distprof.capture.run_folder import RunFolder
from distprof.commands._parser import Parser, window
from distprof.commands._scheduler import load_with_verdict
from distprof.model.mpi import ALL_TIME
from distprof.report import document, text


def add_arguments(parser: Parser) -> None:
    parser.add_runs()
    parser.add_argument("--json", action="store_true", help="print what report.json holds")
    parser.add_window()


def run(arguments: argparse.Namespace) -> None:
    runs = [RunFolder.find(given) for given in arguments.runs]
    job, folder = load_with_verdict(runs), runs[0]
    study = Study(job, window(arguments, job.start, job.end) or ALL_TIME)
    if job.state != "running" and not folder.is_merged():  # nobody survived to do it
        from distprof.commands.merge import write_outputs

        with suppress(OSError):  # someone else's run can still be read
            write_outputs(study if study.asked == ALL_TIME else Study(job), folder)
    if arguments.json:
        sys.stdout.write(document.render(study))
    else:
        sys.stdout.write(text.report(study, folder.path if folder.trace.exists() else None))
