"""An MPI-aware profiler. The wrapper imports this before the application starts: keep it empty."""

__version__ = "0.1.0"
