"""A private pool of torch's caching allocator, as memory that captures share."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchquilt._compat import capture as private
from torchquilt._compat.fields import identity_of, viewed_of
from torchquilt.runners.buffers.memory import Lendable, PoolMemory
from torchquilt.runners.cuda.graphs import Graphs, fit_for_a_pool
from torchquilt.runners.cuda.streams import (
    READERS,
    RecordStreamListener,
    on_side_stream,
    side_stream,
)
from torchquilt.runners.driver import RECORDING

#: A smaller pool is not worth the bookkeeping of running uncaptured work in it.
_WORTH_BORROWING = 1 << 25
#: A pool that keeps growing takes this many times its last growth at once.
_AHEAD = 4
#: By default captures take at most this part of the memory that the program has never needed,
#: but may always take this part of the device.
_OF_SPARE, _OF_DEVICE = 0.75, 0.01
#: The largest request that the allocator serves from its small segments.
_SMALL = 1 << 20
#: The attribute of an unpinned storage that holds what keeps its memory, as it owns none.
_KEEPER = "torchquilt_keeper"


class CudaPool(PoolMemory):
    """Unpinning frees a block in the allocator's books, and leaves its storage pointing there."""

    lends_results = reuses_inputs = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.handle = torch.cuda.graph_pool_handle()
        # A pool dies with its last graph, and its handle may not be used again after that.
        self._anchor = Graphs(device, self.handle)
        self._anchor.capture_nothing()
        self._listener = RecordStreamListener.shared()
        self._segments: list[dict[str, Any]] | None = None
        self._unpinned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        #: Its size when the latest capture began, and what the two before that added.
        self._last_size = self.reserved()
        self._rises: list[int] = []
        _POOLS.add(self)

    def note_change(self) -> None:
        """Something has been allocated here."""
        self._segments = None

    def _snapshot(self) -> list[dict[str, Any]]:
        if self._segments is None:
            # torch drops a reference to each argument that it does not own, which would free it.
            for argument in (*self.handle, False):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(argument))
            self._segments = torch.cuda.memory_snapshot(self.handle, include_traces=False)
        return self._segments

    def reserved(self) -> int:
        return sum(segment["total_size"] for segment in self._snapshot())

    def _owns(self, block: UntypedStorage) -> bool:
        """Whether ``block`` was allocated here, and is not a constant or an op's own memory."""
        start = block.data_ptr()
        inside = any(0 <= start - s["address"] < s["total_size"] for s in self._snapshot())
        return inside and private.has_standard_deleter(identity_of(block))

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        private.begin_allocate_to_pool(self.device.index, self.handle)
        try:
            yield
        finally:
            private.end_allocate_to_pool(self.device.index, self.handle)
            private.release_pool(self.device.index, self.handle)
            self.note_change()

    def take(self, sizes: Sequence[int]) -> list[UntypedStorage]:
        """Each capture begins by taking its input buffers."""
        self._grow_ahead()
        with on_side_stream(self.device), self._allocating():
            return super().take(sizes)

    def _grow_ahead(self) -> None:
        """Sizes that keep rising fit in no earlier segment. Give the next few one to share."""
        reserved = self.reserved()
        self._rises = [*self._rises[-1:], reserved - self._last_size]
        ahead = _AHEAD * self._rises[-1]
        if len(self._rises) > 1 and min(self._rises) > 0 and ahead <= reserved / 2:
            room = contextlib.suppress(torch.OutOfMemoryError)
            with room, on_side_stream(self.device), self._allocating():
                super().take([ahead])
        self._last_size = self.reserved()

    def unpin(self, block: UntypedStorage) -> bool:
        if self._owns(block):
            private.free_and_remove_deleter(identity_of(block))
            setattr(block, _KEEPER, self)
            self._unpinned.add(block)
        return True

    def close(self) -> None:
        if not (blocks := list(self._unpinned)):
            return
        free = self._take_all()
        for block in blocks:
            under = [each for each in free if _common_bytes(each, block) > 0]
            if sum(_common_bytes(each, block) for each in under) == block.nbytes():
                setattr(block, _KEEPER, under)

    def _take_all(self) -> list[UntypedStorage]:
        """Allocate what is free here. The allocator picks the best fit, so each size fills one."""
        self.note_change()
        sizes = []
        for segment in self._snapshot():
            for size in (b["size"] for b in segment["blocks"] if b["state"] == "inactive"):
                piece = _SMALL if segment["segment_type"] == "small" else size
                sizes += [min(piece, size - start) for start in range(0, size, piece)]
        with RECORDING, torch.cuda.stream(side_stream(self.device)), self._allocating():
            try:
                return super().take(sorted(sizes, reverse=True))
            except torch.OutOfMemoryError:  # it has been set to round sizes up
                return []

    def lendable(self, block: UntypedStorage, tensors: Collection[Tensor]) -> Lendable | None:
        # Any other user, such as an op's garbage, would hide a borrower by leaving later.
        known = {id(each) for t in tensors for each in (t, viewed_of(t)) if each is not None}
        if not self._owns(block) or private.storage_use_count(identity_of(block)) > 1 + len(known):
            return None
        vars(block)["_share_cuda_"] = partial(_share, weakref.ref(block))
        return Lendable(block, block)

    def probes(self, front: UntypedStorage, is_result: bool) -> list[Callable[[], object]]:
        found = super().probes(front, is_result)
        # The caller may hold the storage with no tensor, or may have given it other memory.
        return [*found, partial(sys.getrefcount, front), front.data_ptr] if is_result else found

    def note_readers(self, fronts: Sequence[UntypedStorage], queues: set[Any]) -> None:
        for front in fronts:
            setattr(front, READERS, queues)

    def is_worth_borrowing(self) -> bool:
        return self.reserved() >= _WORTH_BORROWING

    def borrow(self, work: Callable[[], Sequence[Any]]) -> tuple[Sequence[Any], bool]:
        before = self._allocated()
        with fit_for_a_pool(self.device), self._allocating():
            results = work()
        returned = {t.untyped_storage().data_ptr() for t in results if type(t) is Tensor}
        return results, self._allocated() <= before | returned

    def _allocated(self) -> set[int]:
        self.note_change()
        blocks = (block for segment in self._snapshot() for block in segment["blocks"])
        return {block["address"] for block in blocks if block["state"] == "active_allocated"}


