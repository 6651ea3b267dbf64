"""MPI calls as regions."""

import numpy as np

from distprof.contract.records import Role
from distprof.export.rocpd.database import Database
from distprof.model import words
from distprof.model.timeline import Timeline


def write(database: Database, timeline: Timeline, owners: list[tuple[int, int, int]]) -> None:
    """`owners` has the row ids of each lane's node, process and thread."""
    whole = ~timeline.events["is_part"]
    if not (count := int(whole.sum())):
        return
    events = {name: column[whole] for name, column in timeline.events.items()}
    names, indices = timeline.names()
    ids = database.add_many("event", count, category_id=database.string("mpi"))
    nid, pid, tid = np.array(owners)[events["lane"]].T
    database.add_many(
        "region",
        count,
        nid=nid,
        pid=pid,
        tid=tid,
        start=events["start"],
        end=events["end"],
        name_id=np.array(list(map(database.string, names)))[indices[whole]],
        event_id=ids,
    )
    is_call, is_message = events["role"] != Role.FOLD, events["role"] < Role.COLLECTIVE
    distinct, which = np.unique(events["comm"], return_inverse=True)
    communicators = np.array(list(map(words.communicator, distinct.tolist())), object)[which]
    arguments = (
        ("peer", "int", events["peer"], is_call & (events["peer"] >= 0)),
        ("tag", "int", events["tag"], is_message & (events["tag"] >= 0)),
        ("bytes", "size_t", events["bytes"], is_call & (events["bytes"] > 0)),
        ("communicator", "MPI_Comm", communicators, events["comm"] != 0),
    )
    for position, (name, kind, values, has) in enumerate(arguments):
        database.add_many(
            "arg",
            int(has.sum()),
            event_id=ids[has],
            position=position,
            type=kind,
            name=name,
            value=values[has],
        )
