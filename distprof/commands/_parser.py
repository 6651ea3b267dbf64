"""Argument parsing for the verbs."""

import argparse
from typing import NoReturn

from distprof.contract.errors import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def add_runs(self) -> None:
        self.add_argument(
            "runs",
            nargs="+",
            metavar="RUN",
            help="a run folder, or an output folder for its latest run; "
            "give several if the nodes shared no disk",
        )
