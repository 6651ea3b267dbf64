"""The job model in other tools' formats."""

import importlib
from pathlib import Path

from distprof.export.selection import Selection

# Each format is a package here with `layout.write(selection, path)`. This is its usual file.
FORMATS = {"perfetto": "trace.pftrace", "rocpd": "trace.db", "folded": "stacks.folded"}


def write(selection: Selection, format_name: str, path: Path) -> None:
    importlib.import_module(f"{__name__}.{format_name}.layout").write(selection, path)
