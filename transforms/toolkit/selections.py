"""Notice that a pass chose nodes by module and never found any, and say what came nearest."""

import difflib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torchquilt.errors import QuiltWarning
from torchquilt.regions.program import PassRecord, Program
from torchquilt.regions.scope import Scope
from torchquilt.regions.source import ModuleCall

#: The key, in ``scope.state``, of the pass that is running.
_RUNNING = "running pass"


@dataclass
class _Selection:
    found: bool = False
    warned: bool = False
    #: For each graph so far: how near it came, what to say, and the pass's record there.
    misses: list[tuple[float, str, PassRecord]] = field(default_factory=list)


@contextmanager
def made_by(transform: object, scope: Scope) -> Iterator[None]:
    """Count the selections that are made inside as those of ``transform``."""
    outer, scope.state[_RUNNING] = scope.state.get(_RUNNING), transform
    try:
        yield
    finally:
        scope.state[_RUNNING] = outer


def note(program: Program, asked: str, miss: Callable[[], tuple[float, str]] | None) -> None:
    """Record that the running pass made the selection ``asked``, with a ``miss`` if in vain."""
    if (running := program.scope.state.get(_RUNNING)) is None:
        return
    selections = program.scope.state.setdefault(_Selection, {})
    selection = selections.setdefault((id(running), asked), _Selection())
    selection.found |= miss is None
    if miss is not None and not selection.found:
        selection.misses.append((*miss(), program.history[-1]))


def cause_in(program: Program) -> str:
    """Why a selection of the running pass found nothing in ``program``; empty if all did."""
    selections = program.scope.state.get(_Selection, {}).values()
    misses = (miss for each in selections if not each.found for miss in each.misses)
    return next((cause for _, cause, record in misses if record is program.history[-1]), "")


def warn_of_empty(scope: Scope) -> None:
    """Warn once of each selection that no graph so far has had a node for."""
    for (_, asked), selection in scope.state.get(_Selection, {}).items():
        if selection.found or selection.warned:
            continue
        selection.warned = True
        _, cause, record = max(selection.misses, key=lambda miss: miss[0])
        if record.matches is None:  # a pass that counts its matches says itself if it has none
            told = f"found no {asked} in the graphs traced so far. {cause}"
            record.notes.append(told)
            warnings.warn(f"{record.transform} {told}", QuiltWarning, stacklevel=2)


def nearest_module(wanted: Iterable[str], calls: Iterable[ModuleCall]) -> tuple[float, str]:
    """The path or class name among ``calls`` that is most like one of ``wanted``, and how like."""
    names = dict.fromkeys(name for call in calls for name in (call.path, call.type_name) if name)
    scored = ((_likeness(each, name), name) for each in wanted for name in names)
    return max(scored, key=lambda pair: pair[0], default=(0.0, ""))


def _likeness(wanted: str, name: str) -> float:
    tail = ".".join(name.split(".")[-1 - wanted.count(".") :])
    starred = re.sub(r"\b\d+\b", "*", tail)
    return max(
        difflib.SequenceMatcher(None, wanted, each).ratio() for each in {tail, starred, name}
    )
