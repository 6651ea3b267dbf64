"""Dispatches, their counters, and regions."""

from collections.abc import Callable

import numpy as np

from distprof.capture.columns import Column, Columns
from distprof.capture.dispatches import COUNTER
from distprof.export.rocpd.database import Database


def _ids(column: Column, add: Callable[[int], int]) -> Column:
    """Adds one row for each distinct value."""
    distinct, which = np.unique(column, return_inverse=True)
    return np.take(np.array([add(value) for value in distinct.tolist()], np.int64), which)


def write_dispatches(
    database: Database,
    owner: dict[str, int],
    thread_id: Callable[[int], int],
    agents: tuple[int, int],
    names: list[str],
    events: Columns,
) -> None:
    """`agents` are the GPU and its host."""
    gpu, host = agents
    copies = {name: column[events["is_copy"] != 0] for name, column in events.items()}
    is_inward = np.take([not name.endswith("to host") for name in names], copies["name"])
    is_from_host = np.take(["host to" in name for name in names], copies["name"])
    database.add_many(
        "memory_copy",
        len(copies["start"]),
        **owner,
        **_named_spans(database, thread_id, names, copies, "MEMORY_COPY"),
        dst_agent_id=np.where(is_inward, gpu, host),
        src_agent_id=np.where(is_from_host, host, gpu),
        size=copies["bytes"],
    )

    kernels = {name: column[events["is_copy"] == 0] for name, column in events.items()}
    count, code = len(kernels["start"]), database.add("info_code_object", **owner, agent_id=gpu)
    ids = database.add_many("event", count, category_id=database.string("KERNEL_DISPATCH"))

    def add_symbol(name: int) -> int:
        titles = {"kernel_name": names[name], "display_name": names[name]}
        return database.add("info_kernel_symbol", **owner, code_object_id=code, **titles)

    sizes = {
        f"{ours}_size_{a}": kernels[f"{own}_{a}"]
        for ours, own in (("grid", "grid"), ("workgroup", "group"))
        for a in "xyz"
    }
    database.add_many(
        "kernel_dispatch",
        count,
        **owner,
        tid=_ids(kernels["thread"], thread_id),
        agent_id=gpu,
        kernel_id=_ids(kernels["name"], add_symbol),
        dispatch_id=kernels["number"],
        queue_id=_ids(
            kernels["queue"], lambda n: database.add("info_queue", **owner, name=f"Queue {n}")
        ),
        stream_id=database.add("info_stream", **owner, name="Stream 0"),
        start=kernels["start"],
        end=kernels["end"],
        region_name_id=database.string(""),
        event_id=ids,
        **sizes,
    )
    for name, column in (
        (n[1:], c.view(np.float64)) for n, c in kernels.items() if n[0] == COUNTER
    ):
        pmc = database.add(
            "info_pmc", **owner, agent_id=gpu, target_arch="GPU", name=name, symbol=name
        )
        known = ~np.isnan(column)
        database.add_many(
            "pmc_event", int(known.sum()), event_id=ids[known], pmc_id=pmc, value=column[known]
        )


def write_regions(
    database: Database,
    owner: dict[str, int],
    thread_id: Callable[[int], int],
    names: list[str],
    events: Columns,
) -> None:
    spans = _named_spans(database, thread_id, names, events, "MARKER_CORE_RANGE_API")
    database.add_many("region", len(events["start"]), **owner, **spans)


def _named_spans(
    database: Database,
    thread_id: Callable[[int], int],
    names: list[str],
    events: Columns,
    category: str,
) -> Columns:
    """The columns that copies and regions share. Adds the event of each."""
    return {
        "tid": _ids(events["thread"], thread_id),
        "start": events["start"],
        "end": events["end"],
        "name_id": _ids(events["name"], lambda name: database.string(names[name])),
        "event_id": database.add_many(
            "event", len(events["start"]), category_id=database.string(category)
        ),
    }
