"""Planted faults. How close their costs come depends on a quiet machine, so `make bench` has it."""

import pytest

from tests.planted import FAULTS, first_finding
from tests.support import PROGRAMS, mpis, needs


@pytest.mark.parametrize(
    "name", ["sleep", "chain", "deadlock", "absent", "crash", "leak", "idle_gpu", "work"]
)
def test_the_finding_names_the_kind_and_the_rank(shell, name):
    first, planted = first_finding(shell, name), FAULTS[name]
    found = {finding["kind"]: finding for finding in shell.report()["findings"]}[planted.kind]
    assert found["ranks"] == planted.ranks
    if planted.kind in ("hang", "crash"):
        assert (first, first["cause"]) == (found, planted.cause)


def test_a_flood_of_small_messages(shell):
    mpi = needs.mpi(mpis.MPICH_5)
    loops = mpi.build(PROGRAMS / "loops.c", "-pthread", "-w")
    done = shell.run("distprof", "--", loops, "self", 9_000_000, "now", input="")
    assert "Small messages" in done.stderr
