"""Processes that were launched as one job, and each think that they are alone."""

from collections.abc import Iterator

from distprof.analysis.findings import Finding
from distprof.analysis.study import Study
from distprof.model import words


def find(study: Study) -> Iterator[Finding]:
    job = study.job
    alone = [rank for rank in job.ranks if rank.mpi and rank.mpi.size == 1]
    if len(alone) > 1 and (mpi := alone[0].mpi):
        option = "pmix" if "Open MPI" in mpi.library else "pmi2"
        yield Finding(
            "singleton",
            [rank.number for rank in alone],
            "wrong_launcher",
            study.runtime_s * (1 - 1 / len(alone)),
            f"Each of {words.count(len(alone), 'rank')} was rank 0 of 1 to MPI, and ran the "
            "whole problem alone.",
            f"Start it with the mpirun of {mpi.library}, or with srun --mpi={option}.",
            [study.window],
            {"library": mpi.library, "launcher": job.launcher},
        )
