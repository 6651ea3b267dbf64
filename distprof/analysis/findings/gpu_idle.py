"""GPUs that the job holds and hardly uses."""

from collections.abc import Iterator

from distprof.analysis.findings import Finding, _gpus
from distprof.analysis.study import Study
from distprof.model import words


def find(study: Study) -> Iterator[Finding]:
    every = list(_gpus.uses(study))
    explained = {use.node.name for use in _gpus.crowded(every)}
    working = [
        use.busy for use in every if use.busy >= _gpus.IDLE_PERCENT and use.node.ranks_on(use.gpu)
    ]
    idle = [
        use
        for use in every
        if use.busy < _gpus.IDLE_PERCENT
        # A job that uses no GPU and binds none may just be running on a machine that has some.
        and (
            use.ranks or (working and use.node.ranks_on(use.gpu) and use.node.name not in explained)
        )
    ]
    if not idle:
        return
    ranks, busy = _gpus.ranks_of(idle), max(use.busy for use in idle)
    cost_s = (
        study.runtime_s
        * sum(working)
        / 100
        * len(idle)
        / (len(idle) + len(working))
        / max(1, len(working))
    )
    summary = f"{_gpus.names(idle)} stood idle ({busy:.0f}% busy)"
    summary += f", though bound to {words.ranks(ranks)}." if ranks else "."
    advice = "Check that those ranks offload, and that each selects its own GPU."
    if not working:
        advice = "Check that the program is built and told to use GPUs, or ask for none."
    yield Finding(
        "gpu_idle", ranks, "gpu_idle", cost_s, summary, advice, [study.window], {"busy": busy}
    )
