"""The base of passes that look for something, and say so when they never find it."""

import difflib
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torchquilt.errors import QuiltWarning
from torchquilt.regions.program import PassRecord, Program
from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit import selections
from torchquilt.transforms.toolkit.transform import Transform

_NEVER = "never matched"


@dataclass
class _Tally:
    matches: int = 0
    misses: list[tuple[PassRecord, str]] = field(default_factory=list)
    warned: bool = False


class PatternTransform(Transform):
    """A pass that calls ``report`` for each graph, and warns once if no graph had a match."""

    def report(self, program: Program, matches: int, cause: str | Callable[[], str] = "") -> None:
        """Count the matches in ``program``. ``cause`` is the likely reason for there being none."""
        tally = program.scope.state.setdefault(self._key(), _Tally())
        record = program.history[-1] if program.history else PassRecord(self.name)
        record.matches = matches
        tally.matches += matches
        if not tally.matches:
            given = cause() if callable(cause) else cause
            if chosen := selections.cause_in(program):
                given = NearMiss(f"{given} {chosen}".strip())
            tally.misses.append((record, given))
        while tally.matches and tally.misses:
            missed, _ = tally.misses.pop()
            missed.notes[:] = [note for note in missed.notes if not note.startswith(_NEVER)]

    def check_call(self, scope: Scope) -> None:
        tally = scope.state.get(self._key())
        if tally is None or tally.matches or tally.warned:
            return
        tally.warned = True
        # Of several graphs, the one that came nearest has the most to say.
        record, cause = max(tally.misses, key=lambda miss: getattr(miss[1], "nearness", ()))
        record.notes.append(f"{_NEVER}. {cause}".strip())
        message = f"{self.as_code()} never matched in the graphs traced so far. {cause}"
        warnings.warn(message.strip(), QuiltWarning, stacklevel=2)

    def _key(self) -> Any:
        return PatternTransform, id(self)


class NearMiss(str):
    """A cause that points at something in the graph, and so is worth more than a general one."""

    #: Of two, the nearer has more.
    nearness: tuple[int, ...] = (0,)


def nearest(kind: str, wanted: Iterable[str], present: Iterable[str]) -> str:
    """Say that no ``kind`` has one of the ``wanted`` names, and which names come closest."""
    wanted, present = list(wanted), sorted(set(filter(None, present)))
    close = [each for name in wanted for each in difflib.get_close_matches(name, present, 2)]
    start = f"No {kind} is {' or '.join(map(repr, wanted))}"
    if close:
        return NearMiss(f"{start}; the nearest: {', '.join(dict.fromkeys(close))}.")
    shown = ", ".join(present[:12]) + ", ..." * (len(present) > 12)
    return f"{start}; the graph has: {shown or 'none'}."
