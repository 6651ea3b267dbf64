"""A job as rocpd rows. Each node has one more process, distprof, which owns its agents."""

import re
import shlex
import sqlite3
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from distprof.capture.run_folder import drafting
from distprof.contract.host import digest
from distprof.export.rocpd import mpi, named, names
from distprof.export.rocpd.database import Database
from distprof.export.selection import Selection
from distprof.model.counters import Counter
from distprof.model.job import Node, Rank


class Owner(NamedTuple):
    """Row ids, as rocpd calls them."""

    nid: int
    pid: int
    tid: int


def write(selection: Selection, path: Path) -> None:
    try:
        with drafting(path) as draft:
            database = Database(draft, f"{selection.job.id} {selection.job.start}")
            for node in selection.nodes:
                _node(database, selection, node)
            database.close()
    except sqlite3.OperationalError as error:  # a full disk, for one
        raise OSError(0, str(error)) from None


def _node(database: Database, selection: Selection, node: Node) -> None:
    system, _, release = node.info.get("kernel", "").partition(" ")
    identity = digest(selection.job.id, node.name)
    nid = database.add(
        "info_node",
        hash=int(identity, 16) >> 1,
        machine_id=identity,
        system_name=system,
        hostname=node.name,
        release=release,
        hardware_name=node.info.get("architecture"),
    )
    sampler = _process(database, nid, 0, "distprof", node)
    described = node.agents or [{"type": "CPU", "index": 0, "model": None}]
    cpus = [_agent(database, sampler, 0, **agent) for agent in described]
    for counter in node.counters:
        _host_series(database, sampler, cpus[0], "node", selection.counter(counter))
    agents = {}
    for gpu in node.gpus:
        about = {"type": "GPU", "index": gpu.index, "pci": gpu.pci, **gpu.info}
        agent = agents[gpu.pci] = _agent(database, sampler, len(cpus), **about)
        for name, counter in gpu.counters.items():
            _series(database, sampler, agent, "GPU", names.of_gpu(name), selection.counter(counter))
    for rank in (rank for rank in node.ranks if rank.number in selection.full):
        _rank(database, selection, nid, cpus[0], agents, rank)


def _process(
    database: Database, nid: int, pid: int, command: str, span: Node | Rank, **more: object
) -> Owner:
    times = {"start": span.start, "end": span.end}
    more |= {"command": command, "init": span.start, "fini": span.end}
    process = database.add("info_process", nid=nid, pid=pid, **times, **more)
    return Owner(nid, process, database.add("info_thread", nid=nid, pid=process, tid=pid, **times))


def _agent(database: Database, owner: Owner, first: int, /, **agent: Any) -> int:
    return database.add(
        "info_agent",
        nid=owner.nid,
        pid=owner.pid,
        type=agent["type"],
        absolute_index=first + agent["index"],
        logical_index=first + agent["index"],
        type_index=agent["index"],
        uuid=int(digest(agent.get("uuid"), agent["index"], owner.nid), 16) >> 1,
        name=agent.get("architecture") or agent["model"],
        model_name=agent["model"],
        vendor_name=agent.get("vendor", "CPU"),
        product_name=agent["model"],
        extdata=agent,
    )


def _rank(
    database: Database,
    selection: Selection,
    nid: int,
    host: int,
    agents: dict[str, int],
    rank: Rank,
) -> None:
    about = {"rank": rank.number, "gpus": rank.binding.gpus}
    command = shlex.join(rank.command)
    main = _process(
        database, nid, rank.pid, command, rank, environment=rank.environment, extdata=about
    )
    owner = {"nid": nid, "pid": main.pid}

    @cache
    def thread_id(tid: int) -> int:
        return main.tid if tid in (0, rank.pid) else database.add("info_thread", **owner, tid=tid)

    for counter in rank.counters:
        _host_series(database, main, host, "process", selection.counter(counter))
    calls = selection.calls([rank])
    mpi.write(database, calls, [(nid, main.pid, thread_id(t.tid)) for _, t in calls.lanes])
    for process in rank.regions:
        if events := selection.named_events(process):
            named.write_regions(database, owner, thread_id, process.names, events)
    for process in rank.dispatches:
        events = selection.named_events(process)
        for number, device in process.devices.items() if events else ():
            assert events
            own = {name: column[events["device"] == number] for name, column in events.items()}
            named.write_dispatches(
                database, owner, thread_id, (agents[device["pci"]], host), process.names, own
            )


def _host_series(
    database: Database, owner: Owner, agent: int | None, scope: str, counter: Counter
) -> None:
    name = "_".join([scope, *re.findall(r"\w+", counter.name.lower().replace("/", ""))])
    _series(database, owner, agent, "CPU", names.Pmc(name, counter.name, counter.unit), counter)


def _series(
    database: Database, owner: Owner, agent: int | None, arch: str, pmc: names.Pmc, counter: Counter
) -> None:
    """Each value has an event of its own, so samples join values on event_id alone."""
    pmc_id = database.add(
        "info_pmc",
        nid=owner.nid,
        pid=owner.pid,
        agent_id=agent,
        target_arch=arch,
        name=pmc.name,
        symbol=pmc.symbol,
        description=counter.name,
        component="rocm" if arch == "GPU" else "distprof",
        units=pmc.units,
        value_type=pmc.value_type,
        is_constant=0,
        is_derived=0,
    )
    track = database.add("track", **owner._asdict(), name_id=database.string(pmc.name))
    count, category = len(counter.times), database.string("amd_smi" if arch == "GPU" else "host")
    values = (counter.readings if pmc.value_type == "ACCUM" else counter.values) * pmc.scale
    events = database.add_many("event", count, category_id=category)
    database.add_many("sample", count, track_id=track, timestamp=counter.times, event_id=events)
    database.add_many("pmc_event", count, event_id=events, pmc_id=pmc_id, value=values)
