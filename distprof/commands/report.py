"""distprof report"""

import argparse
import sys
from contextlib import suppress

from distprof.capture.run_folder import RunFolder
from distprof.commands._parser import Parser
from distprof.model.loading import load
from distprof.report import document, text


def add_arguments(parser: Parser) -> None:
    parser.add_runs()
    parser.add_argument("--json", action="store_true", help="print what report.json holds")


def run(arguments: argparse.Namespace) -> None:
    runs = [RunFolder.find(given) for given in arguments.runs]
    job, trace = load(runs), runs[0].trace
    if job.state != "running" and not trace.exists():  # nobody survived to merge it
        from distprof.commands.merge import write_outputs

        with suppress(OSError):  # someone else's run can still be read
            write_outputs(job, runs[0])
    if arguments.json:
        sys.stdout.write(document.render(job))
    else:
        sys.stdout.write(text.report(job, trace if trace.exists() else None))
