"""What an artifact says of itself: its manifest and its report, both plain JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchquilt.views import sections
from torchquilt.views.document import Facts, Page, Section
from torchquilt.views.schema import ReportData
from torchquilt.views.wording import counted

#: Of these, and of anything longer or deeper, only the count is shown. ``--json`` has it all.
_COUNTED, _MAX_ITEMS, _MAX_DEPTH = ("members", "source", "transforms"), 12, 3


@dataclass
class Saved:
    """The parts of an artifact that can be read without running anything."""

    path: str
    manifest: dict[str, Any]
    report: ReportData

    def page(self) -> Page:
        """The manifest, then the report. A later format's fields show without being known."""
        report = sections.report_page(self.report)
        facts = [fact for key, value in self.manifest.items() for fact in _facts(key, value, 1)]
        manifest = Section("Manifest", [Facts(facts)])
        return Page(f"{self.path}: {sections.headline(self.report)}", [manifest, *report.blocks])


def _facts(name: str, value: Any, depth: int) -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict | list):
        yield name, value
    elif isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        yield name, ", ".join(map(str, value))
    elif name in _COUNTED or len(value) > _MAX_ITEMS or depth > _MAX_DEPTH:
        yield name, counted(len(value), "item") if value else None
    else:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _facts(f"{name}.{key}", item, depth + 1)
