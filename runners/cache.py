"""The captures of one compiled model: their bounds, their pools, and who leans on whom."""

from __future__ import annotations

import enum
import os
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from torchquilt.regions.history import History
from torchquilt.runners.buffers.homes import Homes
from torchquilt.runners.buffers.inputs import Key
from torchquilt.runners.buffers.layout import address, storage_id
from torchquilt.runners.buffers.pool import Pool
from torchquilt.runners.capture import Capture
from torchquilt.runners.driver import GraphDriver, MovableRecording
from torchquilt.runners.policy import reasons


class Lane(enum.Enum):
    """One of a model's shared pools. Work moves on to the next while a loan is in its way."""

    #: For backwards whose gradients are still in use during the next forward.
    GRADIENTS = enum.auto()
    FIRST = enum.auto()
    SECOND = enum.auto()
    #: Its captures copy all their outputs, so it is always free.
    COPYING = enum.auto()


@dataclass(eq=False)
class Slot:
    """A capture in the cache, with what its region needs in order to choose it."""

    capture: Capture
    key: Key
    #: The region's slots, of which this is one.
    slots_by_key: dict[Key, list[Slot]]
    #: The address of each resident input that it uses in place.
    static_addresses: dict[int, int]
    #: The storages of those inputs, by id.
    storages: frozenset[int]
    #: The resident inputs that it copies because they kept moving.
    moving: Sequence[int]
    #: The linked inputs that it copies because no capture lent them.
    not_lent: Sequence[int]
    #: Picks those two kinds from the arguments; and their layouts, which the key leaves out.
    pick: Callable[[Sequence[Any]], Sequence[Any]]
    layouts: tuple[Any, ...]
    #: The slots whose memory it reads in place.
    lenders: Sequence[Slot]
    #: The clock at its last replay.
    used: int
    #: Its replays up to the last time that it followed its inputs to new addresses.
    replays_at_move: int = 0
    #: What it counts for against ``max_captures``. The pieces of one decoding step add up to 1.
    share: Fraction = Fraction(1)

    def left_by(self, args: Sequence[Any]) -> list[tuple[int, int]]:
        """The inputs that are no longer where it uses them, with those addresses."""
        return [(i, at) for i, at in self.static_addresses.items() if address(args[i]) != at]

    def follow(self, args: Sequence[Any], moved: Sequence[int]) -> bool:
        """Use these static inputs at their new addresses. Returns whether that could be done."""
        capture = self.capture
        if not isinstance(capture.recording, MovableRecording):
            return False
        with torch.inference_mode(False):
            places = capture.inputs.follow(args, moved)
        if places:
            capture.recording.move(places)
            self.replays_at_move = capture.replays
            self.static_addresses.update((i, address(args[i])) for i in moved)
            self.storages = frozenset(storage_id(args[i]) for i in self.static_addresses)
        return bool(places)

    def lent_storages(self) -> list[int]:
        """The ids of the storages that it lends."""
        return [each for loan in self.capture.outputs.loans for each in loan.storage_ids]


