"""Runs until the expression in its argument holds of the profile that is being taken of it."""

import sys
import time
from contextlib import suppress

from distprof.capture import streams  # noqa: F401 - for the expression
from distprof.capture.run_folder import RunFolder
from distprof.contract.errors import UserError
from distprof.model.loading import load

deadline = time.monotonic() + 60
while time.monotonic() < deadline:
    with suppress(UserError, LookupError):
        run = RunFolder.find("distprof-out")
        job = load([run], may_be_running=False)
        gpus = [gpu for node in job.nodes for gpu in node.gpus]
        if eval(sys.argv[1]):
            sys.exit(0)
    time.sleep(0.3)
sys.exit(f"never held: {sys.argv[1]}")
