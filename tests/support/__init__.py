"""What the tests and benchmarks share."""

import os
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RIGS = ROOT / "tests/rigs"
PROGRAMS = ROOT / "tests/programs"
# AMD's own files, which are not in the repository. The tests that read them skip without.
VENDOR_DATA = Path(os.environ.get("VENDOR_DATA", ROOT.parent / "shared/data"))
DISTPROF = Path(sysconfig.get_path("scripts"), "distprof")

_LEFT_OVER = ("DISTPROF_", "SLURM", "OMPI_", "PMI", "PALS_", "FLUX_", "TORCHELASTIC_", "MPI_")


def environment(**extra):
    """This process's, as if outside any job, with distprof on PATH."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_LEFT_OVER)}
    return env | {
        "PATH": f"{DISTPROF.parent}:{env['PATH']}",
        "SLURM_CONF": os.devnull,  # without one, Slurm's commands go looking for a controller
        "DISTPROF_DEBUG": "1",
        **{name: str(value) for name, value in extra.items()},
    }
