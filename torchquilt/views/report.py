"""What ``explain()`` and ``plan()`` return."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit.transform import Transform
from torchquilt.views import sections
from torchquilt.views.gather import gather
from torchquilt.views.history import History
from torchquilt.views.schema import Finding, ReportData, checked


class Report:
    """What was built for a model, why, and what to do about it, as of the moment it was made.

    Print it, or leave it on the last line of a notebook cell.
    """

    _data: ReportData

    def __init__(
        self, scope: Scope, pipeline: Iterable[Transform], *, planned: str | None = None
    ) -> None:
        self._data = gather(scope, pipeline, planned)

    @classmethod
    def from_dict(cls, data: Any) -> Report:
        """The report that ``to_dict()`` gave. Raises ``ArtifactError`` for anything else."""
        report = cls.__new__(cls)
        report._data = checked(data)
        return report

    @property
    def findings(self) -> list[Finding]:
        """What matters, most important first: ``kind``, ``what``, ``source`` and ``advice``."""
        return copy.deepcopy(self._data["findings"])

    @property
    def history(self) -> History:
        """A table of every trace, capture, eviction and fallback, with the number of its call."""
        return History(self._data["history"])

    def to_dict(self) -> dict[str, Any]:
        """Everything, as data that JSON can hold. Each of its lists is records for pandas."""
        return dict(copy.deepcopy(self._data))

    def to_html(self) -> str:
        """A complete page that needs no other file."""
        return sections.report_page(self._data).standalone()

    def to_svg(self) -> str:
        """The quilt picture, as an SVG file for light and dark themes."""
        return sections.picture(self._data).standalone()

    def _repr_html_(self) -> str:
        return sections.report_page(self._data).html()

    def __repr__(self) -> str:
        return sections.report_page(self._data).text()
