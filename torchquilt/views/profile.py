"""The table and the picture that ``tq.profile`` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from torchquilt.views import sections
from torchquilt.views.document import Bar, Grid, Page, Paragraph
from torchquilt.views.folding import folded, labels, names
from torchquilt.views.picture import Picture, state_word
from torchquilt.views.records import Records
from torchquilt.views.schema import ReportData
from torchquilt.views.wording import duration, size

_OTHER_ROWS = {
    "copies": "into and out of captures",
    "overhead": "guards, wrappers, and any Python",
    "backward overhead": "autograd, and what it runs uncompiled",
}
_KEY = "A folded row is the sum of its regions. Tensors: the size of what goes in and comes out."


class ProfileRow(TypedDict):
    region: str
    seconds: float
    share: float
    bytes: int


class Profile(Records):
    """Where the time of one call goes: a row per region, then ``copies`` and the overheads.

    A record has ``region``, ``seconds``, ``share`` and ``bytes``. A region's bytes are the size of
    the tensors that it takes and gives, weights included.

    Attributes:
        seconds: the median time of a whole call. The rows add up to it.
    """

    def __init__(self, rows: Sequence[ProfileRow], seconds: float, data: ReportData) -> None:
        self.seconds = seconds
        self._rows = {row["region"]: row for row in rows}
        self._data = data
        self._regions = [region for region in data["regions"] if region["name"] in self._rows]

    def to_records(self) -> list[dict[str, Any]]:
        """A dict per row, with nothing folded, for ``pandas.DataFrame``."""
        return [dict(row) for row in self._rows.values()]

    def to_svg(self) -> str:
        """The picture of regions, coloured by their time, as an SVG file."""
        return self._picture().standalone()

    def _picture(self) -> Picture:
        times = {name: (row["seconds"], row["share"]) for name, row in self._rows.items()}
        return replace(sections.picture(self._data), regions=self._regions, times=times)

    def _page(self) -> Page:
        columns = ["region", "", "contains", "state", "time", "share", "tensors"]
        blocks = Grid(columns, list(self._lines())), Paragraph(_KEY), self._picture()
        both = " and its backward" * ("backward overhead" in self._rows)
        return Page(f"Profile: {duration(self.seconds)} per call{both}", blocks)

    def _lines(self) -> Iterator[list[object]]:
        for fold in (fold for folds in folded(self._regions).values() for fold in folds):
            for slot in fold.slots:
                count, state = (
                    f"× {len(slot)}" * (len(slot) > 1),
                    state_word(slot[0]["state"], False),
                )
                costs = self._costs([region["name"] for region in slot])
                yield [names(slot), count, labels(slot), state, *costs]
        for name in (name for name in _OTHER_ROWS if name in self._rows):
            yield [name, "", _OTHER_ROWS[name], "", *self._costs([name])]

    def _costs(self, regions: Sequence[str]) -> list[object]:
        rows = [self._rows[name] for name in regions]
        share, total = sum(row["share"] for row in rows), sum(row["bytes"] for row in rows)
        time = duration(sum(row["seconds"] for row in rows))
        return [time, Bar(share, f"{share:.1%}"), size(total) if total else ""]
