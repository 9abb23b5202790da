"""What a pass is."""

from __future__ import annotations

import dataclasses
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torchquilt.regions.display import Displayed
from torchquilt.regions.program import Program


class Stage(enum.IntEnum):
    """When a pass runs. Within a stage, passes run in the order listed."""

    #: On the torch-level graph, before autograd, so a replaced op gets its own gradient.
    REWRITE = 1
    #: On each ATen graph, to cut it into regions.
    PARTITION = 2
    #: To give regions their callables.
    COMPILE = 3
    #: To put something around the callables: capture, timing, checks.
    WRAP = 4


class Transform(Displayed, ABC):
    """A pass. Subclass it as a frozen dataclass whose fields are its options."""

    stage: ClassVar[Stage]

    @abstractmethod
    def apply(self, program: Program) -> Program:
        """Change ``program``, and return it."""

    def cut(self, program: Program) -> None:
        """Make the cuts that a COMPILE or WRAP pass will need. Runs before any compiler."""

    def dynamic_dims(self) -> Mapping[str, Sequence[int]]:
        """Dimensions that ``tq.compile`` should trace as dynamic, by the argument's name."""
        return {}

    def enclose(self, traced: Program, run: Callable[..., Any]) -> Callable[..., Any]:
        """Put something around a whole graph, outside autograd.

        ``run`` takes a value for each of ``traced.placeholders`` and returns its results.
        """
        return run

    @property
    def name(self) -> str:
        """What reports and errors call this pass."""
        return type(self).__name__

    def options(self) -> dict[str, Any]:
        """The keyword arguments that build an equal pass."""
        if not dataclasses.is_dataclass(self):
            return {k: v for k, v in vars(self).items() if not k.startswith("_")}
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}
