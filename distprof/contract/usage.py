"""The running totals of a process tree, in the order that the wrapper and sampler share."""

CPU, USER, SYSTEM, RUN_DELAY, SWITCHES, MINOR_FAULTS, MAJOR_FAULTS = range(7)  # times in ns
IO = slice(7, 11)  # bytes: read and written by system calls, then from and to storage
FIELDS = 11


def parse_io(text: bytes) -> tuple[int, int, int, int]:
    """Take the IO fields from the content of /proc/PID/io."""
    words = text.split()
    return int(words[1]), int(words[3]), int(words[9]), int(words[11])
