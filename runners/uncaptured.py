"""Calls that do not replay: warm-ups and fallbacks."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchquilt.regions.link import consumer
from torchquilt.runners.buffers.outputs import Storages, by_storage, storages_of
from torchquilt.runners.cache import caches_on
from torchquilt.runners.capture import as_traced
from torchquilt.runners.check import random_state
from torchquilt.runners.policy.admission import Sighting

if TYPE_CHECKING:
    from torchquilt.runners.replay import RegionReplayer

#: A run that lacks memory is tried again only if it writes to no more than this many bytes.
_MOST_UNDONE = 1 << 24
#: The seconds to wait for a model whose memory is needed. Its thread may be waiting for this one.
_PATIENCE = 10
#: The memory that is kept for the next text's cache, as a part of what the captures may hold.
_FOR_HOMES = 0.25


class Uncaptured(NamedTuple):
    """Why a call runs uncaptured."""

    #: The reason of a fallback. A warm-up has none.
    reason: str | None
    #: What is known of the call's key.
    sighting: Sighting | None = None
    warms_up: bool = False
    #: Whether a capture has just failed, for ``reason``.
    failed: bool = False
    #: Whether the reason is the same for all of a graph's regions, and is given once.
    is_general: bool = False


def run_plain(replayer: RegionReplayer, args: Sequence[Any]) -> Sequence[Any]:
    """The region's work, with nothing else."""
    with as_traced():
        return _work(replayer, args)


def _work(replayer: RegionReplayer, args: Sequence[Any]) -> Sequence[Any]:
    function = replayer.__wrapped__
    return consumer(function)(args) if isinstance(args, list) else function(*args)


def run_uncaptured(replayer: RegionReplayer, args: Sequence[Any], why: Uncaptured) -> Sequence[Any]:
    """Run the region for real, report a fallback, and note what a later capture must know."""
    sighting = why.sighting
    # If the plain run fails as the capture did, the fault is the call's: no warning is due,
    # and the key may be tried again.
    reports_after = why.failed and not replayer.model.scope.strict
    if not reports_after:
        _report(replayer, why)
    work = partial(_warm_up if why.warms_up else run_plain, replayer, args)
    if sighting is None:
        return work()
    given = storages_of(args)
    run = partial(_in_idle_memory, replayer, given, work, None if why.failed else sighting)
    results = _within_memory(replayer, args, run, sighting)
    if why.warms_up:
        sighting.threads.add(threading.get_ident())
        sighting.output_bytes = _new_bytes(results, given)
    if reports_after:
        sighting.failure = why.reason
        _report(replayer, why)
    return _housed(replayer, results, given) if replayer in replayer.model.cache_makers else results


def _housed(replayer: RegionReplayer, results: Sequence[Any], given: Storages) -> Sequence[Any]:
    cache, device = replayer.model.cache, replayer.plan.device
    positions, count = replayer.model.cache_makers[replayer]
    with cache.lock, contextlib.suppress(torch.OutOfMemoryError):
        room = _FOR_HOMES * cache.limit(device)
        return cache.homes(device).house(results, positions, given, count, room)
    return results


def _warm_up(replayer: RegionReplayer, args: Sequence[Any]) -> Sequence[Any]:
    with as_traced():
        driver, device = replayer.driver, replayer.plan.device
        if isinstance(args, list) and driver.takes_closures:
            return driver.warm_up(partial(_work, replayer, args), (), device)
        return driver.warm_up(replayer.__wrapped__, args, device)


def _report(replayer: RegionReplayer, why: Uncaptured) -> None:
    if why.reason is not None:
        region, replayer.refusal = replayer.region, why.reason
        where = region.name.rpartition(".")[0] if why.is_general else region.name
        source = None if why.is_general else next(iter(region.source), None)
        with replayer.model.cache.lock:
            replayer.model.scope.fall_back(where, why.reason, source)


def _within_memory(
    replayer: RegionReplayer,
    args: Sequence[Any],
    work: Callable[[], Sequence[Any]],
    sighting: Sighting,
) -> Sequence[Any]:
    """Run ``work``. If it lacks memory that any model's captures hold, it gets that memory."""
    device = replayer.plan.device
    if device.type == "cpu" or not caches_on(device):
        return work()
    undo = _undoer(replayer, args)
    # Work that cannot be run twice needs room beforehand. Its inputs' size is the estimate.
    if undo is None and replayer.driver.free_memory(device) < _bytes(args):
        _make_room(replayer, sighting)
    try:
        return work()
    except torch.OutOfMemoryError:
        _make_room(replayer, sighting)
        if undo is None:
            raise
    # Out here, the traceback has let go of what the first try had allocated.
    undo()
    return work()


def _make_room(replayer: RegionReplayer, sighting: Sighting) -> None:
    sighting.overflowed = True
    for cache in caches_on(replayer.plan.device):
        if cache.lock.acquire(timeout=_PATIENCE):
            try:
                if not cache.busy:  # else this call comes from inside one of its replays
                    cache.note_shortage(replayer.plan.device)
            finally:
                cache.lock.release()


def _bytes(values: Sequence[Any]) -> int:
    return sum(v.numel() * v.element_size() for v in values if isinstance(v, Tensor))


def _in_idle_memory(
    replayer: RegionReplayer,
    given: Storages,
    work: Callable[[], Sequence[Any]],
    sighting: Sighting | None,
) -> Sequence[Any]:
    """Run ``work`` in a pool, if that saves holding the same memory twice."""
    cache, lending = replayer.model.cache, replayer.recorder.lending
    if sighting and not (sighting.failure or sighting.overflowed):
        with cache.lock:
            if pool := cache.pool_to_borrow(replayer.plan.device, replayer.recorder.first_lane):
                try:
                    cache.busy = True
                    results, is_clean = pool.borrow(work, partial(lending.split, given=given))
                finally:
                    cache.busy = False
                sighting.overflowed = not cache.note_borrowed(pool, is_clean)
                return results
    results = work()
    cache.has_run_outside = True
    lending.watch(results, given)
    return results


def _undoer(replayer: RegionReplayer, args: Sequence[Any]) -> Callable[[], None] | None:
    """What takes back a run's writes and random draws. None if it frees or writes much."""
    device, ports = replayer.plan.device, replayer.region.inputs
    written = [value for port, value in zip(ports, args, strict=True) if port.mutated]
    if isinstance(args, list) or _bytes(written) > _MOST_UNDONE:
        return None
    contents, state = [value.clone() for value in written], random_state(device)

    def undo() -> None:
        torch.get_device_module(device).set_rng_state(state, device)
        for value, content in zip(written, contents, strict=True):
            value.data.copy_(content)

    return undo


def _new_bytes(results: Sequence[Any], given: Storages) -> int:
    groups = by_storage(results, given)
    return sum(next(iter(group.values())).untyped_storage().nbytes() for group in groups)
