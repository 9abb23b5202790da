"""The display of a compiled model."""

from collections.abc import Iterable
from typing import Any

from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit.transform import Transform
from torchquilt.views import sections
from torchquilt.views.document import Page, Paragraph, Section
from torchquilt.views.gather import gather

_MAX_FINDINGS = 3
_MORE = "explain() says why; regions[name] shows one region; tq.profile times them."


def page(model: Any, scope: Scope, pipeline: Iterable[Transform]) -> Page:
    """What has been built for ``model``, in short."""
    data = gather(scope, pipeline)
    name = getattr(model, "__name__", type(model).__name__)
    blocks = [
        sections.overview(data),
        *sections.callouts(data, _MAX_FINDINGS),
        sections.picture(data),
        Section("Graphs", [sections.graphs_grid(data)], folded=True),
        sections.regions_section(data, folded=True),
        Paragraph(_MORE * bool(data["regions"])),
    ]
    return Page(f"Compiled {name}: {sections.headline(data)}", blocks)
