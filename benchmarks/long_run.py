"""Reading a generated 12-hour run of 4,096 ranks from its roll-ups."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import Figure, wall_time
from distprof.capture import journal
from distprof.capture.series import share_of_time
from distprof.sources.rank.process_tree import SERIES
from tests.support import DISTPROF
from tests.support.built import INDEX, SECOND, BuiltRun, describe_mpi, mpi_state

_RANKS, _END, _ROWS, _DIGESTS, _BYTES = 4096, 12 * 3600 * SECOND, 100, 24, 8 << 30


def run(scratch: Path) -> Iterator[Figure]:
    built, digests, random = BuiltRun(scratch / "run", _RANKS), [], np.random.default_rng(1)
    for rank in range(_RANKS):
        recorder, share = built.rank(rank, f"n{rank // 64}"), 0.05 if rank == 777 else 0.3
        describe_mpi(recorder, rank, _RANKS)
        own, in_mpi = recorder.table(SERIES), recorder.table([share_of_time("% in MPI", 1e-9)])
        for when, noise in zip(
            np.linspace(0, _END, _ROWS, dtype=int).tolist(), random.random(_ROWS), strict=True
        ):
            own.add(
                SECOND + when, when, when, *[when // 10**6 + int(noise * 999)] * 9, 2**30, 2**30, 1
            )
            in_mpi.add(SECOND + when, when * share)
        totals = [[INDEX["Allreduce"], 10**9, int(_END * share), 0]]
        recorder.state("mpi", mpi_state(totals, None, SECOND + _END, is_finalised=True))
        built.end(recorder, SECOND + _END)
        digests.append(recorder.digest(True, (SECOND + _END, 18 * 10**17 + SECOND + _END, 0))[1])
    [path] = built.write().journals()
    writer = journal.Writer(built.folder.capture, "built", journal.DIGEST_SUFFIX)
    for _ in range(_DIGESTS):
        writer.append(digests)
    # All but its end is a hole, since these readers never look there.
    tail = path.read_bytes()
    os.truncate(path, _BYTES)
    with path.open("ab") as file:
        file.write(tail)

    for words, most_s in ((["report", "--quick"], 30), (["top", "--once"], 5)):
        seconds = wall_time([DISTPROF, *words, built.folder.path], scratch)
        yield Figure(" ".join(words), f"{seconds:.1f} s", f"{most_s} s", seconds < most_s)
