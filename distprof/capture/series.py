"""How a source describes what it measures. Readers need to know nothing else about it."""

from typing import NamedTuple

ABSENT = float("nan")
BYTES, PERCENT = "B", "%"
DETAILS = "Details"  # the group for what most readers will not need


class Series(NamedTuple):
    name: str
    unit: str
    group: str = ""  # under the rank or node that recorded it
    # Above zero, the readings are running totals, and their rise per second times this is shown.
    rate_scale: float = 0.0
    # For totals that move in coarse steps: the least time over which a rate means something.
    window_ns: int = 0
    ceiling: float = 0.0  # if not zero, a rate above this is an effect of those steps


def share_of_time(
    name: str, seconds_each: float, group: str = "", window_ns: int = 0, ceiling: float = 100
) -> Series:
    """A running total of time, shown as a percentage."""
    return Series(name, PERCENT, group, 100.0 * seconds_each, window_ns, ceiling)


def rate(name: str, unit: str, group: str = "") -> Series:
    return Series(name, unit, group, 1.0)
