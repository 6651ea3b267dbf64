"""The main function of each helper that a wrapper forks, named after its role.

A fresh helper has imported almost nothing. Each import here comes as late as it can: a rank
joins its run before the slow ones, and only the helper that merges pays for numpy.
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from distprof.capture.run_folder import RunFolder
from distprof.contract import channel
from distprof.contract.assignment import Assignment
from distprof.contract.channel import Channel
from distprof.contract.errors import UserError

if TYPE_CHECKING:
    from distprof.capture.recorder import Recorder
    from distprof.collect.sampler import Sampler

_ACKNOWLEDGED_S = 0.5  # how long a last batch waits for the aggregator
_ACKNOWLEDGED_AFTER_FAILURE_S = 0.1  # a SIGKILL is probably on its way
_NODE_FLUSH_S = 0.3


def rank(assignment: Assignment, wrapper: Channel) -> None:
    restarted = assignment.run is not None
    try:
        if not restarted:
            output = Path(assignment.options.output).resolve()
            assignment.run = str(RunFolder.join(output, assignment.identity).path)
            wrapper.send(channel.JOINED, assignment.run)
        helper = _Helper("rank", assignment, wrapper)
        clean = _sample_rank(helper, restarted)
        helper.run.mark_ended(assignment.identity.rank)
        _conclude(helper, clean)
    except OSError as error:
        _disk_warning(assignment, wrapper)(error)


def _sample_rank(helper: "_Helper", restarted: bool) -> bool:
    """Returns whether the application's exit was clean."""
    recorder, wrapper = helper.recorder(), helper.wrapper
    sampler = helper.sampler(recorder, restarted)
    sampler.run_until_readable(wrapper.fileno())
    kind, value = wrapper.receive()
    # A wrapper blocks every signal but SIGKILL, and the kernel passes that one on.
    killed = {"time": time.monotonic_ns(), "signal": int(signal.SIGKILL)}
    ending, clean = value if kind == channel.EXITED else (killed, False)
    recorder.fact("exit", **ending)
    sampler.finish(ending["time"], _ACKNOWLEDGED_S if clean else _ACKNOWLEDGED_AFTER_FAILURE_S)
    if wrapper.receive()[0] != channel.NODE_FLUSHED:
        time.sleep(_NODE_FLUSH_S)
    return clean


def _conclude(helper: "_Helper", clean: bool) -> None:
    from distprof.collect import ending

    run, identity = helper.run, helper.assignment.identity
    if not ending.wait_for_the_rest(run, identity, clean):
        if not clean and run.roster().ended == 1:
            helper.wrapper.warn(f"rank {identity.rank} failed; see: distprof report {run.path}")
    elif run.close(run.roster()):
        helper.merge()
    elif not clean:
        ending.wait_for_the_merge(run)


def node(assignment: Assignment, wrapper: Channel, listener: int) -> None:
    _leave_pinned_core()
    from distprof.collect.members import Members

    helper, members = _Helper("node", assignment, wrapper), Members(listener)
    recorder, probes = helper.recorder(), None
    if assignment.options.collect == "stream":
        from distprof.collect.clock_probes import ClockProbes
        from distprof.collect.connection import Connection

        connection = Connection(helper.run.rendezvous, assignment.node)
        probes = ClockProbes(connection, assignment.node, recorder)
    sampler = helper.sampler(recorder, before_flush=probes.record if probes else lambda: None)
    if probes:
        probes.start()
    members.serve(sampler.run_until_readable)
    if probes:
        probes.finish(_ACKNOWLEDGED_AFTER_FAILURE_S)
    sampler.finish(time.monotonic_ns(), _NODE_FLUSH_S)


def gpu(assignment: Assignment, wrapper: Channel, listener: int) -> None:
    _leave_pinned_core()
    from distprof.collect.members import Members

    helper, members = _Helper("gpu", assignment, wrapper), Members(listener)
    sampler = helper.sampler(helper.recorder())
    members.serve(sampler.run_until_readable)
    sampler.finish(time.monotonic_ns(), _NODE_FLUSH_S)
    members.close()


def aggregator(assignment: Assignment, wrapper: Channel) -> None:
    _leave_pinned_core()
    from distprof.collect.aggregator import Aggregator
    from distprof.collect.rendezvous import own_addresses

    helper, identity = _Helper("aggregator", assignment, wrapper), assignment.identity
    run, on_disk_error = helper.run, _disk_warning(assignment, wrapper)
    addresses = [] if identity.is_on_one_node else own_addresses()
    try:
        server = Aggregator(run, helper.recorder(), assignment.node, addresses, on_disk_error)
        server.serve_until_readable(wrapper.fileno())
        server.serve_until_quiet()
        server.close()
        # Ranks that were lost with their samplers stay on the roster, so no rank will merge.
        if server.lost_a_stream and not run.is_growing() and run.close(run.roster()):
            helper.merge()
    except OSError as error:
        on_disk_error(error)


class _Helper:
    def __init__(self, role: str, assignment: Assignment, wrapper: Channel) -> None:
        assert assignment.run
        self.role, self.assignment, self.wrapper = role, assignment, wrapper
        self.run = RunFolder(Path(assignment.run))

    def recorder(self) -> "Recorder":
        from distprof.capture.recorder import Recorder

        identity = self.assignment.identity
        return Recorder(
            role=self.role,
            key=identity.key,
            name=self.run.path.name,
            launcher=identity.launcher,
            size=identity.size,
            rank=identity.rank,
            node=self.assignment.node,
            host=os.fsencode(os.uname().nodename).decode(errors="backslashreplace"),
        )

    def sampler(
        self,
        recorder: "Recorder",
        restarted: bool = False,
        before_flush: Callable[[], None] = lambda: None,
    ) -> "Sampler":
        from distprof import sources
        from distprof.capture import journal
        from distprof.collect.link import Link
        from distprof.collect.sampler import Sampler

        assignment, connection = self.assignment, None
        if assignment.options.collect == "stream":
            from distprof.collect.connection import Connection

            connection = Connection(self.run.rendezvous, assignment.node)
        own_file = journal.Writer(self.run.capture, f"{self.role}-{assignment.identity.rank}")
        link = Link(own_file, connection, _disk_warning(assignment, self.wrapper))
        context = sources.Context(recorder, assignment, restarted, say=self.say_once)
        return Sampler(sources.discover(self.role), context, link, before_flush)

    def say_once(self, text: str) -> None:
        if self.run.is_news(text):
            self.wrapper.warn(text)

    def merge(self) -> None:
        self.wrapper.send(channel.MERGING)
        _leave_pinned_core()
        from distprof.commands.merge import write_outputs
        from distprof.model.loading import load
        from distprof.report import text

        merged = None
        while merged != (roster := self.run.roster().ended):  # a late rank may have come and gone
            merged = roster
            try:
                job = load([self.run], may_be_running=False)
            except UserError:  # nothing could be written, and a warning has said why
                return
            write_outputs(job, self.run)
        self.wrapper.send(channel.SAY, text.summary(job, self.run.trace))


def _disk_warning(assignment: Assignment, wrapper: Channel) -> Callable[[OSError], None]:
    """Every helper of every rank meets the same error. Only rank 0's wrapper says so, once."""

    def warn(error: OSError) -> None:
        if assignment.identity.rank == 0:
            wrapper.warn(
                f"cannot write to {assignment.options.output}: {error.strerror}; "
                "the application runs on, but its profile will be incomplete or missing"
            )

    return warn


def _leave_pinned_core() -> None:
    with suppress(OSError):  # the kernel keeps the part that the job's cpuset allows
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
