"""The table of traces, captures, evictions and fallbacks."""

from collections.abc import Sequence
from typing import Any

from torchquilt.regions.history import KEPT
from torchquilt.views.document import Block, Grid, Page, Paragraph
from torchquilt.views.records import Records
from torchquilt.views.schema import HistoryRow
from torchquilt.views.wording import counted, grouped, place


class History(Records):
    """Every trace, capture, eviction and fallback, in order.

    A record has ``call``, ``kind``, ``where``, ``reason`` and ``source``. Calls count from 1, and
    a backward belongs to the latest call. Under ``torch.compile``, ``call`` is None.
    """

    def __init__(self, rows: Sequence[HistoryRow]) -> None:
        self._rows = rows

    def to_records(self) -> list[dict[str, Any]]:
        """A dict per event, for ``pandas.DataFrame``."""
        return [{**row, "source": place(row["source"]) or None} for row in self._rows]

    def _page(self) -> Page:
        return Page(f"History: {counted(len(self._rows), 'event')}", blocks(self._rows))


def blocks(rows: Sequence[HistoryRow]) -> list[Block]:
    """The table. A fallback that comes again is one row, at the place of its first time."""
    groups = grouped(
        rows, lambda row: (row["where"], row["reason"]) if row["kind"] == "fallback" else id(row)
    )
    cells = [
        [_calls(group), row["kind"], row["where"], place(row["source"]), row["reason"]]
        for group in groups
        for row in group[:1]
    ]
    full = [each[0]["kind"] for each in grouped(rows, lambda r: r["kind"]) if len(each) >= KEPT]
    return [
        Grid(["call", "event", "where", "source", "why"], cells),
        *(Paragraph(f"Only the latest {counted(KEPT, kind)} are kept.") for kind in full),
    ]


def _calls(group: Sequence[HistoryRow]) -> str:
    first, last = group[0]["call"] or "", group[-1]["call"] or ""
    span = str(first) if first == last else f"{first} to {last}"
    return f"{span} ({len(group):,} times)".strip() if len(group) > 1 else span
