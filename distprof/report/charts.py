"""The page's charts, as Plotly figures. Each has a bounded size, whatever the job's."""

import html
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distprof.analysis import resources, series
from distprof.analysis.study import Study
from distprof.capture import gpu_series
from distprof.contract.errors import printable
from distprof.model.counters import Counter, Times

_ROWS, _COLUMNS, _LINES, _MATRIX = 256, 240, 8, 128
_BLUE, _ORANGE, _RED, _PURPLE, _GREY = "#2563a8", "#e8883a", "#c43d3d", "#8a63b8", "#b8c0cc"


class Chart(NamedTuple):
    title: str
    caption: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]


def all_of(study: Study) -> Iterator[Chart]:
    job = study.job
    if not job.ranks:
        return
    bins = int(np.clip(study.runtime_s * 10, 8, _COLUMNS))
    borders = series.edges(study.window, bins)
    seconds = _numbers((borders[1:] + borders[:-1] - 2 * job.start) / 2e9, 3)
    if len(study.traced):
        shares = study.useful_shares(borders)
        yield _heat_map(
            study,
            seconds,
            100 * shares,
            "Useful time",
            "Dark ranks work while light ones wait in MPI.",
        )
        yield _split(study)
        yield _efficiency(shares[study.traced], seconds)
        yield from _matrix(study)
    else:
        cpu = np.array([series.means(series.named(r.counters, "CPU"), borders) for r in job.ranks])
        yield _heat_map(study, seconds, cpu, "CPU", "100% is one core.")

    gpus = {f"{node.name} GPU {gpu.index}": gpu for node in job.nodes for gpu in node.gpus}
    memory = {f"rank {rank.number}": series.named(rank.counters, "RSS") for rank in job.ranks}
    yield from _lines("Memory", "MiB", 2**-20, memory, borders, seconds)
    for title, name, unit, scale in (
        ("GPU busy", gpu_series.GFX_BUSY, "%", 1),
        ("GPU memory", gpu_series.MEMORY, "GiB", 2**-30),
        ("GPU power", gpu_series.POWER, "W", 1),
    ):
        counters = {label: gpu.counters.get(name) for label, gpu in gpus.items()}
        yield from _lines(title, unit, scale, counters, borders, seconds)
    yield from _energy(study)


def _numbers(values: NDArray[Any], digits: int) -> Any:
    rounded = (
        np.round(values, digits).astype(object)
        if digits
        else np.nan_to_num(values).round().astype(int).astype(object)
    )
    rounded[np.isnan(values)] = None
    return rounded.tolist()


def _label(text: str) -> str:
    return html.escape(printable(text), quote=False)  # Plotly acts on some tags


def _axes(x: str, y: str, **more: Any) -> dict[str, Any]:
    axes = {"xaxis": {"title": {"text": x}}, "yaxis": {"title": {"text": y}}}
    return axes | {
        name: axes.get(name, {}) | value if isinstance(value, dict) else value
        for name, value in more.items()
    }


