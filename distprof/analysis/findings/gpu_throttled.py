"""GPUs that a power or heat limit slowed down while they worked."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from distprof.analysis import series
from distprof.analysis.findings import Finding, _gpus
from distprof.analysis.study import Study
from distprof.capture.gpu_series import CLOCK, GFX_BUSY, TEMPERATURE, THROTTLED
from distprof.model import words


def find(study: Study) -> Iterator[Finding]:
    every = [use for use in _gpus.uses(study) if CLOCK in use.gpu.counters]
    fastest: dict[str, float] = defaultdict(float)
    for use in every:
        model = use.gpu.info["model"]
        fastest[model] = max(fastest[model], use.gpu.counters[CLOCK].values.max())

    slowed = []
    for use in (
        use for use in every if THROTTLED in use.gpu.counters and use.node.ranks_on(use.gpu)
    ):
        busy, clock, throttled = (
            series.means(use.gpu.counters[n], study.borders) for n in (GFX_BUSY, CLOCK, THROTTLED)
        )
        when = (throttled > 10) & (busy > _gpus.IDLE_PERCENT) & (clock > 0)
        lost = busy[when] / 100 * (1 - clock[when] / fastest[use.gpu.info["model"]])
        if study.matters(cost_s := float(lost.sum()) * study.runtime_s / len(when)):
            slowed.append((cost_s, use, when, float(np.mean(clock[when]))))
    if not slowed:
        return
    cost_s, worst, when, mean_clock = max(slowed, key=lambda each: each[0])
    uses, top = [use for _, use, *_ in slowed], fastest[worst.gpu.info["model"]]
    summary = f"{_gpus.names(uses)} ran throttled, down to {mean_clock:.0f} of {top:.0f} MHz"
    heat = series.mean(worst.gpu.counters.get(TEMPERATURE), study.window)
    summary += f" at {heat:.0f} °C." if heat else "."
    advice = (
        f"Avoid {words.listed(dict.fromkeys(u.node.name for u in uses))} (--exclude), and tell "
        "the site."
    )
    if 2 * len(uses) > len(every):
        advice = (
            "Most GPUs hit their limit, so this is the code's power draw: ask about the power cap."
        )
    evidence: dict[str, object] = {
        "clock_mhz": mean_clock,
        "top_clock_mhz": float(top),
        "temperature": heat,
    }
    times = series.stretches(when, study.borders)
    yield Finding(
        "gpu_throttled",
        _gpus.ranks_of(uses),
        "gpu_throttled",
        cost_s,
        summary,
        advice,
        times,
        evidence,
    )
