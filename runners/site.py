"""The callable that stands in for a region: warm up, capture, replay or fall back."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchquilt.errors import QuiltError
from torchquilt.regions.link import Joined
from torchquilt.regions.region import Region
from torchquilt.runners.admission import CHANGING, Admission, Sighting
from torchquilt.runners.cache import Slot
from torchquilt.runners.capture import as_traced
from torchquilt.runners.check import checked
from torchquilt.runners.driver import DeviceUnusable, GraphDriver
from torchquilt.runners.inputs import Uncapturable, signature
from torchquilt.runners.keys import Key, Keys
from torchquilt.runners.memory import storage_id
from torchquilt.runners.plan import Plan
from torchquilt.runners.recorder import LANES, Recorder

if TYPE_CHECKING:
    from torchquilt.runners.tenant import Tenant

_ENTANGLED = "an input that it writes to shares memory with another input, and a copy would not"


class _Plain(Exception):
    """This call runs uncaptured. With a ``reason`` it is a fallback; without, a warm-up."""

    def __init__(self, reason: str | None = None) -> None:
        self.reason = reason


class Site:
    """One region, or run of regions, at one place in a program. Call it with the region's inputs.

    It does not record autograd history: it is the inside of a compiled graph.
    """

    def __init__(self, tenant: Tenant, region: Region, plan: Plan) -> None:
        self.region, self.plan = region, plan
        #: What runs the region uncaptured.
        self.__wrapped__ = region.callable
        wires, results = [p.wire for p in region.inputs], [p.node for p in region.outputs]
        #: The same, in the form that tells a driver which inputs it writes to.
        self.recorded = region.callable
        if not region.parts:
            self.recorded = Joined(region.name, wires, [region], results)
        self.tenant, self._cache, self._stats = tenant, tenant.cache, tenant.scope.stats
        self._arity = len(region.inputs)
        self._keys = Keys(region, plan)
        self._shelf: dict[Hashable, list[Slot]] = {}
        self._replays = 0
        self._shown: Slot | None = None
        self.forget()

    def __repr__(self) -> str:
        return f"<callable of {self.region.name}({', '.join(p.name for p in self.region.inputs)})>"

    def forget(self) -> None:
        """Start again, as before the first call. The cache has dropped the captures."""
        self._admission = Admission()
        self.recorder = Recorder(self.tenant, self, self._keys, self._shelf)

    @functools.cached_property
    def driver(self) -> GraphDriver:
        """The driver. Planning does not need it, so a plan can be made with no such device."""
        return self._cache.driver(self.plan.device)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self(*args)
        if len(args) != self._arity:
            self._keys.refuse_misfits(args)
        cache = self._cache
        if cache.closed or self.driver.is_capturing(self.plan.device):
            return self._run(args)
        try:
            with cache.lock:
                if cache.busy:
                    raise _Plain("it was called from inside one of its own model's replays")
                try:
                    cache.busy = True
                    return self._replay(args)
                finally:
                    cache.busy = False
        except _Plain as plain:
            reason = plain.reason
        except _Failed as failed:
            return self._after_failure(args, failed)
        if reason is None:
            return self._warm_up(args)
        self._fall_back(reason)
        return self._run(args)

    def _replay(self, args: Sequence[Any]) -> list[Any]:
        cache = self._cache
        cache.clock += 1
        try:
            key = self._keys.of(args)
            slot, lent = self._find(key, args)
        except (TypeError, AttributeError):
            self._keys.refuse_misfits(args)
            raise
        slot = slot or self._capture(key, args, lent)
        capture = slot.capture
        if capture.inputs.entangled(args):
            raise _Plain(_ENTANGLED)
        if slot is not self._shown:
            self._shown = slot
            self.tenant.show(self, slot)
        slot.used = cache.clock
        self._replays += 1
        self._stats.replays += 1
        if self.tenant.runner.check:
            return checked(self.region, self.__wrapped__, capture.replay, args, self.plan.device)
        return capture.replay(args)

    def _find(self, key: Key, args: Sequence[Any]) -> tuple[Slot | None, int]:
        """A capture that fits and is free, and how many others fit but have lent their outputs."""
        lent = 0
        for slot in self._shelf.get(key, ()):
            capture = slot.capture
            if not capture.inputs.unmoved(args) or (slot.layouts and not self._needs(slot, args)):
                continue
            if capture.is_lent():
                lent += 1
            elif capture.pool.would_destroy(capture.place):
                self.recorder.leave_pool(slot)
                return self._find(key, args)
            elif not slot.spills or lent >= LANES:
                return slot, lent
        return None, lent

    def _needs(self, slot: Slot, args: Sequence[Any]) -> bool:
        """Whether the inputs that ``slot`` copies against the plan fit it, and still need that."""
        if signature(slot.pick(args)) != slot.layouts:
            return False
        if any(storage_id(args[i]) in self._cache.lent for i in slot.loose):
            return False
        restless = self.recorder.moves.restless(slot.restless, args, self._cache.clock)
        return len(restless) == len(slot.restless)

    def _capture(self, key: Key, args: Sequence[Any], lent: int) -> Slot:
        self._keys.refuse_misfits(args)
        admission = self._admission
        sighting = admission.miss(key, self._replays)
        if sighting.failure:
            raise _Plain(sighting.failure)
        mask = self.recorder.mask(args)
        warm = sighting.threads
        if not warm or (self.driver.warms_up_per_thread and threading.get_ident() not in warm):
            if admission.is_wary:
                self._fall_back(CHANGING)
            raise _Plain()
        evicts = self._cache.is_full
        charged = evicts or key not in self._shelf
        if charged and not admission.admits(sighting):
            raise _Plain(CHANGING)
        if self.recorder.expects_better(mask):
            raise _Plain()
        self.tenant.check_names_once()
        try:
            slot = self.recorder.record(key, args, mask, lent)
        except DeviceUnusable as error:
            raise QuiltError(
                f"Capturing {self.region.name} failed. {error}. Restart the process, and keep the "
                "op at fault out of captures: override can_capture in a subclass of the runner."
            ) from error
        except Exception as error:  # whatever stopped the capture is kept as the fallback's reason
            raise _Failed(sighting, error) from error
        if charged:
            admission.charge(sighting, evicts)
        self.tenant.announce(slot.capture)
        return slot

    def _warm_up(self, args: Sequence[Any]) -> Sequence[Any]:
        key = self._keys.of(args)
        with as_traced():
            results = self.driver.warm_up(self.__wrapped__, args, self.plan.device)
        self._admission.warmed(key, threading.get_ident())
        return results

    def _after_failure(self, args: Sequence[Any], failed: _Failed) -> Sequence[Any]:
        """If the plain run fails too, the fault is the call's, and the key may be tried again."""
        if self.tenant.scope.strict:
            self._fall_back(failed.reason)
        results = self._run(args)
        failed.sighting.failure = failed.reason
        self._fall_back(failed.reason)
        return results

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        with as_traced():
            return self.__wrapped__(*args)

    def _fall_back(self, reason: str) -> None:
        with self._cache.lock:
            source = next(iter(self.region.source), None)
            self.tenant.scope.fall_back(self.region.name, reason, source)


class _Failed(Exception):
    """A capture could not be made."""

    def __init__(self, sighting: Sighting, error: Exception) -> None:
        self.sighting = sighting
        message = str(error).strip().partition("\n")[0]
        known = isinstance(error, Uncapturable | QuiltError)
        self.reason = (
            message if known else f"capturing it failed: {type(error).__name__}: {message}"
        )
