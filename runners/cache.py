"""The captures of one compiled model: their bound, their pools, and who leans on whom."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt.runners.capture import Capture
from torchquilt.runners.driver import GraphDriver
from torchquilt.runners.pool import Pool


@dataclass(eq=False)
class Slot:
    """A capture in the cache, with what its region needs in order to choose it."""

    capture: Capture
    key: Hashable
    #: The region's slots by key, of which this is one.
    shelf: dict[Hashable, list[Slot]]
    #: The address of each resident input that it uses in place.
    homes: dict[int, int]
    #: The storages of those inputs, by id.
    storages: frozenset[int]
    #: The resident inputs that it copies because they kept moving.
    restless: Sequence[int]
    #: The linked inputs that it copies because no capture lent them.
    loose: Sequence[int]
    #: Picks those two kinds from the arguments; and their layouts, which the key leaves out.
    pick: Callable[[Sequence[Any]], Sequence[Any]]
    layouts: tuple[Any, ...]
    #: Whether it copies outputs that others lend, so as to be free whenever they are not.
    spills: bool
    #: The slots whose memory it reads in place.
    lenders: Sequence[Slot]
    #: The clock at its last replay.
    used: int


class Cache:
    """Everything here is guarded by ``lock``, which is also held for the length of a replay."""

    def __init__(self, limit: int, drivers: Mapping[str, Callable[[], GraphDriver]]) -> None:
        self.lock = threading.RLock()
        #: Whether the thread that holds the lock is inside a capture or a replay.
        self.busy = False
        self.closed = False
        #: Counts the calls of all regions.
        self.clock = 0
        self.slots: list[Slot] = []
        #: The storage behind each one that a capture lends, by the latter's id.
        self.lent: dict[int, torch.UntypedStorage] = {}
        self._limit = limit
        self._makers = drivers
        self._drivers: dict[str, GraphDriver] = {}
        # A pool lives for as long as a capture uses it.
        self._pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()

    def driver(self, device: torch.device) -> GraphDriver:
        """The driver for ``device``, made on first use."""
        with self.lock:
            if device.type not in self._drivers:
                self._drivers[device.type] = self._makers[device.type]()
            return self._drivers[device.type]

    def shared_pool(self, device: torch.device) -> Pool:
        """The pool that this model's captures on ``device`` share."""
        pool = self._pools.get(device)
        return pool or self._pools.setdefault(device, Pool(self.driver(device), device))

    @property
    def is_full(self) -> bool:
        """Whether one more capture would evict another."""
        return len(self.slots) >= self._limit

    def holders(self) -> dict[int, Slot]:
        """For each storage that a capture lends or uses in place, the latest such capture."""
        found = {}
        for slot in sorted(self.slots, key=lambda slot: slot.used):
            loan = slot.capture.outputs.loan
            found.update(dict.fromkeys([*slot.storages, *(loan.behind if loan else ())], slot))
        return found

    def make_room(self) -> None:
        """Evict the least recently used captures until one more fits."""
        while self.is_full:
            self.drop(min(self.slots, key=lambda slot: slot.used))

    def add(self, slot: Slot) -> None:
        """File ``slot``. Of those with one key, the ones that copy least are tried first."""
        self.slots.append(slot)
        peers = [*slot.shelf.get(slot.key, ()), slot]
        slot.shelf[slot.key] = sorted(peers, key=lambda peer: peer.capture.copied_bytes)
        if loan := slot.capture.outputs.loan:
            self.lent.update(loan.behind)

    def drop(self, slot: Slot) -> None:
        """Free a capture, and with it those that were recorded on its memory."""
        doomed = [slot]
        while doomed:
            if (slot := doomed.pop()) not in self.slots:
                continue
            if peers := [peer for peer in slot.shelf.pop(slot.key, ()) if peer is not slot]:
                slot.shelf[slot.key] = peers
            self.slots.remove(slot)
            doomed += [other for other in self.slots if slot in other.lenders]
            loan = slot.capture.outputs.loan
            for storage in loan.behind if loan else ():
                self.lent.pop(storage, None)
            slot.capture.release()

    def clear(self) -> None:
        """Free every capture."""
        while self.slots:
            self.drop(self.slots[-1])
