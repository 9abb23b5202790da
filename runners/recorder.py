"""A call that no capture serves: decide whether to capture it, where, and in place of what."""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import torch

from torchquilt.errors import QuiltError
from torchquilt.regions.port import Origin
from torchquilt.runners.buffers.inputs import Allocate, Key, signature
from torchquilt.runners.buffers.layout import address, extent, picker, storage_id
from torchquilt.runners.buffers.pool import Pool
from torchquilt.runners.cache import Lane, Slot
from torchquilt.runners.capture import Capture, CaptureKey, Placement
from torchquilt.runners.driver import DeviceUnusable, Uncapturable
from torchquilt.runners.policy import prompts, reasons
from torchquilt.runners.policy.admission import Admission, Sighting
from torchquilt.runners.policy.lending import Lending
from torchquilt.runners.policy.moves import PAID, Moves
from torchquilt.runners.policy.plan import InputMode, OutputMode
from torchquilt.runners.uncaptured import Uncaptured

if TYPE_CHECKING:
    from torchquilt.runners.replay import RegionReplayer


class Recorder:
    """The slow path of a ``RegionReplayer``. It runs under the cache's lock."""

    def __init__(self, replayer: RegionReplayer) -> None:
        self._replayer, self._model, self._cache = replayer, replayer.model, replayer.model.cache
        self._region, self._plan = replayer.region, replayer.plan
        self._resident = self._plan.positions(InputMode.RESIDENT)
        self._linked = self._plan.positions(InputMode.LINKED)
        self._admission, self._moves = Admission(), Moves()
        self._prompts = prompts.Prompts()
        self.lending = Lending(self._region.name, self._plan)
        #: The pools of the captures that fit the present call, but whose memory is in use.
        self._blocked: list[Pool] = []
        self._last_key: Key | None = None
        #: Why the region's captures were dropped, until the next one is made.
        self.dropped_because: str | None = None

    def slots(self) -> list[Slot]:
        """The region's captures."""
        return [slot for peers in self._replayer.slots_by_key.values() for slot in peers]

    def record(self, args: Sequence[Any]) -> Slot | Uncaptured:
        """A new capture for ``args``, or why there is none yet."""
        replayer, cache, admission = self._replayer, self._cache, self._admission
        replayer.keys.refuse_misfits(args)
        if self._reads_prompt():
            replayer.refusal = prompts.REASON
            # Its results outlive the steps that follow, so they must stay out of the steps' pool.
            return Uncaptured(None, Sighting(overflowed=True))
        key, changing = replayer.keys.of(args), None if self._prompts.seen else reasons.CHANGING
        if followed := self._follow(key, args):
            return followed
        sighting = admission.miss(key, replayer.replays, cache.clock)
        self._model.review_loans(replayer, self.blocked(args))
        if sighting.failure:
            return Uncaptured(sighting.failure, sighting)
        if sighting.threads and cache.is_full and cache.all_used_since(sighting.before):
            return Uncaptured(self._model.why_full(), sighting, is_general=True)
        mask = self._mask(args)
        warm = sighting.threads
        if not warm or (replayer.driver.warms_up_per_thread and threading.get_ident() not in warm):
            return Uncaptured(changing if admission.is_wary else None, sighting, True)
        evicts = cache.is_full
        charged = evicts or key not in replayer.slots_by_key
        if charged and not admission.admits(sighting):
            return Uncaptured(changing, sighting)
        fed = all(mask[i] or not self._plan.inputs[i].static for i in self._linked)
        if not (fed or sighting.has_waited):  # the capture that feeds it may be warming up
            sighting.has_waited = True
            return Uncaptured(None, sighting)
        self._model.check_names_once()
        slot = self._within_bounds(key, args, mask, sighting)
        if isinstance(slot, Slot):
            sighting.has_waited = not fed
            if charged:
                admission.charge(sighting, evicts)
            self._model.announce(slot.capture)
        return slot

    def _reads_prompt(self) -> bool:
        model, replayer = self._model, self._replayer
        if replayer in model.decoders or self._plan.direction != "inf":
            return False
        decoded = sum(each.replays for each in model.decoders)
        return self._prompts.is_next(model.scope.history.call, decoded, replayer.replays)

    def _awaits_next_text(self, left: Sequence[tuple[int, int]]) -> bool:
        """Whether the inputs that have ``left`` a capture are a cache whose place is kept."""
        return self._cache.home_addresses().issuperset(at for _, at in left)

    def _follow(self, key: Key, args: Sequence[Any]) -> Slot | None:
        """A capture that has followed its arguments to new memory, as to the next text's cache."""
        ports, replayer = self._region.inputs, self._replayer
        for slot in replayer.slots_by_key.get(key, ()):
            capture, left = slot.capture, slot.left_by(args)
            moved, arrived = [i for i, _ in left], [(i, address(args[i])) for i, _ in left]
            if self._awaits_next_text(left) and not self._awaits_next_text(arrived):
                continue
            has_paid = capture.replays - slot.replays_at_move >= PAID
            is_alone = not (self._linked or capture.pool.loans.still_out(capture.spared))
            are_arguments = {ports[i].origin for i in moved} == {Origin.ARGUMENT}
            if has_paid and is_alone and are_arguments and slot.follow(args, moved):
                return slot if replayer.fits(slot, args) else None
        return None

    def _within_bounds(
        self, key: Key, args: Sequence[Any], mask: tuple[bool, ...], sighting: Sighting
    ) -> Slot | Uncaptured:
        """Capture, unless that fails or takes more memory than there is."""
        cache, device = self._cache, self._plan.device
        too_large = Uncaptured(reasons.too_large(cache.max_bytes), sighting, failed=True)
        copied = (a for a, static in zip(args, mask, strict=True) if not static)
        least = sighting.output_bytes + sum(extent(a) for a in copied if type(a) is torch.Tensor)
        if least > cache.limit(device):
            return too_large
        try:
            slot = self._capture(key, args, mask)
        except DeviceUnusable as error:
            raise QuiltError(reasons.unusable(self._region.name, error)) from error
        except torch.OutOfMemoryError:
            slot = None
        except Exception as error:  # whatever stopped the capture is kept as the fallback's reason
            cache.drop_empty_pools()
            return Uncaptured(reasons.failure(error), sighting, failed=True)
        if slot and cache.shrink_around(slot):
            return slot
        had_company = len(cache.slots) > (slot is not None)
        cache.give_back(device)
        if had_company and not sighting.overflowed:  # it may fit once the others are gone
            sighting.overflowed = True
            return Uncaptured(None, sighting)
        return too_large

    def _mask(self, args: Sequence[Any]) -> tuple[bool, ...]:
        """Which of these arguments a new capture would use in place."""
        used = (slot for slot in self.slots() if slot.capture.replays > 1)
        homes = self._cache.home_addresses()
        # That a cache has stayed in its home says nothing of one that is not there.
        proven = {i for slot in used for i, at in slot.static_addresses.items() if at not in homes}
        static = set(self._resident).difference(self._moving(self._resident, args, proven))
        if self._linked:
            held = self._cache.holders()
            static.update(i for i in self._linked if storage_id(args[i]) in held)
        return tuple(i in static for i in range(len(args)))

    def _moving(
        self, ports: Sequence[int], args: Sequence[Any], proven: Collection[int] = ()
    ) -> list[int]:
        homes = self._cache.home_addresses()
        moving = self._moves.moving(ports, args, self._cache.clock, proven)
        return [i for i in moving if not (homes and address(args[i]) in homes)]

    def still_needs_copies(self, slot: Slot, args: Sequence[Any]) -> bool:
        """Whether the inputs that ``slot`` copies against the plan fit it, and still need that."""
        if signature(slot.pick(args)) != slot.layouts:
            return False
        if any(storage_id(args[i]) in self._cache.lent for i in slot.not_lent):
            return False
        return len(self._moving(slot.moving, args)) == len(slot.moving)

    def blocked(self, args: Sequence[Any]) -> list[Slot]:
        """The captures that fit ``args``. As none was chosen, a loan is in the way of each."""
        peers = self._replayer.slots_by_key.get(self._replayer.keys.of(args), ())
        return [slot for slot in peers if self._replayer.fits(slot, args)]

    def _capture(self, key: Key, args: Sequence[Any], mask: tuple[bool, ...]) -> Slot:
        """Capture through the runner's ``capture`` method, and file the result."""
        self._blocked = [slot.capture.pool for slot in self.blocked(args)]
        reason = self.dropped_because or self._reason(key, args, mask)
        self._drop_outgrown(args)
        self._cache.make_room()
        try:
            capture = self._model.runner.capture(self._region, args, mask)
        finally:
            self._blocked = []
        if not isinstance(capture, Capture):
            raise Uncapturable(reasons.declined(capture))
        inputs = self._replayer.keys.describe(key)
        capture.key = CaptureKey(self._region.name, inputs, self._model.next_number())
        capture.reason, self.dropped_because, self._last_key = reason, None, key
        slot = self._slot(capture, key, args, mask)
        self._moves.settle(slot.static_addresses.items())
        self._cache.add(slot)
        return slot

    def build(
        self, args: Sequence[Any], mask: Sequence[bool], allocate: Allocate | None
    ) -> Capture:
        """What the runner's ``capture`` method does unless it is overridden."""
        self._replayer.keys.refuse_misfits(args)
        if len(mask) != len(args):
            raise QuiltError(f"The mask for {self._region.name} needs {len(args)} entries.")
        plan = self._plan
        # After a graph break, the model itself may call a graph again before it uses the results.
        if any(trace.kind == "break" for trace in self._model.scope.traces):
            plan = plan.without_views()
        # Nothing tells us when the user is done with a view, so no other replay may overwrite it.
        alone = OutputMode.VIEW in plan.outputs or not self._model.runner.share_pool
        lenders = {slot.capture.pool for slot in self._lenders(args, mask)}
        pool, lane = self._cache.pool_for(
            plan.device, self.first_lane, lenders, self._blocked, alone
        )
        copied: Collection[int] = self.lending.copied
        if lane is Lane.COPYING:
            copied = {i for i, mode in enumerate(plan.outputs) if mode is not OutputMode.VIEW}
        is_last = self._model.is_whole_backward(self._replayer)
        is_last = is_last and self._model.backward_is_last_reader()
        placement = Placement(pool, copied, self.lending.shields_gradients, is_last)
        return Capture(self._region, self._replayer.recorded, args, mask, plan, placement, allocate)

    @property
    def first_lane(self) -> Lane:
        """The lane that this region's work takes if it is free."""
        apart = self._plan.is_backward and self._model.gradients_outlive_forward
        return Lane.GRADIENTS if apart and not self.lending.shields_gradients else Lane.FIRST

    def _lenders(self, args: Sequence[Any], mask: Sequence[bool]) -> list[Slot]:
        held = self._cache.holders() if self._linked else {}
        found = {held.get(storage_id(args[i])) for i in self._linked if mask[i]}
        return [slot for slot in found if slot is not None]

    def _slot(self, capture: Capture, key: Key, args: Sequence[Any], asked: Sequence[bool]) -> Slot:
        mask = capture.static_mask
        own = [i for i, static in enumerate(mask) if static and i not in self._linked]
        pick = picker([i for i in (*self._resident, *self._linked) if not mask[i]])
        return Slot(
            capture,
            key,
            self._replayer.slots_by_key,
            {i: address(args[i]) for i in own},
            frozenset(storage_id(args[i]) for i in own),
            moving=[i for i in self._resident if not (mask[i] or asked[i])],
            not_lent=[i for i in self._linked if not (mask[i] or asked[i])],
            pick=pick,
            layouts=signature(pick(args)),
            lenders=self._lenders(args, mask),
            used=self._cache.clock,
            share=Fraction(1, self._model.decoders.get(self._replayer, 1)),
        )

    def _drop_outgrown(self, args: Sequence[Any]) -> None:
        """Free captures whose inputs have left. One used since they were last here takes turns."""
        clock, most_replays, places = self._cache.clock, None, []
        for slot in self.slots():
            left = slot.left_by(args)
            if not left or self._awaits_next_text(left):
                continue
            if slot.used < min(self._moves.last_here(i, args[i], clock) for i, _ in left):
                most_replays = max(most_replays or 0, slot.capture.replays)
                places += left
                self._cache.drop(reasons.OUTGROWN, slot)
        if most_replays is not None:
            self._moves.outgrown(places, most_replays)

    def _reason(self, key: Key, args: Sequence[Any], mask: Sequence[bool]) -> str:
        ports = self._region.inputs
        if self._blocked:
            return "an earlier call's outputs, such as saved activations, are still in use"
        if peers := self._replayer.slots_by_key.get(key):
            latest = max(peers, key=lambda slot: slot.used)
            for i, _ in latest.left_by(args):
                return f"{ports[i].name} {'moved' if mask[i] else 'keeps moving, and is copied'}"
            for i in (i for i in latest.moving if mask[i]):
                return f"{ports[i].name} has stopped moving"
            if latest.capture.overwrites_saved and not self._model.backward_is_last_reader():
                return "the saved activations are needed after this backward"
            for i in self._linked:
                return f"{ports[i].name} comes from another capture than before"
            return "a static input has another layout at the same address"
        if self._last_key is None:
            return reasons.FIRST
        if self._last_key == key:
            return "its last capture was evicted, or dropped with the capture that fed it"
        return self._replayer.keys.change(self._last_key, key)
