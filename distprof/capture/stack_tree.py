"""Call stacks in a capture: a tree of frames that grows by facts, and a row for each sample."""

from collections.abc import Iterable
from typing import NamedTuple

from distprof.capture.recorder import Recorder
from distprof.capture.series import Series

NATIVE, PYTHON = "native", "python"
GROUP = "Stacks"  # of the tables of samples, whose first series is named after the language
MAX_NODES = 200_000


class Frame(NamedTuple):
    name: str
    file: str = ""
    line: int = 0
    module: str = ""


# What could not be seen. The last is the leaf of a thread that was not on a core.
KERNEL, TRUNCATED, NO_UNWIND_INFO, LOST, BLOCKED = (
    Frame(f"[{name}]") for name in ("kernel", "truncated", "no unwind info", "lost", "blocked")
)


class StackTree:
    """Node 0 is the root. Every other node is a frame below its parent."""

    def __init__(self, recorder: Recorder, language: str) -> None:
        self._recorder, self._language = recorder, language
        self._frames: dict[Frame, int] = {}
        self._nodes: dict[tuple[int, int], int] = {}
        self._new_frames: list[Frame] = []
        self._new_nodes: list[int] = []
        names = (language, "thread", "weight")
        self._table = recorder.table([Series(name, "", GROUP) for name in names])

    def frame(self, frame: Frame) -> int:
        if frame not in self._frames:
            self._frames[frame] = len(self._frames)
            self._new_frames.append(frame)
        return self._frames[frame]

    def node(self, frames: Iterable[int]) -> int:
        """From the outermost frame in."""
        node, nodes = 0, self._nodes
        for frame in frames:
            if (child := nodes.get((node, frame))) is None:
                if len(nodes) >= MAX_NODES and node:
                    break
                child = nodes[node, frame] = len(nodes) + 1
                self._new_nodes += node, frame
            node = child
        return node

    def add(self, when: int, node: int, thread: int, weight_ns: int) -> None:
        self._table.add(when, node, thread, weight_ns)

    def publish(self) -> None:
        if self._new_nodes:
            self._recorder.fact(
                "stack_tree",
                language=self._language,
                first_frame=len(self._frames) - len(self._new_frames),
                frames=self._new_frames,
                first_node=len(self._nodes) - len(self._new_nodes) // 2 + 1,
                nodes=self._new_nodes,
            )
            self._new_frames, self._new_nodes = [], []
