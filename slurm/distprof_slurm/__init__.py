"""distprof-srun and distprof-sbatch."""

import os
import sys


def distprof_command() -> str:
    """By its full path, since a compute node's PATH may lack it."""
    return os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "distprof")
