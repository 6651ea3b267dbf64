# For mypy: the C module behind `signal`, which spares the wrapper the import of enum.
from signal import *  # noqa: F403
