"""Work on a GPU, from any vendor's tool: kernels and memory copies, with counter values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distprof.capture.recorder import Recorder

KIND = "dispatch"
# `name` and `device` are numbers, which facts explain. 0 is "not known" in all the later ones.
COLUMNS = (
    *("start", "end", "name", "device", "is_copy", "queue", "thread", "number", "bytes"),
    *("grid_x", "grid_y", "grid_z", "group_x", "group_y", "group_z"),  # in work-items
)
COUNTER = "="  # starts the name of a counter's column, which holds the bits of a float64
_CELLS_A_BLOCK = 1 << 20


def record(recorder: Recorder, lane: int, columns: Mapping[str, NDArray[Any]]) -> None:
    """`lane` tells apart the processes of a rank, which each have their own numbers."""
    order = np.argsort(columns["start"], kind="stable")
    step = max(1, _CELLS_A_BLOCK // len(columns))
    for rows in (order[first : first + step] for first in range(0, len(order), step)):
        recorder.block(
            KIND, lane, {name: column[rows].view(np.int64) for name, column in columns.items()}
        )
