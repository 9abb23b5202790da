"""Tell an input that has moved for good from one that keeps moving."""

import weakref
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt.runners.buffers.layout import address

#: A capture that is outgrown after fewer replays than this did not pay for itself.
PAID = 4
_MOST_PATIENCE = 64
_REMEMBERED = 4096


@dataclass
class _Stay:
    """One input's visits to one address."""

    storage: weakref.ref[torch.UntypedStorage]
    calls: int
    now: int
    before: int


class Moves:
    """Where one region's resident inputs have been.

    An input is recorded in place once it has come back to an address. That serves a weight, a
    key-value cache that is new for each text, and layers that take turns in one graph. An input
    that never comes back is copied.
    """

    def __init__(self) -> None:
        self._stays: dict[tuple[int, int], _Stay] = {}
        self._wasted = 0

    def moving(
        self, ports: Iterable[int], args: Sequence[Any], clock: int, proven: Container[int] = ()
    ) -> list[int]:
        """Note where ``ports`` are on this call, and return those that are better copied.

        A ``proven`` input has stayed put before, so it is believed at once.
        """
        patience = min(2 ** max(self._wasted - 1, 1), _MOST_PATIENCE)
        proven = proven if self._wasted < 2 else ()
        calls = {i: self._visit(i, args[i], clock).calls for i in ports}
        return [i for i, count in calls.items() if count < patience and i not in proven]

    def _visit(self, port: int, tensor: torch.Tensor, clock: int) -> _Stay:
        place, storage = (port, address(tensor)), tensor.untyped_storage()
        stay = self._stays.pop(place, None)
        if stay is None or stay.storage() is not storage:
            stay = _Stay(weakref.ref(storage), 1, clock, clock)
        elif stay.now != clock:
            stay.calls, stay.before, stay.now = stay.calls + 1, stay.now, clock
        self._stays[place] = stay
        if len(self._stays) > _REMEMBERED + port:
            del self._stays[next(iter(self._stays))]
        return stay

    def last_here(self, port: int, tensor: torch.Tensor, clock: int) -> int:
        """When an earlier call had this input at its present address; ``clock`` if none did."""
        return self._visit(port, tensor, clock).before

    def settle(self, places: Iterable[tuple[int, int]]) -> None:
        """Trust these (input, address) pairs from now on: a capture uses them in place."""
        self._set_calls(places, _MOST_PATIENCE)

    def outgrown(self, places: Iterable[tuple[int, int]], replays: int) -> None:
        """A capture was dropped because inputs left these places. Grow wary if it was in vain."""
        if replays >= PAID:
            self._wasted = 0
        else:
            self._wasted = min(self._wasted + 1, _MOST_PATIENCE.bit_length())
            self._set_calls(places, 0)

    def _set_calls(self, places: Iterable[tuple[int, int]], calls: int) -> None:
        for place in places:
            if place in self._stays:
                self._stays[place].calls = calls
