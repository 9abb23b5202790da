"""The path of a call: find its capture, copy in, launch, and hand the results out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchquilt._compat import capture as private
from torchquilt.regions.link import Joined
from torchquilt.regions.region import Region
from torchquilt.runners.buffers.inputs import Key
from torchquilt.runners.cache import Slot
from torchquilt.runners.check import check_against, run_on_copies
from torchquilt.runners.driver import GraphDriver
from torchquilt.runners.policy.keys import Keys
from torchquilt.runners.policy.plan import Plan
from torchquilt.runners.recorder import Recorder
from torchquilt.runners.uncaptured import Uncaptured, run_plain, run_uncaptured

if TYPE_CHECKING:
    from torchquilt.runners.model_captures import ModelCaptures

_NESTED = Uncaptured("it was called from inside one of its own model's replays")
_ENTANGLED = Uncaptured(
    "an input that it writes to shares memory with another input, and a copy would not"
)


class RegionReplayer:
    """The callable of one region, or run of regions. Call it with the region's inputs.

    It does not record autograd history: it is the inside of a compiled graph.
    """

    def __init__(self, model: ModelCaptures, region: Region, plan: Plan) -> None:
        self.model, self.region, self.plan = model, region, plan
        #: What runs the region uncaptured.
        self.__wrapped__ = region.callable
        wires, results = [p.wire for p in region.inputs], [p.node for p in region.outputs]
        #: The same, in the form that tells a driver which inputs it writes to.
        self.recorded = region.callable
        if not region.parts:
            self.recorded = Joined(region.name, wires, [region], results)
        self.keys = Keys(region, plan)
        self.slots_by_key: dict[Key, list[Slot]] = {}
        self.replays = 0
        #: Why the latest call that should have replayed did not.
        self.refusal: str | None = None
        self._cache, self._stats = model.cache, model.scope.stats
        self._saves = plan.direction == "fwd"
        self._arity = len(region.inputs)
        self._shown: Slot | None = None
        self.recorder = Recorder(self)

    def __repr__(self) -> str:
        return f"<callable of {self.region.name}({', '.join(p.name for p in self.region.inputs)})>"

    @functools.cached_property
    def driver(self) -> GraphDriver:
        """The driver. Planning does not need it, so a plan can be made with no such device."""
        return self._cache.driver(self.plan.device)

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.consume(args)

    def consume(self, args: Sequence[Any]) -> Sequence[Any]:
        """The call. If it runs uncaptured, it empties ``args`` where that is a list."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.consume(args)
        if len(args) != self._arity:
            self.keys.refuse_misfits(args)
        cache = self._cache
        if cache.closed or self.driver.is_capturing(self.plan.device):
            return run_plain(self, args)
        with cache.lock:
            if cache.busy:
                return run_uncaptured(self, args, _NESTED)
            try:
                cache.busy = True
                outcome = self._replay(args)
            finally:
                cache.busy = False
        return run_uncaptured(self, args, outcome) if isinstance(outcome, Uncaptured) else outcome

    def _replay(self, args: Sequence[Any]) -> list[Any] | Uncaptured:
        self._cache.clock += 1
        slot = self._find(args) or self.recorder.record(args)
        if isinstance(slot, Uncaptured):
            return slot
        capture = slot.capture
        inputs, outputs, loans = capture.inputs, capture.outputs, capture.pool.loans
        if inputs.entangled(args):
            return _ENTANGLED
        expected = run_on_copies(self, args) if self.model.runner.check else None
        if self._saves and private.saved_tensor_hooks(True):
            self.model.saved_may_be_kept = True
        if slot is not self._shown:
            self._shown = slot
            self.model.show(self, slot)

        loans.take_turn()
        inputs.copy_in(args)
        capture.recording.replay()
        inputs.copy_back(args)
        loans.lend(outputs.loans)
        results = outputs.hand_out(args)

        slot.used = self._cache.clock
        capture.replays += 1
        self.replays += 1
        self._stats.replays += 1
        if expected:
            check_against(expected, self, results, args)
        return results

    def _find(self, args: Sequence[Any]) -> Slot | None:
        """A capture that fits ``args``, and that would overwrite nothing which is in use."""
        try:
            for slot in self.slots_by_key.get(self.keys.of(args), ()):
                capture = slot.capture
                if self.fits(slot, args) and not capture.pool.loans.still_out(capture.spared):
                    return slot
        except (TypeError, AttributeError):
            self.keys.refuse_misfits(args)
            raise
        return None

    def fits(self, slot: Slot, args: Sequence[Any]) -> bool:
        """Whether ``slot``, which has their key, finds ``args`` as it needs them."""
        if slot.capture.overwrites_saved and not self.model.backward_is_last_reader():
            return False
        return slot.capture.inputs.unmoved(args) and (
            not slot.layouts or self.recorder.still_needs_copies(slot, args)
        )
