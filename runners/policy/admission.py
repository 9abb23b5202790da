"""Decide when a key has earned a capture, so that changing shapes do not thrash."""

from collections.abc import Hashable
from dataclasses import dataclass, field

_REMEMBERED = 512
#: More new keys in a row than this are a stream, as from a text that grows on every call.
_STREAM = 10
#: The call on which a key is captured after a stream, and while in debt. Else it is the second.
_AFTER_STREAM, _IN_DEBT = 4, 16
#: Costs, in replays: of a capture, of one that evicts another, and the most that may be owed.
_COST, _EVICTION_COST, _CREDIT = 8, 32, 256


@dataclass
class Sighting:
    """What is known of one key."""

    #: The calls that no capture served, since the last one was made.
    misses: int = 0
    #: The threads in which it has run for real.
    threads: set[int] = field(default_factory=set)
    #: Why capturing it failed.
    failure: str | None = None
    #: The model's clock at the miss before the latest, and at the latest.
    before: int = 0
    now: int = 0
    #: The memory that its outputs take.
    output_bytes: int = 0
    #: Whether it has let a call pass, for the capture that feeds it to be made.
    has_waited: bool = False
    #: Whether a capture of it has been given up for lack of room beside the others.
    overflowed: bool = False


class Admission:
    """One region's recent keys, and whether its captures have paid for themselves."""

    def __init__(self) -> None:
        self._sightings: dict[Hashable, Sighting] = {}
        self._new_in_a_row = 0
        self._streamed = False
        self._debt = 0
        self._replays_at_miss = 0

    def miss(self, key: Hashable, replays: int, clock: int) -> Sighting:
        """Note a call that no capture serves. ``replays`` is the region's count so far."""
        replayed, self._replays_at_miss = replays - self._replays_at_miss, replays
        self._debt = max(0, self._debt - replayed)
        known = self._sightings.pop(key, None)
        self._new_in_a_row = 0 if known else 1 if replayed else self._new_in_a_row + 1
        self._streamed |= self._new_in_a_row > _STREAM
        sighting = self._sightings[key] = known or Sighting()
        sighting.misses += 1
        sighting.before, sighting.now = sighting.now, clock
        if len(self._sightings) > _REMEMBERED:
            del self._sightings[next(iter(self._sightings))]
        return sighting

    @property
    def is_wary(self) -> bool:
        """Whether keys now wait for more than their warm-up."""
        return self._streamed or self._debt > _CREDIT

    def admits(self, sighting: Sighting) -> bool:
        """Whether this key has come often enough."""
        if self._debt > _CREDIT:
            return sighting.misses >= _IN_DEBT
        return not self._streamed or sighting.misses >= _AFTER_STREAM

    def charge(self, sighting: Sighting, evicts: bool) -> None:
        """Count a new capture against the replays to come."""
        self._debt = min(self._debt + (_EVICTION_COST if evicts else _COST), 2 * _CREDIT)
        sighting.misses = 1
