"""A job as rocpd rows. Each node has one more process, distprof, which owns its agents."""

import re
import shlex
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

from distprof.analysis.study import Study
from distprof.contract.host import digest
from distprof.export.rocpd import mpi, names
from distprof.export.rocpd.database import Database
from distprof.model import timeline
from distprof.model.counters import Counter
from distprof.model.job import Gpu, Job, Node, Rank


class Owner(NamedTuple):
    """Row ids, as rocpd calls them."""

    nid: int
    pid: int
    tid: int


def write(study: Study, path: Path) -> None:
    job = study.job
    try:
        database = Database(path, f"{job.id} {job.start}")
        owners = {rank: owner for node in job.nodes for rank, owner in _node(database, job, node)}
        calls = timeline.build(job)
        lanes = [_thread(database, owners[rank.number], rank, t.tid) for rank, t in calls.lanes]
        mpi.write(database, calls, lanes)
        database.close()
    except sqlite3.OperationalError as error:  # a full disk, for one
        raise OSError(0, str(error)) from None


def _node(database: Database, job: Job, node: Node) -> list[tuple[int, Owner]]:
    system, _, release = node.info.get("kernel", "").partition(" ")
    identity = digest(job.id, node.name)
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
    cpus = [_agent(database, sampler, 0, **agent) for agent in node.agents]
    host = cpus[0] if cpus else None
    for counter in node.counters:
        _host_series(database, sampler, host, "node", counter)
    for gpu in node.gpus:
        _gpu(database, sampler, len(cpus), gpu)
    return [(rank.number, _rank(database, nid, host, rank)) for rank in node.ranks]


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


def _gpu(database: Database, owner: Owner, first: int, gpu: Gpu) -> None:
    agent = _agent(database, owner, first, type="GPU", index=gpu.index, pci=gpu.pci, **gpu.info)
    for name, counter in gpu.counters.items():
        _series(database, owner, agent, "GPU", names.of_gpu(name), counter)


def _rank(database: Database, nid: int, host: int | None, rank: Rank) -> Owner:
    about = {"rank": rank.number, "gpus": rank.binding.gpus}
    command = shlex.join(rank.command)
    owner = _process(
        database, nid, rank.pid, command, rank, environment=rank.environment, extdata=about
    )
    for counter in rank.counters:
        _host_series(database, owner, host, "process", counter)
    return owner


def _thread(database: Database, main: Owner, rank: Rank, tid: int) -> tuple[int, int, int]:
    if tid == rank.pid:
        return main
    return main._replace(tid=database.add("info_thread", nid=main.nid, pid=main.pid, tid=tid))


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
