"""The hooks that a plugin may implement. None is called on the replay path."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pluggy
from torch import Tensor
from torch.fx import Node

from torchquilt.regions.program import Program
from torchquilt.regions.scope import Fallback
from torchquilt.runners.driver import GraphDriver
from torchquilt.transforms.toolkit.transform import Transform

PROJECT = "torchquilt"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def register_transforms() -> Mapping[str, Callable[..., Transform]] | None:
    """Name to transform class. A pass runs only when a user lists it."""


@hookspec
def register_graph_drivers() -> Mapping[str, Callable[[], GraphDriver]] | None:
    """Device type, such as ``"xpu"``, to ``GraphDriver`` class."""


@hookspec
def dynamic_sizes(arguments: Mapping[str, Any]) -> Sequence[tuple[Tensor, int] | str] | None:
    """The sizes to trace as dynamic at once: ``(tensor, dim)``, or an int attribute's name."""


@hookspec
def capture_veto(node: Node) -> str | None:
    """A reason to keep this ATen node out of captures, or None."""


@hookspec
def before_transform(transform: Transform, program: Program) -> None:
    """A pass is about to run."""


@hookspec
def after_transform(transform: Transform, program: Program) -> None:
    """A pass has run and was verified. ``program.history[-1]`` says what it did."""


@hookspec
def on_capture(capture: Any) -> None:
    """A runner has built this ``Capture``."""


@hookspec
def on_fallback(fallback: Fallback) -> None:
    """Something ran the slow way, for the first time with this reason."""
