"""An MPI-aware profiler. The wrapper imports this before the application starts: keep it light."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import PathLike

    from distprof.api import Profile

__version__ = "0.1.0"


def load(*runs: "str | PathLike[str]") -> "Profile":
    """Read a run, given as on the command line. docs/python.md describes the result."""
    from distprof.api import Profile

    return Profile(runs)


def __getattr__(name: str) -> object:
    if name != "region":
        raise AttributeError(f"module 'distprof' has no attribute {name!r}")
    from distprof.regions import region

    globals()[name] = region
    return region
