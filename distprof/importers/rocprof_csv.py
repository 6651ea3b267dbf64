"""rocprofv3's CSV files, and the merged ones of rocprof-compute."""

import csv
import re
from pathlib import Path
from typing import ClassVar

from distprof.importers.process import Process, kernel_name, open_text

_COUNTER_COLUMN = re.compile(
    r"(?!GPU_ID|SGPR)[A-Z][A-Z0-9]*_\w*[A-Z0-9](_sum|_avr|_max|_min)?(\[\d+\])?(_\d+)?"
)
_NOT_COUNTERS = re.compile(r".*(_ID|_Id|VGPR)$")
_Row = dict[str, str]

csv.field_size_limit(1 << 20)  # templates make long kernel names


def owner(path: Path) -> Path:
    """Equal for the files of one process."""
    kinds = (
        "agent_info",
        "counter_collection",
        "kernel_trace",
        "memory_copy_trace",
        "marker_api_trace",
        "rccl",
    )
    prefix = re.split("|".join(kinds), path.name)[0]
    return path.with_name(f"{prefix}~")


class Reader:
    def __init__(self, source: Path) -> None:
        self._process = Process(source)
        self._rows: dict[tuple[int, ...], int] = {}
        self._passes: dict[tuple[int, str], str] = {}  # where each counter's value came from

    def process(self) -> Process:
        return self._process

    def add(self, path: Path) -> None:
        with open_text(path) as file:
            header = next((line for line in file if line.strip()), "")
            delimiter = max(",;\t", key=header.count)
            titles = [
                title.strip() for title in next(csv.reader([header], delimiter=delimiter), [])
            ]
            keys, lines = [title.lower() for title in titles], csv.reader(file, delimiter=delimiter)
            if not (handler := next((h for key, h in self._HANDLERS.items() if key in keys), None)):
                raise ValueError("it is not JSON, rocpd or a CSV file with rocprofv3's columns")
            self._wide = [
                t for t in titles if _COUNTER_COLUMN.fullmatch(t) and not _NOT_COUNTERS.match(t)
            ]
            for cells in filter(any, lines):
                try:
                    if len(cells) != len(keys):
                        raise ValueError(f"it has {len(cells)} fields of {len(keys)}")
                    handler(self, dict(zip(keys, cells, strict=True)))
                except ValueError as error:
                    raise ValueError(f"line {lines.line_num + 1}: {error}") from None

    def _agent(self, row: _Row) -> None:
        if row["agent_type"] == "GPU":
            self._process.add_agent(_integer(row["logical_node_id"]), row)

    def _dispatch(self, row: _Row) -> None:
        process, (start, end) = self._process, _times(row)
        number, is_merged = _integer(row["dispatch_id"]), "gpu_id" in row
        # rocprof-compute runs the program again for each pass, so its times differ.
        key = (number,) if is_merged else (number, start)
        if key not in self._rows:
            self._rows[key] = len(process.rows)
            process.pid = _integer(row.get("process_id", "")) or process.pid
            sizes = (
                _integer(row.get(f"{size}_{axis}") or (row.get(size, "") if axis == "x" else "1"))
                for size in ("grid_size", "workgroup_size")
                for axis in "xyz"
            )
            name = process.name(kernel_name(row["kernel_name"]))
            device = _integer(row["gpu_id" if is_merged else "agent_id"])
            queue, thread = (_integer(row.get(column, "")) for column in ("queue_id", "thread_id"))
            process.rows.append((start, end, name, device, 0, queue, thread, number, 0, *sizes))
        values = {title: row[title.lower()] for title in self._wide}
        if "counter_name" in row:
            values[row["counter_name"]] = row["counter_value"]
        for counter, text in values.items():
            first_pass = self._passes.setdefault((self._rows[key], counter), row["start_timestamp"])
            if text.strip() and first_pass == row["start_timestamp"]:
                process.count(self._rows[key], counter, float(text))

    def _copy(self, row: _Row) -> None:
        side = "source" if row["direction"].endswith("TO_HOST") else "destination"
        self._process.add_copy(row["direction"], *_times(row), _integer(row[f"{side}_agent_id"]))

    def _range(self, row: _Row) -> None:
        process = self._process
        process.pid = _integer(row["process_id"])
        process.regions.append(
            (*_times(row), process.name(row["function"]), _integer(row["thread_id"]))
        )

    _HANDLERS: ClassVar = {
        "agent_type": _agent,
        "kernel_name": _dispatch,
        "direction": _copy,
        "function": _range,
    }


def _times(row: _Row) -> tuple[int, int]:
    return _integer(row["start_timestamp"]), _integer(row["end_timestamp"])


def _integer(text: str) -> int:
    digits = text.strip().removeprefix("Agent ").removesuffix(".0")
    if re.fullmatch(r"\d[.,]?\d*E\+\d+", digits, re.IGNORECASE):
        raise ValueError(f"a spreadsheet has rounded a number to {text}; import the original file")
    return int(digits or 0)
