"""Benchmark results as JSON, Markdown tables and a plot."""

import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy import MARGIN
from benchmarks.contestants import FLOORS, OURS
from benchmarks.measure import Case
from benchmarks.timing import Ratio

Row = dict[str, Any]


def machine(device: str = "cpu") -> str:
    """What the figures were measured on."""
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    parts = [f"{model[1] if model else platform.machine()} with {os.cpu_count()} cores"]
    if device != "cpu":
        parts.append(torch.cuda.get_device_name(device))
    return ", ".join([*parts, f"torch {torch.__version__}", f"Python {platform.python_version()}"])


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose columns line up in a terminal too."""
    cells = [list(header), *map(list, rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def save(folder: Path, name: str, data: Any, text: str) -> None:
    """Write ``name``.json and ``name``.md. A run that is cut short leaves the last whole pair."""
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, content in ((".json", json.dumps(data, indent=1)), (".md", text)):
        partial = folder / f"{name}.partial"
        partial.write_text(content + "\n", encoding="utf-8")
        partial.replace(folder / (name + suffix))


def _number(key: str, scale: float, digits: int) -> Callable[[Row], str]:
    return lambda row: f"{row[key] * scale:.{digits}f}" if row.get(key) is not None else ""


_MEASURES: dict[str, Callable[[Row], str]] = {
    "Median, ms": _number("median", 1e3, 2),
    f"Times faster that {OURS} is, with the quartiles over rounds": lambda row: (
        str(Ratio(**row["our_speedup"])) if "our_speedup" in row else ""
    ),
    "Median token after the first, ms": _number("token", 1e3, 2),
    "p99, ms": _number("p99", 1e3, 2),
    "Error against float64, %": _number("float64_error", 100, 3),
    "Peak GPU memory reserved, with the weights, MB": _number("reserved_mb", 1, 0),
    "First call from an empty cache, s": _number("first_call", 1, 1),
    "Peak memory while running, MB": _number("running_mb", 1, 0),
    "Peak memory while compiling, MB": _number("compiling_mb", 1, 0),
}


def tables(results: dict[str, Any]) -> str:
    """One table per measure, with a row per case, and then everything that went wrong."""
    cases = {str(Case(**each["case"])): each for each in results["cases"]}
    names = _names(results)
    parts = [results["machine"]]
    for title, cell in _MEASURES.items():
        rows = [
            [label, *(cell(case["contestants"].get(name, {})) for name in names)]
            for label, case in cases.items()
        ]
        if rows := [row for row in rows if any(row[1:])]:
            parts += [f"### {title}", markdown(["", *names], rows)]
    remarks = [f"- {label}: {note}" for label, case in cases.items() for note in _remarks(case)]
    return "\n\n".join([*parts, "\n".join(remarks)]).strip()


def _remarks(case: Row) -> Iterable[str]:
    yield from case.get("notes", ())
    yield from (case[key] for key in ("error", "unsupported") if key in case)
    for name, row in case["contestants"].items():
        if "error" in row:
            yield f"{name} failed: {row['error']}"
        if row.get("matches") is False and "float64_error" in row:
            yield f"{name} DIFFERS from float64 by over {MARGIN:g} times as much as eager"
        elif row.get("matches") is False:
            yield f"{name} DIFFERS from eager by {row['difference']:.1e}"
        if name not in (*FLOORS, "eager") and "unchecked" in row:
            yield f"{name} was not compared with eager: {row['unchecked']}"
        if "stats" in row and (row["stats"]["fallbacks"] or not row["stats"]["replays"]):
            yield f"{name} did not replay every call: {row['stats']}"


def _names(results: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for case in results["cases"] for name in case["contestants"]))


def plot(results: dict[str, Any], path: Path) -> None:
    """Bars of each contestant's speed over eager's."""
    from matplotlib.figure import Figure

    cases, names = results["cases"], [name for name in _names(results) if name != "eager"]
    figure = Figure(figsize=(9, 1.5 + 0.17 * len(cases) * (len(names) + 1)), layout="constrained")
    axes = figure.subplots()
    for column, name in enumerate(names):
        for index, case in enumerate(cases):
            if ratio := case["contestants"].get(name, {}).get("over_eager"):
                place = index + (column - (len(names) - 1) / 2) / (len(names) + 1)
                colour = "black" if name == OURS else f"C{column}"
                bar = axes.barh(place, ratio["median"], 1 / (len(names) + 1), color=colour)
                axes.bar_label(bar, [f"{name} {ratio['median']:.2f}×"], padding=3, fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(cases)), [str(Case(**case["case"])) for case in cases])
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xlabel("times eager's speed")
    axes.set_title(results["machine"], fontsize=9)
    figure.savefig(path, dpi=130)
