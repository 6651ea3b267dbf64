"""A source, run over a simulated /proc and /sys."""

from distprof.model.loading import load
from distprof.sources import Context
from tests.support.built import SECOND, BuiltRun


class Machine:
    def __init__(self, folder):
        self.root, self._run = folder / "root", BuiltRun(folder / "run")
        self.recorder = self._run.stream("node")
        self.context = Context(self.recorder, None, root=self.root)

    def write(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(f"{content}\n")

    def node(self, module, *states):
        """Takes one sample a second, of each state of the files in turn."""
        self.write(states[0])
        source = module.SOURCE(self.context)
        for second, files in enumerate(states, 1):
            self.write(files)
            source.sample(second * SECOND)
        self._run.flush(self.recorder, last=True)
        return load([self._run.write()], may_be_running=False).nodes[0]

    def values(self, module, *states):
        return {c.name: c.values.tolist() for c in self.node(module, *states).counters}
