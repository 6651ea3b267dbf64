"""The job model in other tools' formats."""

import importlib
from pathlib import Path

from distprof.capture.run_folder import drafting
from distprof.model.job import Job

# Each format is a package here with `layout.write(job, path)`. This is its file in a run folder.
FORMATS = {"perfetto": "trace.pftrace", "rocpd": "trace.db"}


def write(job: Job, format_name: str, path: Path) -> None:
    layout = importlib.import_module(f"{__name__}.{format_name}.layout")
    with drafting(path) as draft:
        layout.write(job, draft)
