"""A `distprof` with simulated clock faults on node2, which the cluster rig cannot arrange."""

import shutil
from dataclasses import dataclass

from distprof.capture import streams
from distprof.model.loading import load
from tests.support import DISTPROF

_NODE1_AHEAD, _NODE2_AHEAD = 1000 * 10**9, 2000 * 10**9  # of the host's monotonic clock

_PATCH = """
import os, time
if os.uname().nodename == "node2":
    wall, monotonic, started = time.time_ns, time.monotonic_ns, time.time()
    step = lambda: {step_s} * (time.time() - started > 1)
    time.time_ns = lambda: wall() + round(({wall_error_s} + step()) * 1e9)
    time.monotonic_ns = lambda: (now := monotonic()) + round((now - {zero}) * {drift_ppm} / 1e6)
    time.monotonic = lambda: time.monotonic_ns() / 1e9
"""


@dataclass
class Skew:
    wall_error_s: float = 0
    step_s: float = 0  # of the wall clock, one second into the run
    drift_ppm: float = 0
    drift_zero: int = 0  # when, on the host's monotonic clock, the drift starts

    def install(self, folder):
        """Returns the command."""
        shebang, rest = DISTPROF.with_name("distprof-python").read_text().split("\n", 1)
        patch = _PATCH.format(zero=self.drift_zero + _NODE2_AHEAD, **vars(self))
        (folder / "distprof-python").write_text(f"{shebang}\n{patch}{rest}")
        return shutil.copy(DISTPROF, folder)

    def error_and_bound(self, run):
        """In ns, at the start and the exit of rank 1, which is on node2. Rank 0 is on node1."""
        job = load([run])
        local = {
            stream.about["rank"]: (stream.fact("process")["time"], stream.fact("exit")["time"])
            for stream in streams.read(run.journals()).streams
            if stream.fact("process")
        }
        host_to_job = job.ranks[0].start - (local[0][0] - _NODE1_AHEAD)
        errors = []
        for read, placed in zip(local[1], (job.ranks[1].start, job.ranks[1].end), strict=True):
            drifted = read - _NODE2_AHEAD - self.drift_zero
            host = self.drift_zero + round(drifted / (1 + self.drift_ppm / 1e6))
            errors.append(abs(placed - host - host_to_job))
        return max(errors), job.nodes[1].clock_error_ns
