"""Why a rank was late: its telemetry beside its peers', in the moments when it fell behind."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distprof.analysis import efficiency, series
from distprof.analysis.series import SECOND
from distprof.analysis.study import Study
from distprof.capture import gpu_series
from distprof.model.counters import Counter
from distprof.model.job import Rank

_MOST_PEERS = 32
_FAULTS_A_SECOND = 20  # of being blocked; fewer cannot explain it


class _Moments(NamedTuple):
    """NaN where it is not known."""

    useful_s: float
    cpu_s: float  # outside MPI, like the next two
    run_queue_s: float
    blocked_s: float
    major_faults: float
    gpu_busy: float
    gpu_throttled: float
    gpu_clock: float
    cpu_frequency: float
    cpu_steal: float


class Comparison:
    def __init__(
        self, study: Study, peers: NDArray[np.intp], when: NDArray[np.bool_], lag_s: float
    ) -> None:
        self._study, self._when, self._lag_s = study, when, lag_s
        self._span_s = float(np.diff(study.borders)[when].sum()) / SECOND
        sample = np.array(
            [self._moments(place) for place in peers[:: -(-len(peers) // _MOST_PEERS)]]
        )
        self._usual = _Moments(*(_median(column) for column in sample.T))

    def own_load_s(self, places: NDArray[np.intp]) -> float:
        """How much of the lag may have come from waiting for a core that distprof had."""
        study = self._study
        return max(
            min(
                max(0.0, self._moments(place).run_queue_s - self._usual.run_queue_s),
                study.nodes[study.job.ranks[place].node].profiler_cpu_s
                + study.job.ranks[place].profiler_cpu_s,
            )
            for place in places
        )

    def cause(self, place: int) -> str:
        own, usual, half = self._moments(place), self._usual, self._lag_s / 2
        blocked = own.blocked_s - usual.blocked_s
        crowding = own.run_queue_s - own.useful_s * usual.run_queue_s / max(usual.useful_s, 1e-9)
        if own.gpu_throttled > usual.gpu_throttled + 20 and not own.gpu_clock >= usual.gpu_clock:
            return "gpu_throttled"
        if crowding - self.own_load_s(np.array([place])) > half:
            return "shared_core"
        if own.cpu_frequency < 0.9 * usual.cpu_frequency or own.cpu_steal > usual.cpu_steal + 10:
            return "slow_node"
        if (own.gpu_busy - usual.gpu_busy) / 100 * self._span_s > half:
            return "more_work"
        if blocked > half:
            is_paging = own.major_faults - usual.major_faults > _FAULTS_A_SECOND * blocked
            return "paging" if is_paging else "blocked"
        is_computing = own.cpu_s + own.run_queue_s - usual.cpu_s - usual.run_queue_s > half
        return "more_work" if is_computing else "unknown"

    def evidence(self, place: int) -> dict[str, object]:
        pairs = zip(_Moments._fields, self._moments(place), self._usual, strict=True)
        return {
            name: {"late": own, "peers": usual}
            for name, own, usual in pairs
            if not np.isnan(own + usual)
        }

    def _moments(self, place: int) -> _Moments:
        study, rank = self._study, self._study.job.ranks[place]
        node, span_s = study.nodes[rank.node], self._span_s
        useful = float(efficiency.useful_ns(rank, study.borders)[self._when].sum()) / SECOND
        useful = max(
            0,
            min(
                useful,
                span_s - study.waits.waited[:, place].sum() / SECOND * span_s / study.runtime_s,
            ),
        )
        cpu, queue = (self._rise(rank, name) / SECOND for name in ("CPU", "Run-queue Delay"))
        # MPI spins while it waits, so all time off the cores counts as outside it.
        blocked = float(np.clip(span_s - cpu - np.nan_to_num(queue), 0, useful))
        active = (useful - blocked) / max(1e-9, cpu + np.nan_to_num(queue))
        gpus = [
            g
            for g in node.gpus
            if g.pci in rank.binding.gpus and rank.binding.evidence != "unbound"
        ]

        def of_gpus(name: str) -> float:
            return _median(np.array([self._mean(gpu.counters.get(name)) for gpu in gpus]))

        return _Moments(
            useful,
            cpu * active,
            float(np.nan_to_num(queue)) * active,
            blocked,
            self._rise(rank, "Major Faults"),
            *map(of_gpus, (gpu_series.GFX_BUSY, gpu_series.THROTTLED, gpu_series.CLOCK)),
            *(
                self._mean(series.named(node.counters, n))
                for n in ("CPU Frequency Max", "CPU Steal")
            ),
        )

    def _rise(self, rank: Rank, name: str) -> float:
        counter = series.named(rank.counters, name)
        return (
            float(series.rises(counter, self._study.borders)[self._when].sum())
            if counter
            else np.nan
        )

    def _mean(self, counter: Counter | None) -> float:
        values = series.means(counter, self._study.borders)[self._when]
        return np.nan if np.isnan(values).all() else float(np.nanmean(values))


def _median(values: NDArray[np.float64]) -> float:
    return np.nan if np.isnan(values).all() else float(np.nanmedian(values))
