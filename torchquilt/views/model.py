"""The display of a compiled model."""

from collections.abc import Iterable
from typing import Any, Protocol

from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit.transform import Transform
from torchquilt.views import sections
from torchquilt.views.document import Page, Paragraph
from torchquilt.views.gather import gather

_MAX_FINDINGS = 3


class CompiledModel(Protocol):
    """What the display reads of a ``Compiled``."""

    @property
    def original(self) -> Any: ...

    @property
    def pipeline(self) -> Iterable[Transform]: ...

    @property
    def _scope(self) -> Scope: ...


def html(compiled: CompiledModel) -> str:
    """For a notebook."""
    return _page(compiled).html()


def text(compiled: CompiledModel) -> str:
    """For a terminal."""
    return _page(compiled).text()


def _page(compiled: CompiledModel) -> Page:
    data, model = gather(compiled._scope, compiled.pipeline), compiled.original
    name = getattr(model, "__name__", type(model).__name__)
    blocks = [
        sections.overview(data),
        *sections.callouts(data, _MAX_FINDINGS),
        sections.picture(data),
        sections.regions_section(data, folded=True),
        Paragraph("explain() says why; regions[name] shows one region." * bool(data["regions"])),
    ]
    return Page(f"Compiled {name}: {sections.headline(data)}", blocks)
