"""What a test needs of the machine. A lack skips the test, except in CI, where it fails."""

import os
import shutil

import pytest


def need(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {reason}")


def programs(*names):
    for name in names:
        need(shutil.which(name), f"the program {name}")


def root():
    need(os.geteuid() == 0, "root, to make namespaces")


def mpi(which):
    need(which.is_installed, which.name)
    return which
