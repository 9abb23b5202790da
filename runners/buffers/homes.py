"""Put each text's new cache where the last one was, so that the captures on it still fit."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage

from torchquilt.runners.buffers.layout import Layout, is_dense
from torchquilt.runners.buffers.outputs import Storages, by_storage
from torchquilt.runners.buffers.pool import Pool

#: How many caches have a home. A loop holds its last result while it asks for the next.
_CACHES = 2


@dataclass(eq=False)
class _Home:
    block: UntypedStorage
    #: The storage that the caller was given. The block is the caller's while that lives.
    tenant: weakref.ref[UntypedStorage] | None = None
    #: The streams on which work on it may be queued.
    queues: set[Any] = field(default_factory=set)


class Homes:
    """The memory for one model's caches on one device. A block has one tenant at a time."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._homes: list[_Home] = []

    def addresses(self) -> set[int]:
        """Where the tenants lie, and later ones will."""
        return {home.block.data_ptr() for home in self._homes}

    def house(
        self,
        results: Sequence[Any],
        positions: Sequence[int],
        given: Storages,
        count: int,
        room: float,
    ) -> list[Any]:
        """``results``, with those at ``positions`` moved into free blocks while there are any.

        A whole cache has ``count`` tensors. All the blocks may take ``room`` bytes.
        """
        results = list(results)
        alone = {i for group in by_storage(results, given) if len(group) == 1 for i in group}
        room -= sum(home.block.nbytes() for home in self._homes)
        here = (i for i in positions if i in alone and results[i].device == self._pool.device)
        movable = [i for i in here if _fills_storage(results[i])]
        for i, home in zip(movable, self._free(_CACHES * count), strict=False):
            missing = results[i].nbytes - home.block.nbytes()
            if missing > max(room, 0):
                break
            room -= max(missing, 0)
            results[i] = self._move_in(home, results[i])
        return results

    def _free(self, most: int) -> Iterator[_Home]:
        yield from (home for home in self._homes if home.tenant is None or home.tenant() is None)
        while len(self._homes) < most:
            self._homes.append(_Home(UntypedStorage(0, device=self._pool.device)))
            yield self._homes[-1]

    def _move_in(self, home: _Home, tensor: Tensor) -> Tensor:
        driver, device = self._pool.driver, self._pool.device
        while home.queues:
            driver.follow(device, home.queues.pop())
        home.queues.add(driver.follow(device, None))
        if home.block.nbytes() < tensor.nbytes:
            home.block = UntypedStorage(tensor.nbytes, device=device)
        # It has the tensor's own size, so nothing that an earlier tenant wrote can be reached.
        front = home.block[0 : tensor.nbytes]
        home.tenant = weakref.ref(front)
        self._pool.memory.note_readers([front], home.queues)
        return Layout.of(tensor).on(front, 0).copy_(tensor)


def _fills_storage(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes
