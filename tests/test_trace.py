"""The encoder against Perfetto's messages, and whole traces against its importer and UI."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from distprof.export.perfetto import columns
from distprof.export.perfetto.encoder import TraceWriter
from tests.support import RIGS, ROOT, mpis, needs
from tests.support.shell import cluster
from tests.support.trace import Trace

any_width = st.integers(0, 63).flatmap(lambda bits: st.integers(0, 2**bits - 1))


@given(st.lists(st.tuples(any_width, any_width, st.floats(allow_nan=False)), min_size=1))
def test_columns_parse_as_perfettos_messages(rows):
    times, tracks, values = map(np.array, zip(*rows, strict=True))
    event = columns.message(11, columns.varint(11, tracks), columns.fixed64(44, values))
    data = b"".join(
        columns.render(columns.message(1, columns.varint(8, times), event), len(rows), 99)
    )
    assert rows == [
        (p.timestamp, p.track_event.track_uuid, p.track_event.double_counter_value)
        for p in protos.Trace.FromString(bytes(data)).packet
    ]


def test_counters_longer_than_a_chunk_read_back_exactly(tmp_path):
    times, values = 10**18 + np.arange(30_000), np.random.default_rng(0).normal(size=30_000)
    with open(tmp_path / "trace", "wb") as file:
        writer = TraceWriter(file)
        root = writer.track("root")
        writer.counter("short", root, "B", times[:3], values[:3])
        writer.counter("long", root, "W", times, values)
        writer.finish()
    written = list(zip(times.tolist(), values.tolist(), strict=True))
    with Trace(tmp_path / "trace") as trace:
        assert trace.counters() == {"root/short": written[:3], "root/long": written}


def test_lammps_on_two_nodes(shell):
    needs.programs("lmp", "chromium")
    mpirun = needs.mpi(mpis.OPEN_MPI).command(4, nodes=2)
    lammps = ["lmp", "-in", ROOT / "examples/in.lj", "-log", "none"]
    shell.run(*cluster(), *mpirun, "distprof", "--", *lammps)

    job, expected = shell.job(), {}
    assert job.quality.lost == 0
    for node in job.nodes:
        for owner, path in [(node, ""), *((r, f"rank {r.number}") for r in node.ranks)]:
            for counter in owner.counters:
                parts = ["job", node.name, path, counter.group, counter.name]
                expected["/".join(filter(None, parts))] = len(counter.times)
    with Trace(shell.only_run.trace) as trace:
        assert {path: len(rows) for path, rows in trace.counters().items()} == expected
        assert trace.column("select name from counter_track where unit is null") == []
        spans = trace.rows(
            "select path, ts, ts + dur from slice join path on path.id = track_id "
            "where slice.name = 'lmp' order by path"
        )
    paths, starts, ends = zip(*spans, strict=True)
    assert list(paths) == [f"job/node{1 + n // 2}/rank {n}/Process" for n in range(4)]
    assert max(starts) < min(ends)  # the nodes' own clocks are 1,000 s apart

    shown = shell.run(RIGS / "perfetto/screenshot", shell.only_run.trace, "ui.png").stdout
    places = [shown.index(name) for name in ("node1", "rank 0", "rank 1", "node2", "rank 3")]
    assert places == sorted(places)
