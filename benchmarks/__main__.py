"""Run every benchmark, or those named: python -m benchmarks [NAME...]"""

import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

import benchmarks

every = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if not m.name.startswith("_")]
for name in sys.argv[1:] or every:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{name}: {module.__doc__}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for figure in module.run(Path(scratch)):
            verdict = {True: "met", False: "MISSED", None: ""}[figure.met]
            target = f"  [target {figure.target}: {verdict}]" if figure.target else ""
            print(f"  {figure.what}: {figure.measured}{target}", flush=True)
