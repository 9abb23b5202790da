"""Make one more capture of a region: choose its mask and pool, and drop those it replaces."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchquilt.errors import QuiltError
from torchquilt.regions.port import Port
from torchquilt.runners.cache import Slot
from torchquilt.runners.capture import Capture, CaptureKey
from torchquilt.runners.inputs import Uncapturable, signature
from torchquilt.runners.keys import Key, Keys
from torchquilt.runners.memory import address, picker, storage_id
from torchquilt.runners.moves import Moves
from torchquilt.runners.plan import Exit, Way
from torchquilt.runners.pool import Pool

if TYPE_CHECKING:
    from torchquilt.runners.site import Site
    from torchquilt.runners.tenant import Tenant

#: How many calls may hold lent outputs of one key at once. Further calls get copies.
LANES = 2


class Recorder:
    """The slow path of a ``Site``. It runs under the cache's lock."""

    def __init__(
        self, tenant: Tenant, site: Site, keys: Keys, shelf: dict[Hashable, list[Slot]]
    ) -> None:
        self.moves = Moves()
        self._tenant, self._cache, self._site = tenant, tenant.cache, site
        self._keys, self._shelf = keys, shelf
        self._resident, self._linked = site.plan.inputs(Way.RESIDENT), site.plan.inputs(Way.LINKED)
        self._shares_pool = tenant.runner.share_pool
        self._spilling = False
        self._waited = False
        self._last_key: Key | None = None
        self._why: str | None = None

    def _slots(self) -> list[Slot]:
        return [slot for peers in self._shelf.values() for slot in peers]

    def mask(self, args: Sequence[Any]) -> tuple[bool, ...]:
        """Which of these arguments a new capture would use in place."""
        proven = {i for slot in self._slots() if slot.capture.replays > 1 for i in slot.homes}
        restless = self.moves.restless(self._resident, args, self._cache.clock, proven)
        static = set(self._resident).difference(restless)
        if self._linked:
            held = self._cache.holders()
            static.update(i for i in self._linked if storage_id(args[i]) in held)
        return tuple(i in static for i in range(len(args)))

    def expects_better(self, mask: Sequence[bool]) -> bool:
        """Whether to wait a call, once, because the capture that feeds this one was warming up."""
        if self._waited or all(mask[i] for i in self._linked):
            return False
        self._waited = True
        return True

    def leave_pool(self, slot: Slot) -> None:
        """Drop a capture whose replay would destroy another's outputs, and keep out of the way."""
        self._cache.drop(slot)
        self._shares_pool = False
        self._why = "it ran out of the order of capture, so it needs a pool of its own"

    def record(self, key: Key, args: Sequence[Any], mask: tuple[bool, ...], lent: int) -> Slot:
        """Capture through the runner's ``capture`` method, and file the result."""
        reason, self._why = self._why or self._reason(key, args, mask, lent), None
        self._drop_outgrown(args)
        self._cache.make_room()
        self._spilling = lent >= LANES
        capture = self._tenant.runner.capture(self._site.region, args, mask)
        if capture is None:
            raise Uncapturable("the runner's capture method declined it")
        if not isinstance(capture, Capture):
            raise Uncapturable(
                f"capture() returned a {type(capture).__name__}, not what super().capture() does"
            )
        name, number = self._site.region.name, self._tenant.next_number()
        capture.key, capture.reason = CaptureKey(name, self._keys.describe(key), number), reason
        slot = self._slot(capture, key, args, mask)
        self.moves.settle(slot.homes.items())
        self._cache.add(slot)
        self._last_key = key
        return slot

    def build(
        self, args: Sequence[Any], mask: Sequence[bool], allocate: Callable[[Port, Tensor], Tensor]
    ) -> Capture:
        """What the runner's ``capture`` method does unless it is overridden."""
        site, plan = self._site, self._site.plan
        self._keys.refuse_misfits(args)
        if len(mask) != len(args):
            raise QuiltError(f"The mask for {site.region.name} needs {len(args)} entries.")
        # After a graph break, the model itself may call a graph again before it uses the results.
        if any(trace.kind == "break" for trace in self._tenant.scope.traces):
            plan = plan.with_exits(Exit.VIEW, Exit.LEND)
        if self._spilling:
            plan = plan.with_exits(Exit.LEND, Exit.COPY)
        # Nothing tells us when the user is done with a view, so no other replay may destroy it.
        exposed = Exit.VIEW in plan.exits and site.driver.outputs_in_pool
        shared = self._shares_pool and not exposed
        pool = self._cache.shared_pool(plan.device) if shared else Pool(site.driver, plan.device)
        lent = self._cache.lent
        return Capture(site.region, site.recorded, args, mask, plan, pool, lent, allocate)

    def _slot(self, capture: Capture, key: Key, args: Sequence[Any], asked: Sequence[bool]) -> Slot:
        mask = capture.static_mask
        own = (i for i, static in enumerate(mask) if static and i not in self._linked)
        homes = {i: address(args[i]) for i in own}
        unplanned = [i for i in (*self._resident, *self._linked) if not mask[i]]
        pick, held = picker(unplanned), self._cache.holders() if self._linked else {}
        lenders = {held.get(storage_id(args[i])) for i in self._linked if mask[i]}
        return Slot(
            capture,
            key,
            self._shelf,
            homes,
            frozenset(storage_id(args[i]) for i in homes),
            restless=[i for i in self._resident if not (mask[i] or asked[i])],
            loose=[i for i in self._linked if not (mask[i] or asked[i])],
            pick=pick,
            layouts=signature(pick(args)),
            spills=self._spilling,
            lenders=[lender for lender in lenders if lender is not None],
            used=self._cache.clock,
        )

    def _drop_outgrown(self, args: Sequence[Any]) -> None:
        """Free captures whose inputs have left. One used since they were last here takes turns."""
        clock, slots = self._cache.clock, self._slots()
        most_replays, places = None, []
        for slot in slots:
            left = _left(slot, args)
            if left and slot.used < min(self.moves.last_here(i, args[i], clock) for i, _ in left):
                most_replays = max(most_replays or 0, slot.capture.replays)
                places += left
                self._cache.drop(slot)
        if most_replays is not None:
            self.moves.outgrown(places, most_replays)

    def _reason(self, key: Key, args: Sequence[Any], mask: Sequence[bool], lent: int) -> str:
        ports = self._site.region.inputs
        if lent:
            return "an earlier call's outputs, such as saved activations, are still in use"
        if peers := self._shelf.get(key):
            latest = max(peers, key=lambda slot: slot.used)
            for i, _ in _left(latest, args):
                return f"{ports[i].name} {'moved' if mask[i] else 'keeps moving, and is copied'}"
            for i in (i for i in latest.restless if mask[i]):
                return f"{ports[i].name} has stopped moving"
            for i in self._linked:
                return f"{ports[i].name} comes from another capture than before"
            return "a static input has another layout at the same address"
        if self._last_key is None:
            return "the first capture of this region"
        if self._last_key == key:
            return "its last capture was evicted, or dropped with the capture that fed it"
        return self._keys.change(self._last_key, key)


def _left(slot: Slot, args: Sequence[Any]) -> list[tuple[int, int]]:
    """The inputs that are no longer where ``slot`` uses them, with those addresses."""
    return [(i, home) for i, home in slot.homes.items() if address(args[i]) != home]
