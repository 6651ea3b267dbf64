"""A large job, generated: a ring exchange and an Allreduce in each step, and one slow rank."""

import numpy as np

from distprof.capture.series import Series, share_of_time
from distprof.contract.records import NOBODY, WORLD, Role
from tests.support.built import INDEX, SECOND, BuiltRun, describe_mpi, mpi_state

STEP_NS, EXTRA_NS, EVENTS_A_STEP = 4_000_000, 1_000_000, 4
_FUNCTIONS = [INDEX[name] for name in ("Irecv", "Isend", "Waitall", "Allreduce")]
_ROLES = [Role.POSTED, Role.SEND, Role.RECEIVE, Role.COLLECTIVE]


def _times(rank, slow, steps):
    """The start and end of each call, relative to the start of its step."""
    jitter = np.random.default_rng([rank, steps[0]]).integers(0, 20_000, len(steps))
    posted = STEP_NS - EXTRA_NS - 200_000 + jitter + EXTRA_NS * (rank == slow)
    return posted, posted + 1000 + jitter % 512


def generate(path, ranks, events, slow=1, steps_a_batch=1000, ranks_a_node=64, with_digests=False):
    run, total = BuiltRun(path, ranks), events // ranks // EVENTS_A_STEP
    end = SECOND + total * STEP_NS
    for rank in range(ranks):
        recorder, before = run.rank(rank, f"n{rank // ranks_a_node}"), (rank - 1) % ranks
        describe_mpi(recorder, rank, ranks)
        series = [share_of_time(name, 1e-9) for name in ("% in MPI", "CPU")] + [Series("RSS", "B")]
        table, spent = recorder.table(series), np.zeros(4, np.int64)
        table.add(SECOND, 0, 0, 1 << 30)
        for first in range(0, total, steps_a_batch):
            steps = np.arange(first, min(total, first + steps_a_batch))
            posted, sent = _times(rank, slow, steps)
            received = np.maximum(sent + 2000, _times(before, slow, steps)[1] + 5000)
            starts = np.column_stack([posted, sent, sent + 900, received + 100])
            ends = np.column_stack([posted + 300, sent + 700, received, 0 * sent + STEP_NS - 1])
            origin, same = SECOND + steps[:, None] * STEP_NS, np.ones((len(steps), 1), np.int64)
            columns = {
                "start": origin + starts,
                "end": origin + ends,
                "comm": same * [WORLD] * np.ones(4, int),
                "bytes": same * [0, 8192, 8192, 8],
                "peer": same * [before, (rank + 1) % ranks, before, NOBODY],
                "tag": same * [0, 0, 0, ranks],
                "number": (steps[:, None] + 1) * np.ones(4, int),
                "function": same * _FUNCTIONS,
                "role": same * _ROLES,
            }
            recorder.block("mpi", 0, {name: column.ravel() for name, column in columns.items()})
            in_mpi = spent.sum() + np.cumsum((ends - starts).sum(axis=1))
            spent += (ends - starts).sum(axis=0)
            for step in range(24, len(steps), 25):
                elapsed = (first + step + 1) * STEP_NS
                table.add(SECOND + elapsed, in_mpi[step], elapsed, 1 << 30)
            run.flush(recorder)
        totals = [[f, total, ns, 0] for f, ns in zip(_FUNCTIONS, spent.tolist(), strict=True)]
        recorder.state("mpi", mpi_state(totals, None, end, is_finalised=True))
        peers = np.array([[(rank + 1) % ranks, total, total * 8192, 0, 0]], np.int64)
        recorder.state("mpi_peers", peers.tobytes())
        run.end(recorder, end)
        if with_digests:
            run.digest(recorder, end)
        if rank % 64 == 63 or rank == ranks - 1:
            run.write()
    return run.folder
