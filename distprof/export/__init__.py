"""The job model in other tools' formats."""

import importlib
from pathlib import Path

from distprof.analysis.study import Study
from distprof.capture.run_folder import drafting

# Each format is a package here with `layout.write(study, path)`. This is its file in a run folder.
FORMATS = {"perfetto": "trace.pftrace", "rocpd": "trace.db", "folded": "stacks.folded"}


def write(study: Study, format_name: str, path: Path) -> None:
    layout = importlib.import_module(f"{__name__}.{format_name}.layout")
    with drafting(path) as draft:
        layout.write(study, draft)
