"""Loading a run for a command, with Slurm's word on an ending that no sampler lived to see."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from distprof.capture import journal
from distprof.capture.recorder import Recorder
from distprof.capture.run_folder import RunFolder
from distprof.model.job import Job
from distprof.model.loading import load

_STATES = ("CANCELLED", "PREEMPTED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY")
_SLACK_S, _PATIENCE_S = 3, 5


def load_with_verdict(
    runs: Sequence[RunFolder], may_be_running: bool = True, is_quick: bool = False
) -> Job:
    job = load(runs, may_be_running, is_quick)
    is_open = job.first_failure and job.first_failure.ending in (
        "unknown",
        "lost_node",
        "terminated",
    )
    if not is_open or job.state == "running" or job.slurm_state or not (state := _ask(job)):
        return job
    recorder = Recorder(role="scheduler", rank=0, node="")  # stored, since Slurm soon forgets
    recorder.fact("slurm_state", state=state)
    with suppress(OSError):
        journal.Writer(runs[0].capture, "scheduler").append([recorder.next_batch(last=True)[1]])
    return load(runs, False, is_quick)


def _ask(job: Job) -> str | None:
    if not (number := job.slurm.get("job_id", "")).isdecimal():
        return None
    for command in (
        ["squeue", "--noheader", "--states=all", f"--jobs={number}", "--format=%e|%T"],
        ["sacct", "--noheader", "-X", "--parsable2", f"--jobs={number}", "--format=end,state"],
    ):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            env = os.environ | {"SLURM_TIME_FORMAT": "%s"}
            done = subprocess.run(command, env=env, capture_output=True, timeout=_PATIENCE_S)
            for line in done.stdout.decode().replace("|", " ").splitlines():
                end, state, *_ = line.split()
                # Only if it ended with this run: job ids recur, and a job may outlive a step.
                if state in _STATES and -60 < int(end) - job.end / 1e9 < _SLACK_S:
                    return state
            if done.stdout:
                return None
    return None
