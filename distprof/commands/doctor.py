"""distprof doctor"""

import argparse
import importlib.util
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import zmq

from distprof import __version__, sources
from distprof.capture.recorder import Recorder
from distprof.collect.rendezvous import own_addresses
from distprof.commands._parser import Parser
from distprof.contract import options
from distprof.contract.assignment import Assignment
from distprof.contract.errors import printable
from distprof.contract.preload import CUPTI_LIBRARY, CUPTI_REMEDY, Segments

Check = tuple[bool, str, str]  # whether it works, what it is, and details or the remedy

_KERNEL_FEATURES = (
    ("Run-queue delay and context switches", "/proc/self/schedstat", "CONFIG_SCHED_INFO"),
    ("I/O bytes", "/proc/self/io", "CONFIG_TASK_IO_ACCOUNTING"),
    ("Child processes while they run", "/proc/thread-self/children", "CONFIG_PROC_CHILDREN"),
)
_CONTAINER_FLAGS = {
    "apptainer": "without --net, or put distprof inside the image",
    "singularity": "without --net, or put distprof inside the image",
    "bwrap": "with --proc /proc and --share-net, and without --clearenv",
    "podman": "not seen; put distprof inside the image, with --env-host --network=host",
    "docker": "not seen; put distprof inside the image, with --network=host",
}


def add_arguments(parser: Parser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    chosen, command = options.parse(["--", "doctor"], os.environ)
    itself = os.getpid(), time.monotonic_ns(), 0, Segments("", -1)
    assignment = Assignment(chosen, command, dict(os.environ), *itself)
    print(printable(f"distprof {__version__} on {os.uname().nodename}"))
    for works, what, detail in (*_running(assignment), *_measuring(assignment)):
        print(printable(f"  {'yes' if works else 'no ':3}  {what}{': ' if detail else ''}{detail}"))
    print("Compute nodes may differ from this one: try mpirun -n 1 distprof doctor")


def _running(assignment: Assignment) -> Iterator[Check]:
    identity = assignment.identity
    if identity.launcher != "local":
        yield True, "Launcher", f"{identity.launcher}, rank {identity.rank} of {identity.size}"
    else:
        found = [n for n in ("mpirun", "mpiexec", "srun", "flux", "torchrun") if shutil.which(n)]
        yield bool(found), "Launchers", ", ".join(found) or "none on PATH; load an MPI module"

    for runtime, flags in _CONTAINER_FLAGS.items():
        if shutil.which(runtime):
            yield not flags.startswith("not"), f"MPI calls inside {runtime}, from outside", flags

    output = Path(assignment.options.output).absolute()
    writable = os.access(next(p for p in (output, *output.parents) if p.exists()), os.W_OK)
    yield writable, "Output folder", str(output) + ("" if writable else "; choose another with -o")
    curve = zmq.has("curve")
    yield curve, "Encrypted streaming", "" if curve else "install pyzmq's wheel, which has CURVE"
    addresses = own_addresses()
    remedy = "this node has only loopback; use --collect files"
    yield bool(addresses), "Streaming between nodes", ", ".join(addresses) or remedy


def _measuring(assignment: Assignment) -> Iterator[Check]:
    for module in (each for scope in ("rank", "node", "gpu") for each in sources.discover(scope)):
        warnings: list[str] = []
        context = sources.Context(Recorder(), assignment, say=warnings.append)
        try:
            module.SOURCE(context).sample(time.monotonic_ns())
        except Exception as error:  # noqa: BLE001 - a run would go on without it, too
            yield False, sources.title(module), str(error)
        else:
            yield not warnings, sources.title(module), "; ".join(warnings)
    library = Path(importlib.util.find_spec("distprof_launcher").origin).with_name(CUPTI_LIBRARY)  # type: ignore[union-attr, arg-type]
    yield library.exists(), "NVIDIA kernels", "" if library.exists() else CUPTI_REMEDY
    for what, path, setting in _KERNEL_FEATURES:
        present = os.path.exists(path)
        yield present, what, "" if present else f"needs a kernel with {setting}"
