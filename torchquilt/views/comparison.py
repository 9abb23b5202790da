"""The table and the plot that ``tq.compare`` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from torchquilt.views.document import Grid, Page, Paragraph, escaped
from torchquilt.views.picture import PAPER, svg
from torchquilt.views.records import Records
from torchquilt.views.wording import clipped, counted, duration, printable, size

EAGER = "eager"
_NAMES, _BAR, _PANEL, _ROW, _TOP = 150, 130, 215, 24, 30
_RIGHT, _WRONG, _EAGER = "#4c8dda", "#e08600", "#888"


class ComparisonRow(TypedDict):
    stack: str
    first_seconds: float
    seconds: float
    low_seconds: float
    high_seconds: float
    bytes: int
    error: float


class Comparison(Records):
    """A row for eager, then one for each stack of passes.

    A record has ``stack``, ``first_seconds``, ``seconds`` (the median of steady calls),
    ``low_seconds`` and ``high_seconds`` (their quartiles), ``bytes`` (the most that a call
    allocates, with its captures and derived weights) and ``error`` (as ``tq.verify`` gives it).
    """

    def __init__(self, rows: Sequence[ComparisonRow], tolerance: float) -> None:
        self._rows, self._tolerance = rows, tolerance

    def to_records(self) -> list[dict[str, Any]]:
        """A dict per row, for ``pandas.DataFrame``."""
        return list(map(dict, self._rows))

    def to_svg(self) -> str:
        """The plot, as an SVG file for light and dark themes."""
        return _Plot(self._rows, self._tolerance).svg(PAPER)

    def _page(self) -> Page:
        eager = self._rows[0]["seconds"]
        cells = [
            [
                row["stack"],
                duration(row["first_seconds"]),
                duration(row["seconds"]),
                f"{duration(row['low_seconds'])} to {duration(row['high_seconds'])}",
                f"{eager / row['seconds']:.2f}×",
                size(row["bytes"]),
                f"{row['error']:.1e}" + " (differs)" * (row["error"] > self._tolerance),
            ]
            for row in self._rows
        ]
        columns = ["stack", "first call", "call", "middle half", "speed-up", "memory", "error"]
        blocks = Grid(columns, cells), _Plot(self._rows, self._tolerance), Paragraph(self._best())
        return Page(f"{counted(len(cells) - 1, 'stack')} beside eager", blocks)

    def _best(self) -> str:
        right = [row for row in self._rows if row["error"] <= self._tolerance]
        if len(right) < 2:
            return "No stack gives eager's result. tq.verify finds the pass that changes it."
        best, second, *_ = sorted(right, key=lambda row: row["seconds"])
        close = second["low_seconds"] <= best["high_seconds"]
        tie = f", but {second['stack']} is within its spread" * close
        return f"Of those that give eager's result, {best['stack']} is the fastest{tie}."


@dataclass
class _Plot:
    """Three bar charts side by side, with a row per stack."""

    rows: Sequence[ComparisonRow]
    tolerance: float

    def text(self) -> str:
        return ""

    def html(self) -> str:
        return f'<div class="tq-picture">{self.svg("")}</div>'

    def svg(self, paper: str) -> str:
        rows, parts = self.rows, [paper]
        for index, row in enumerate(rows):
            name = escaped(clipped(printable(row["stack"]), 20))
            y = _TOP + index * _ROW + 12
            parts.append(f'<text x="{_NAMES - 8}" y="{y}" text-anchor="end">{name}</text>')
        panels: dict[str, list[tuple[float, str]]] = {
            "call": [(row["seconds"], duration(row["seconds"])) for row in rows],
            "first call": [(row["first_seconds"], duration(row["first_seconds"])) for row in rows],
            "memory": [(row["bytes"], size(row["bytes"])) for row in rows],
        }
        for index, (title, values) in enumerate(panels.items()):
            parts += self._panel(title, values, _NAMES + index * _PANEL)
        bottom = _TOP + len(rows) * _ROW
        key = "The line spans the middle half of the calls."
        if any(row["error"] > self.tolerance for row in rows):
            key += " Amber, dashed: differs from eager."
        parts.append(f'<text x="{_NAMES}" y="{bottom + 12}" opacity=".8">{key}</text>')
        return svg(_NAMES + 3 * _PANEL, bottom + 22, counted(len(rows), "stack"), parts)

    def _panel(self, title: str, values: Sequence[tuple[float, str]], x: int) -> Iterator[str]:
        spans = [(row["low_seconds"], row["high_seconds"]) for row in self.rows if title == "call"]
        scale = _BAR / (max(*(value for value, _ in values), *(high for _, high in spans)) or 1)
        yield f'<text x="{x}" y="18" font-weight="700">{title}</text>'
        for index, (row, (value, words)) in enumerate(zip(self.rows, values, strict=True)):
            y, end = _TOP + index * _ROW, x + value * scale
            wrong = row["error"] > self.tolerance
            colour = _WRONG if wrong else _RIGHT if index else _EAGER
            dashes = ' stroke-dasharray="4 2"' * wrong
            yield (
                f'<rect x="{x}" y="{y}" width="{max(end - x, 1):.1f}" height="16" fill="{colour}" '
                f'fill-opacity=".45" stroke="{colour}"{dashes}/>'
            )
            if spans:
                start, end = (x + each * scale for each in spans[index])
                path = f"M{start:.1f} {y + 4}v8m0 -4H{end:.1f}m0 -4v8"
                yield f'<path d="{path}" fill="none" stroke="currentColor"/>'
            yield f'<text x="{end + 6:.1f}" y="{y + 12}">{words}</text>'
