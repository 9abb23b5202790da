"""What has happened to a compiled model, and on which of its calls."""

import itertools
from collections import defaultdict, deque
from typing import NamedTuple

from torchquilt.regions.source import SourceLine

#: The most events of one kind that are kept. A server may fall back on every call for months.
KEPT = 2000


class Happening(NamedTuple):
    """One event."""

    order: int
    call: int
    #: ``"trace"``, ``"capture"``, ``"eviction"`` or ``"fallback"``.
    kind: str
    where: str
    reason: str
    source: SourceLine | None


class History:
    """The latest events of each kind."""

    def __init__(self) -> None:
        #: The number of the latest call. It stays 0 under ``torch.compile``, which does not say.
        self.call = 0
        self._by_kind: dict[str, deque[Happening]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._order = itertools.count()

    def note(self, kind: str, where: str, reason: str, source: SourceLine | None = None) -> None:
        """Add an event to the latest call's."""
        event = Happening(next(self._order), self.call, kind, where, reason, source)
        self._by_kind[kind].append(event)

    def events(self) -> list[Happening]:
        """All that are kept, in order."""
        return sorted(each for kept in list(self._by_kind.values()) for each in kept.copy())