def _common_bytes(first: UntypedStorage, second: UntypedStorage) -> int:
    """The size of their overlap, which is not positive if they have none."""
    end = min(each.data_ptr() + each.nbytes() for each in (first, second))
    return end - max(first.data_ptr(), second.data_ptr())


def _share(block: weakref.ref[UntypedStorage]) -> Any:
    """Another process is given a lent storage. We cannot see it let go, so the loan never ends."""
    storage = block()
    assert storage is not None
    _SHARED.append(storage)
    return UntypedStorage._share_cuda_(storage)


def spare_memory(device: torch.device, held: int, foreseen: int) -> float:
    """The default limit on a model's captures, of which ``held`` bytes exist."""
    free, total = torch.cuda.mem_get_info(device)
    others = sum(pool.reserved() for pool in list(_POOLS) if pool.device == device) - held
    ours = free + torch.cuda.memory_reserved(device) - max(others, 0)
    needed = max(torch.cuda.max_memory_allocated(device), foreseen)
    return max(_OF_SPARE * (ours - needed), _OF_DEVICE * total)


def free_memory(device: torch.device) -> float:
    """At least this much can be allocated outside the pools."""
    pooled = sum(pool.reserved() for pool in list(_POOLS) if pool.device == device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) - pooled
    free: int = torch.cuda.mem_get_info(device)[0]
    return free + max(cached, 0)


_POOLS: weakref.WeakSet[CudaPool] = weakref.WeakSet()
_SHARED: list[UntypedStorage] = []
