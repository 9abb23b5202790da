"""What all the graphs of one compiled model share: counters, records and observers."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.regions.history import History
from torchquilt.regions.source import SourceLine

if TYPE_CHECKING:
    from torchquilt.regions.program import Program
    from torchquilt.regions.region import Region

log = logging.getLogger("torchquilt")


@dataclass
class Stats:
    """Counters. Read them as attributes or by name; ``dict(stats)`` gives them all."""

    traces: int = 0
    compiled_regions: int = 0
    captures: int = 0
    replays: int = 0
    fallbacks: int = 0

    def keys(self) -> list[str]:
        """The counters' names."""
        return [field.name for field in fields(self)]

    def __getitem__(self, name: str) -> int:
        count: int = vars(self)[name]
        return count


@dataclass
class Fallback:
    """Work that ran the slow way: where, why, and how many times."""

    where: str
    reason: str
    source: SourceLine | None = None
    count: int = 0

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}" + (f" ({self.source})" if self.source else "")


@dataclass(frozen=True)
class Trace:
    """Something that the tracer did and that a user may ask about."""

    #: ``"break"``, ``"retrace"``, ``"block"`` (traced once) or ``"block refused"``.
    kind: str
    where: str
    reason: str
    source: SourceLine | None = None


class Observer:
    """Hears what the layers below do. No method is called on the replay path."""

    def before_transform(self, transform: Any, program: Program) -> None:
        """A pass is about to run."""

    def after_transform(self, transform: Any, program: Program) -> None:
        """A pass has run and its result was verified; ``program.history[-1]`` describes it."""

    def on_program(self, program: Program) -> None:
        """A graph has been through all its passes."""

    def on_progress(self, program: Program, done: int, total: int) -> None:
        """A compiler has finished ``done`` of ``total`` distinct regions."""

    def on_capture(self, capture: Any) -> None:
        """A capture was built."""

    def on_fallback(self, fallback: Fallback) -> None:
        """Something ran the slow way, for the first time with this reason."""

    def capture_veto(self, node: Node) -> str | None:
        """A reason to keep ``node`` out of captures, or None."""
        return None

    def graph_drivers(self) -> Mapping[str, Callable[[], Any]]:
        """More drivers: a ``GraphDriver`` class by device type."""
        return {}


class Scope:
    """The state of one compiled model. Nothing in it is shared with another."""

    #: Kept here because a module's globals may be gone when Python drops a model at exit.
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, observers: Iterable[Observer] = ()) -> None:
        self.observers = list(observers)
        self.stats = Stats()
        #: Finished ATen programs by name, in the order in which they first ran.
        self.programs: dict[str, Program] = {}
        #: The torch-level programs that they were lowered from, by name.
        self.traced: dict[str, Program] = {}
        #: The torch-level programs of the blocks that were traced once, by name.
        self.blocks: dict[str, Program] = {}
        #: What builds each graph of a file that was put off until its first call.
        self.deferred: dict[str, Callable[[], Any]] = {}
        self.traces: list[Trace] = []
        self.history = History()
        self.fallbacks: dict[tuple[str, str], Fallback] = {}
        #: The names of the model's arguments, whether or not a call has given them yet.
        self.parameters: tuple[str, ...] = ()
        #: The names of the passes that may change what the model computes.
        self.rewriters: tuple[str, ...] = ()
        #: Whether a fallback is an error.
        self.strict = False
        #: While a tool looks at a call, what runs each step: ``watcher(step, callable, args)``.
        self.watcher: Callable[[Region, Any, Sequence[Any]], Sequence[Any]] | None = None
        #: Room for a pass to keep things between graphs, under a key of its own.
        self.state: dict[Any, Any] = {}
        self._on_close: list[Callable[[], None]] = []

    def build_deferred(self) -> None:
        """Make ``programs`` and ``traced`` complete."""
        for build in list(self.deferred.values()):
            build()

    def regions(self) -> Iterator[Region]:
        """Every region, in execution order."""
        self.build_deferred()
        return (
            region
            for program in list(self.programs.values())
            for region in program.regions.values()
        )

    def run_as_python(self, where: str, reason: str, source: SourceLine | None = None) -> None:
        """``fall_back``, for code that no pass gets to see."""
        self.fall_back(where, reason, source, self.rewriters)

    def fall_back(
        self, where: str, reason: str, source: SourceLine | None = None, skipped: Iterable[str] = ()
    ) -> None:
        """Count a slow call and warn of the first. Keep ``reason`` the same from call to call."""
        fallback = self.fallbacks.setdefault((where, reason), Fallback(where, reason, source))
        fallback.count += 1
        self.stats.fallbacks += 1
        self.history.note("fallback", where, reason, source)
        if fallback.count == 1:
            for observer in self.observers:
                observer.on_fallback(fallback)
        if self.strict:
            raise QuiltError(f"{fallback}. This is an error because the runner has strict=True.")
        if fallback.count == 1:
            log.info("fallback in %s", fallback)
            without = " and ".join(skipped)
            result = f"the model's own, without {without}, and" if without else "right, but"
            message = f"{fallback}. The result is {result} slower; explain() says more."
            warnings.warn(message, QuiltWarning, stacklevel=2)

    def on_close(self, release: Callable[[], None]) -> None:
        """Call ``release`` when the compiled model is dropped."""
        self._on_close.append(release)

    def close(self) -> None:
        """Free what the compiled model held."""
        while self._on_close and not self._is_exiting():
            self._on_close.pop()()
