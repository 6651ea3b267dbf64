"""A trace, as Perfetto's own trace processor reads it."""

import runpy
import sys

from perfetto.trace_processor import TraceProcessor, TraceProcessorConfig

from tests.support import RIGS, needs

_RIG = RIGS / "perfetto"
_PATHS = """
    create perfetto table path as
    with recursive walk(id, path) as (
        select id, name from track where parent_id is null
        union all
        select track.id, walk.path || '/' || track.name from track join walk on parent_id = walk.id
    )
    select * from walk
"""


class Trace:
    """Opening it asserts that the import is clean. The table `path` names each track in full."""

    def __init__(self, path):
        needs.programs("node")
        sys.path.insert(0, str(_RIG))
        problems = runpy.run_path(str(_RIG / "check"))["PROBLEMS"]
        sys.path.pop(0)
        config = TraceProcessorConfig(bin_path=str(_RIG / "trace_processor"))
        with open(path, "rb") as file:
            self._processor = TraceProcessor(file, config=config)
        assert self.rows(problems) == []
        self.rows(_PATHS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._processor.close()

    def rows(self, sql):
        return [tuple(vars(row).values()) for row in self._processor.query(sql)]

    def column(self, sql):
        return [row[0] for row in self.rows(sql)]

    def counters(self):
        """The (time, value) pairs of each counter track, by path."""
        found = {}
        sql = "select path, ts, value from counter join path on path.id = track_id order by ts"
        for path, when, value in self.rows(sql):
            found.setdefault(path, []).append((when, value))
        return found
