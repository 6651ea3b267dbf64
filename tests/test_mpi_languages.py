"""One program's traffic, counted exactly in every language on every MPI."""

import sqlite3
import sys

import pytest

from tests.support import PROGRAMS, mpis, needs
from tests.support.shell import cluster
from tests.support.trace import Trace

EXPECTED = {  # count and bytes
    "Irecv": (10, 1000),
    "Isend": (10, 1000),
    "Waitall": (10, 0),
    "Allreduce": (10, 80),
    "Send": (1, 12),
    "Recv": (1, 12),
    "Sendrecv": (1, 16),
    "Comm_split": (1, 0),
    "Bcast": (1, 200),
    "Alltoall": (1, 32),
    "Allgather": (1, 20),
    "Comm_free": (1, 0),
    "Barrier": (1, 0),
    "Finalize": (1, 0),
}
FORTRAN = {"mpif.h": "-DHEADER", "use mpi": "-DMODULE", "use mpi_f08": "-DF08"}
CASES = [(mpi, language) for mpi in mpis.ALL for language in ("C", "mpi4py")]
CASES += [(mpi, lang) for mpi in (mpis.OPEN_MPI, mpis.MPICH) for lang in ("C++", *FORTRAN)]
CASES += [(mpis.MPICH_5, "standard ABI"), (mpis.OPEN_MPI_5, "C++"), (mpis.MPICH_5, "C++")]
CASES += [(mpis.INTEL, "mpif.h")] * (mpis.INTEL in mpis.ALL)  # its modules are not gfortran's


def program(mpi, language, folder):
    if language == "mpi4py":
        return ["env", *mpi.for_mpi4py(folder), sys.executable, PROGRAMS / "traffic.py"]
    if language in FORTRAN:
        flags = [FORTRAN[language], "-fallow-argument-mismatch", "-w"]
        return [mpi.build(PROGRAMS / "traffic.F90", *flags, compiler=mpi.compiler("mpif90"))]
    name = {"C": "mpicc", "C++": "mpicxx", "standard ABI": "mpicc_abi"}[language]
    return [mpi.build(PROGRAMS / "traffic.c", compiler=mpi.compiler(name))]


@pytest.mark.parametrize(("mpi", "language"), CASES, ids=lambda x: getattr(x, "name", x))
def test_exact_counts_and_bytes(shell, mpi, language):
    command = program(needs.mpi(mpi), language, shell.folder)
    assert shell.run(*mpi.command(2), "distprof", "--", *command).stdout == "2\n"
    report = shell.report()
    for rank in report["ranks"]:
        calls = {name[4:]: (c["count"], c["bytes"]) for name, c in rank["mpi"]["calls"].items()}
        assert calls.pop("Init_thread" if language == "mpi4py" else "Init") == (1, 0)
        assert calls == EXPECTED
    assert (report["quality"]["lost"], report["quality"]["unmatched_messages"]) == (0, 0)
    assert shell.job().ranks[0].mpi.peers.tolist() == [[1, 12, 1020, 12, 1020]]


def test_arrows_cross_nodes_and_never_point_backwards(shell):
    mpi = needs.mpi(mpis.OPEN_MPI)
    app = mpi.build(PROGRAMS / "traffic.c")
    shell.run(*cluster(), *mpi.command(4, nodes=2), "distprof", "--", app)
    with Trace(shell.only_run.trace) as trace:
        arrows = trace.rows(
            """select a.path a, b.path b, extract_arg(call.arg_set_id, 'debug.peer'),
            r.ts - s.ts - s.dur + 1
            from flow join slice s on s.id = slice_out join slice r on r.id = slice_in
            join slice call on call.id = ifnull(s.parent_id, s.id)
            join path a on a.id = s.track_id join path b on b.id = r.track_id"""
        )
        broadcasts = trace.rows(
            """select extract_arg(arg_set_id, 'debug.root'), extract_arg(arg_set_id, 'debug.bytes'),
            count(distinct extract_arg(arg_set_id, 'debug.communicator')), count(*)
            from slice where name = 'MPI_Bcast' group by 1"""
        )
        assert trace.column("select count(*) from slice where name glob 'MPI_*' and depth = 0") == [
            4 * 51
        ]
        assert 0 < max(value for _, value in trace.counters()["job/node2/rank 3/% in MPI"]) <= 100
    assert len(arrows) == 4 * 12
    assert all(
        to == f"job/node{peer // 2 + 1}/rank {peer}/MPI" and dt > 0 for _, to, peer, dt in arrows
    )
    assert sum(a.split("/")[1] != b.split("/")[1] for a, b, *_ in arrows) == 2 * 11
    assert broadcasts == [(1, 200, 1, 2), (3, 200, 1, 2)]

    shell.run("distprof", "merge", "distprof-out", "--format", "rocpd", "--to", "job.db")
    sizes = sqlite3.connect(shell.folder / "job.db").execute(
        """select count(*), sum(value) from regions r join rocpd_arg a using (event_id)
        where r.name = 'MPI_Isend' and a.name = 'bytes' and category = 'mpi'"""
    )
    assert sizes.fetchall() == [(40, 4000)]