def _groups(study: Study) -> tuple[NDArray[np.intp], list[int], str]:
    """Where each row's ranks begin, the first one's number, and a note if there are several."""
    step = -(-len(study.job.ranks) // _ROWS)
    starts = np.arange(0, len(study.job.ranks), step)
    note = f" Each stands for the busiest of {step} ranks." if step > 1 else ""
    return starts, [study.job.ranks[start].number for start in starts], note


def _whole_ticks(count: int) -> dict[str, Any]:
    return {"dtick": 1} if count <= 16 else {}


def _heat_map(study: Study, seconds: Any, values: NDArray[Any], title: str, caption: str) -> Chart:
    starts, numbers, note = _groups(study)
    trace = {
        "type": "heatmap",
        "x": seconds,
        "y": numbers,
        "z": _numbers(np.fmax.reduceat(values, starts), 0),
        "zmin": 0,
        "zmax": max(100, float(np.nan_to_num(values).max())),
        "colorscale": [[0, "#f6f1e7"], [0.6, "#7fb0d9"], [1, "#163f73"]],
        "colorbar": {"ticksuffix": "%", "thickness": 12, "outlinewidth": 0},
        "hovertemplate": "rank %{y}, %{x} s: %{z}%<extra></extra>",
    }
    layout = _axes("seconds", "rank", yaxis={"autorange": "reversed", **_whole_ticks(len(starts))})
    return Chart(
        f"{title}, by rank and time",
        caption + note,
        [trace],
        layout | {"height": int(np.clip(100 + 24 * len(starts), 220, 560))},
    )


def _split(study: Study) -> Chart:
    starts, numbers, note = _groups(study)
    useful = study.useful_s
    shown = [
        start + int(part.argmax())
        for start, part in zip(starts, np.split(useful, starts[1:]), strict=True)
    ]
    waited = study.waits.waited / 1e9
    useful = np.minimum(useful, study.runtime_s - waited.sum(axis=0))
    parts = {
        "useful": (useful, _BLUE),
        "late sender": (waited[0], _ORANGE),
        "late receiver": (waited[1], _PURPLE),
        "at collectives": (waited[2], _RED),
        "other MPI": (study.runtime_s - useful - waited.sum(axis=0), _GREY),
    }
    data = [
        {
            "type": "bar",
            "name": name,
            "x": numbers,
            "y": _numbers(values[shown], 4),
            "marker": {"color": colour},
        }
        for name, (values, colour) in parts.items()
    ]
    layout = _axes(
        "rank",
        "seconds",
        barmode="stack",
        bargap=0.15 * (len(starts) < 64),
        xaxis=_whole_ticks(len(starts)),
    )
    return Chart(
        "Where each rank's time went", f"From MPI_Init to MPI_Finalize.{note}", data, layout
    )


def _efficiency(shares: NDArray[Any], seconds: Any) -> Chart:
    mean, most = shares.mean(axis=0), shares.max(axis=0)
    lines = {
        "parallel": mean,
        "load balance": mean / np.where(most, most, np.nan),
        "communication": most,
    }
    data = [
        {
            "name": name,
            "x": seconds,
            "y": _numbers(100 * values, 1),
            "mode": "lines",
            "line": {"color": colour},
        }
        for (name, values), colour in zip(lines.items(), (_BLUE, _ORANGE, _GREY), strict=True)
    ]
    caption = "Parallel efficiency is load balance times communication efficiency."
    return Chart(
        "Efficiency over time", caption, data, _axes("seconds", "%", yaxis={"range": [0, 102]})
    )


def _matrix(study: Study) -> Iterator[Chart]:
    cells, step = resources.matrix(study.job, _MATRIX)
    if cells.any():
        trace = {
            "type": "heatmap",
            "z": _numbers(np.where(cells, cells, np.nan), 0),
            "dx": step,
            "dy": step,
            "zmin": 0,
            "zmax": float(cells.max()),
            "colorscale": [[0, "#fbe3cc"], [1, "#9c3d0c"]],
            "colorbar": {
                "tickformat": ".2s",
                "ticksuffix": "B",
                "thickness": 12,
                "outlinewidth": 0,
            },
            "hovertemplate": "%{y} to %{x}: %{z:.3s}B<extra></extra>",
        }
        plain = {"showgrid": False, "zeroline": False, **_whole_ticks(len(cells))}
        layout = _axes("receiver", "sender", xaxis=plain, yaxis={"autorange": "reversed", **plain})
        note = f", in groups of {step} ranks" if step > 1 else ""
        yield Chart("Communication matrix", f"Point-to-point bytes{note}.", [trace], layout)


def _lines(
    title: str,
    unit: str,
    scale: float,
    counters: dict[str, Counter | None],
    borders: Times,
    seconds: Any,
) -> Iterator[Chart]:
    rows = {label: series.means(c, borders) * scale for label, c in counters.items() if c}
    if not (rows := {label: row for label, row in rows.items() if not np.isnan(row).all()}):
        return
    caption = ""
    if len(rows) > _LINES:
        ordered = sorted(rows, key=lambda label: np.nanmean(rows[label]))
        caption = f"The highest, middle and lowest of {len(rows):,}."
        rows = {
            label: rows[label]
            for label in (*ordered[:-4:-1], ordered[len(ordered) // 2], *ordered[1::-1])
        }
    data = [
        {"name": _label(label), "x": seconds, "y": _numbers(row, 4), "mode": "lines"}
        for label, row in rows.items()
    ]
    yield Chart(
        title, caption, data, _axes("seconds", unit, yaxis={"rangemode": "tozero"}, showlegend=True)
    )


def _energy(study: Study) -> Iterator[Chart]:
    joules = {node.name: j for node in study.job.nodes if (j := resources.node_energy_j(node))}
    if joules:
        names = sorted(joules, key=joules.__getitem__, reverse=True)[:_ROWS]
        trace = {
            "type": "bar",
            "x": list(map(_label, names)),
            "y": [joules[n] / 1e3 for n in names],
            "marker": {"color": _BLUE},
        }
        yield Chart(
            "Energy by node",
            "Of the parts that have a meter.",
            [trace],
            _axes("", "kJ", xaxis={"type": "category"}),
        )
