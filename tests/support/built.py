"""Captures with known answers, written through the real recorder."""

from distprof.capture import journal
from distprof.capture.recorder import Recorder
from distprof.capture.run_folder import RunFolder

SECOND = 10**9


class BuiltRun:
    def __init__(self, path, size=1, key="key"):
        self.folder, self.size, self.key = RunFolder(path), size, key
        self.folder.capture.mkdir(parents=True)
        self._payloads = []

    def stream(self, role, rank=0, node="n1", host=None):
        about = {"key": self.key, "name": "built", "launcher": "local", "size": self.size}
        return Recorder(role=role, rank=rank, node=node, host=host or node, **about)

    def rank(self, rank, node="n1", start=SECOND, command=("app",), host=None):
        recorder = self.stream("rank", rank, node, host)
        recorder.fact(
            "process",
            pid=100,
            time=start,
            local_rank=0,
            command=command,
            affinity=[0],
            environment={},
        )
        return recorder

    def flush(self, recorder, last=False):
        self._payloads.append(recorder.next_batch(last)[1])

    def end(self, recorder, time=2 * SECOND, exit_code=0, signal=None):
        recorder.fact("exit", time=time, exit_code=None if signal else exit_code, signal=signal)
        self.flush(recorder)
        self.flush(recorder, last=True)

    def write(self, choose=lambda payloads: payloads):
        """`choose` may drop, repeat or reorder the batches."""
        journal.Writer(self.folder.capture, "built").append(choose(self._payloads))
        self._payloads = []
        return self.folder
