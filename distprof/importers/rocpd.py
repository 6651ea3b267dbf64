"""rocpd databases, through their views."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from distprof.importers.process import Process, kernel_name


def read(path: Path) -> Iterator[Process]:
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as database:
        database.execute("PRAGMA trusted_schema = OFF")
        tags = dict(database.execute("SELECT tag, value FROM rocpd_metadata"))
        if (version := tags["schema_version"]).partition(".")[0] != "3":
            raise ValueError(f"its schema is {version}, and distprof reads 3; export it as JSON")
        processes = {}
        for nid, host, pid, command, extra, *span in database.execute(
            """SELECT nid, hostname, pid, command, p.extdata, init, fini
            FROM rocpd_info_process p JOIN rocpd_info_node n ON n.id = nid"""
        ):
            rank, words = json.loads(extra).get("rank"), (command or "").split()
            processes[nid, pid] = Process(
                path, host or "", pid, rank, words, list(filter(None, span))
            )
        _fill(database, processes)
    yield from (process for process in processes.values() if process.rows or process.regions)


def _fill(database: sqlite3.Connection, processes: dict[tuple[int, int], Process]) -> None:
    agents = "SELECT nid, absolute_index, name, product_name, extdata FROM rocpd_info_agent"
    for nid, index, name, model, extra in database.execute(f"{agents} WHERE type = 'GPU'"):
        for process in (each for (node, _), each in processes.items() if node == nid):
            process.add_agent(index, json.loads(extra) | {"name": name, "product_name": model})

    rows = {}
    for nid, pid, number, start, end, name, device, queue, thread, *sizes in database.execute(
        """SELECT nid, pid, dispatch_id, start, "end", name, agent_abs_index, queue_id, tid,
        grid_x, grid_y, grid_z, workgroup_x, workgroup_y, workgroup_z FROM kernels"""
    ):
        process = processes[nid, pid]
        rows[nid, pid, number, start] = len(process.rows)
        name = process.name(kernel_name(name))
        process.rows.append((start, end, name, device, 0, queue, thread, number, 0, *sizes))
    for nid, pid, number, start, counter, value in database.execute(
        "SELECT nid, pid, dispatch_id, start, counter_name, value FROM counters_collection"
    ):
        processes[nid, pid].count(rows[nid, pid, number, start], counter, float(value))
    for nid, pid, *copy in database.execute(
        """SELECT nid, pid, name, start, "end", CASE dst_agent_type WHEN 'GPU'
        THEN dst_agent_abs_index ELSE src_agent_abs_index END, size FROM memory_copies"""
    ):
        processes[nid, pid].add_copy(*copy)
    for nid, pid, start, end, name, extra, thread in database.execute(
        """SELECT nid, pid, start, "end", name, extdata, tid FROM regions
        WHERE category LIKE 'MARKER%'"""
    ):
        process = processes[nid, pid]
        process.regions.append(
            (start, end, process.name(json.loads(extra).get("message", name)), thread)
        )