class Cache:
    """Everything here is guarded by ``lock``, which is also held for the length of a replay."""

    def __init__(
        self,
        max_captures: int,
        max_bytes: int | None,
        drivers: Mapping[str, Callable[[], GraphDriver]],
        history: History,
    ) -> None:
        self._history = history
        self.max_captures, self.max_bytes = max_captures, max_bytes
        self.lock = threading.RLock()
        #: Whether the thread that holds the lock is inside a capture or a replay.
        self.busy = False
        self.closed = False
        #: Counts the calls of all regions.
        self.clock = 0
        self.slots: list[Slot] = []
        #: The ids of the storages that captures lend.
        self.lent: set[int] = set()
        #: Whether an uncaptured run has left memory in the device allocator's cache.
        self.has_run_outside = False
        #: Where it has captures. Other models' threads read this without the lock.
        self.devices: frozenset[torch.device] = frozenset()
        #: What the program is expected to need, though it may not have yet.
        self.foreseen_bytes = 0
        self._may_borrow = True
        self._ceilings: dict[torch.device, float] = {}
        self._makers = drivers
        self._drivers: dict[str, GraphDriver] = {}
        self._pools: dict[tuple[torch.device, Lane], Pool] = {}
        self._homes: dict[torch.device, Homes] = {}
        _CACHES.add(self)

    def driver(self, device: torch.device) -> GraphDriver:
        """The driver for ``device``, made on first use."""
        with self.lock:
            if device.type not in self._drivers:
                self._drivers[device.type] = self._makers[device.type]()
            return self._drivers[device.type]

    def homes(self, device: torch.device) -> Homes:
        """The memory for the new caches on ``device``, made on first use."""
        if device not in self._homes:
            self._homes[device] = Homes(Pool(self.driver(device), device))
        return self._homes[device]

    def home_addresses(self) -> set[int]:
        """Where a later text's cache will lie again."""
        return {at for homes in self._homes.values() for at in homes.addresses()}

    def pool_for(
        self,
        device: torch.device,
        first: Lane,
        lenders: Collection[Pool],
        blocked: Collection[Pool],
        alone: bool,
    ) -> tuple[Pool, Lane]:
        """Where to record. ``blocked`` have a capture of the same call, and a loan in its way."""
        driver = self.driver(device)
        if self.has_run_outside:
            self.has_run_outside = False
            driver.release_cached_memory(device)
        if alone:
            return Pool(driver, device), Lane.COPYING if len(blocked) > 1 else first
        lanes = [Lane.FIRST, Lane.SECOND]
        lanes.sort(key=lambda lane: self._pools.get((device, lane)) not in lenders)
        for lane in [first] if first is Lane.GRADIENTS else lanes:
            pool = self._pools.get((device, lane))
            if pool is None or (pool not in blocked and pool.can_record()):
                break
        else:
            lane = Lane.COPYING
        if (device, lane) not in self._pools:
            self._pools[device, lane] = Pool(driver, device)
        return self._pools[device, lane], lane

    def pool_to_borrow(self, device: torch.device, lane: Lane) -> Pool | None:
        """The pool in whose idle memory uncaptured work should run, if there is one."""
        pool = self._pools.get((device, lane)) if self._may_borrow else None
        return pool if pool and pool.memory.is_worth_borrowing() and pool.can_record() else None

    def note_borrowed(self, pool: Pool, is_clean: bool) -> bool:
        """Uncaptured work has run in ``pool``. Returns whether the pool could be kept."""
        self._may_borrow = is_clean
        self._share_out(pool)
        if is_clean and self.held(pool.device) <= self.limit(pool.device):
            return True
        self.retire(pool, reasons.OVER_BYTES if is_clean else reasons.IN_THE_WAY)
        return False

    def held(self, device: torch.device) -> int:
        """The bytes that the captures on ``device`` hold."""
        return sum(slot.capture.bytes for slot in self._on(device))

    def limit(self, device: torch.device) -> float:
        """The most that they may hold."""
        driver, held = self.driver(device), self.held(device)
        limit = self.max_bytes or driver.spare_memory(device, held, self.foreseen_bytes)
        return min(limit, self._ceilings.get(device, limit))

    @property
    def is_full(self) -> bool:
        """Whether one more capture would evict another."""
        return sum(slot.share for slot in self.slots) >= self.max_captures

    def all_used_since(self, clock: int) -> bool:
        """Whether every capture has replayed since then, so that evicting one would thrash."""
        return all(slot.used > clock for slot in self.slots)

    def holders(self) -> dict[int, Slot]:
        """For each storage that a capture lends or uses in place, the latest such capture."""
        found = {}
        for slot in sorted(self.slots, key=_last_use):
            found.update(dict.fromkeys([*slot.storages, *slot.lent_storages()], slot))
        return found

    def make_room(self) -> None:
        """Evict the least recently used captures until one more fits."""
        while self.is_full:
            self.drop(reasons.OVER_COUNT, min(self.slots, key=_last_use))

    def shrink_around(self, new: Slot) -> bool:
        """Evict other pools until the limit in bytes holds. Returns whether ``new`` has stayed."""
        device = new.capture.pool.device
        needed = {slot.capture.pool for slot in (new, *new.lenders)}
        while new in self.slots and self.held(device) > self.limit(device):
            latest = {s.capture.pool: s.used for s in sorted(self._on(device), key=_last_use)}
            if not (others := latest.keys() - needed):
                return False
            self.retire(min(others, key=latest.__getitem__), reasons.OVER_BYTES)
        return new in self.slots

    def add(self, slot: Slot) -> None:
        """File ``slot``. Of those with one key, the ones that copy least are tried first."""
        self.slots.append(slot)
        self.devices |= {slot.capture.pool.device}
        peers = [*slot.slots_by_key.get(slot.key, ()), slot]
        slot.slots_by_key[slot.key] = sorted(peers, key=lambda peer: peer.capture.copied_bytes)
        self.lent.update(slot.lent_storages())
        self._share_out(slot.capture.pool)

    def drop(self, why: str, *slots: Slot) -> None:
        """Free captures, and with them those that were recorded on their memory."""
        doomed, pools = list(slots), set()
        while doomed:
            if (slot := doomed.pop()) not in self.slots:
                continue
            if peers := [peer for peer in slot.slots_by_key.pop(slot.key, ()) if peer is not slot]:
                slot.slots_by_key[slot.key] = peers
            self.slots.remove(slot)
            key, reason = slot.capture.key, why if slot in slots else reasons.LENDER_DROPPED
            self._history.note("eviction", key.region, key.beside(reason))
            doomed += [other for other in self.slots if slot in other.lenders]
            self.lent.difference_update(slot.lent_storages())
            pools.add(slot.capture.pool)
            slot.capture.release()
        for pool in pools:
            self._share_out(pool)
        for pool in pools.difference(slot.capture.pool for slot in self.slots):
            pool.close()
        self.drop_empty_pools()

    def retire(self, pool: Pool, why: str) -> None:
        """Free a pool's captures. What is on loan from it lives on until it is dropped."""
        self.drop(why, *(slot for slot in self.slots if slot.capture.pool is pool))

    def give_back(self, device: torch.device) -> None:
        """Free all that the model holds on ``device``."""
        self.drop(reasons.MEMORY_NEEDED, *self._on(device))
        self._homes.pop(device, None)
        self.driver(device).release_cached_memory(device)

    def note_shortage(self, device: torch.device) -> None:
        """Uncaptured work needs the memory. If that happens again, captures get half as much."""
        if held := self.held(device):
            self._ceilings[device] = held / 2 if device in self._ceilings else float("inf")
        self.give_back(device)

    def drop_empty_pools(self) -> None:
        """A pool lives for as long as a capture uses it."""
        used = {slot.capture.pool for slot in self.slots}
        self.devices = frozenset(pool.device for pool in used)
        self._pools = {place: pool for place, pool in self._pools.items() if pool in used}

    def clear(self) -> None:
        """Free every capture."""
        self.drop(reasons.CLEARED, *self.slots)
        self._homes.clear()

    def _on(self, device: torch.device) -> list[Slot]:
        return [slot for slot in self.slots if slot.capture.pool.device == device]

    def _share_out(self, pool: Pool) -> None:
        """Make the bytes of a pool's captures add up to its own. The newest takes the change."""
        captures = [slot.capture for slot in self.slots if slot.capture.pool is pool]
        if captures and (reserved := pool.memory.reserved()) is not None:
            captures[-1].bytes += reserved - sum(each.bytes - each.own_bytes for each in captures)


def _last_use(slot: Slot) -> int:
    return slot.used


def caches_on(device: torch.device) -> list[Cache]:
    """The caches, of all models, that have a capture on ``device``."""
    return [cache for cache in list(_CACHES) if device in cache.devices]


def _renew_after_fork() -> None:
    """The thread that held a lock is not in the child, and has left its work half done."""
    for cache in list(_CACHES):
        if cache.lock.acquire(blocking=False):
            cache.lock.release()
        else:
            cache.lock, cache.busy = threading.RLock(), False
            cache.drop(reasons.FORKED, *cache._on(torch.device("cpu")))


_CACHES: weakref.WeakSet[Cache] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_after_fork)
