"""rocprofv3's JSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distprof.importers.process import MAX_BYTES, Process, kernel_name, open_text

_GPU = 2


def read(path: Path) -> Iterator[Process]:
    with open_text(path) as file:
        parts: list[str] = []
        while (part := file.read(1 << 26)) and len(parts) << 26 < MAX_BYTES:
            parts.append(part)
    if part:
        raise ValueError(f"it is over {MAX_BYTES >> 30} GiB; have rocprofv3 write rocpd or CSV")
    for tool in json.loads("".join(parts))["rocprofiler-sdk-tool"]:
        yield _process(path, tool)


def _process(path: Path, tool: Any) -> Process:
    about, records = tool["metadata"], tool["buffer_records"]
    process = Process(path, str(about.get("node", {}).get("hostname", "")), int(about["pid"]))
    process.command = list(map(str, about.get("command", [])))
    process.span = [int(about[key]) for key in ("init_time", "fini_time") if about.get(key)]
    for agent in tool["agents"]:
        if agent["type"] == _GPU:
            process.add_agent(agent["id"]["handle"], agent)
    symbols = {
        each["kernel_id"]: kernel_name(each.get("formatted_kernel_name") or each["kernel_name"])
        for each in tool["kernel_symbols"]
    }

    rows = {}

    def add(record: Any, thread: int) -> int:
        info = record["dispatch_info"]
        if info["dispatch_id"] not in rows:
            rows[info["dispatch_id"]] = len(process.rows)
            process.rows.append(
                (
                    *(record["start_timestamp"], record["end_timestamp"]),
                    process.name(symbols.get(info["kernel_id"]) or f"kernel {info['kernel_id']}"),
                    *(info["agent_id"]["handle"], 0, info["queue_id"]["handle"], thread),
                    *(info["dispatch_id"], 0),
                    *(
                        info[size][axis]
                        for size in ("grid_size", "workgroup_size")
                        for axis in "xyz"
                    ),
                )
            )
        return rows[info["dispatch_id"]]

    for record in records.get("kernel_dispatch", []):
        add(record, record["thread_id"])
    counters = {counter["id"]["handle"]: counter["name"] for counter in tool.get("counters", [])}
    for record in tool.get("callback_records", {}).get("counter_collection", []):
        row = add(record["dispatch_data"], record["thread_id"])
        for reading in record["records"]:
            process.count(row, counters[reading["counter_id"]["handle"]], float(reading["value"]))

    strings = tool.get("strings", {})
    for copy in records.get("memory_copy", []):
        direction = strings["buffer_records"][copy["kind"]]["operations"][copy["operation"]]
        target, source = copy["dst_agent_id"]["handle"], copy["src_agent_id"]["handle"]
        times = copy["start_timestamp"], copy["end_timestamp"]
        process.add_copy(
            direction, *times, target if target in process.devices else source, copy.get("bytes", 0)
        )
    messages = {each["key"]: each["value"] for each in strings.get("marker_api", [])}
    for mark in records.get("marker_api", []):
        if text := messages.get(mark["correlation_id"]["internal"]):
            times = mark["start_timestamp"], mark["end_timestamp"]
            process.regions.append((*times, process.name(text), mark["thread_id"]))
    return process
