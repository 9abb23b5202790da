"""Let a recording use the memory of its inputs after its last read of them, as eager does."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from torchquilt.runners.buffers.layout import frozen
from torchquilt.runners.buffers.memory import PoolMemory


class Reuse:
    """Inputs for one recording. A block is unpinned when the work drops the last input in it.

    Args:
        blocks: by position, the block that holds each input which may be overwritten.
    """

    def __init__(
        self, values: Sequence[Any], blocks: Mapping[int, UntypedStorage], memory: PoolMemory
    ) -> None:
        self._values, self._memory = values, memory
        #: The list to give to the work, which should empty it.
        self.args = list(values)
        positions = [i for i in blocks if values[i].numel()]
        for i, tensor in zip(positions, frozen([values[i] for i in positions]), strict=True):
            self.args[i] = tensor
        #: For each block, the positions of the inputs in it that are still in use.
        self._users: dict[UntypedStorage, set[int]] = {}
        self._tensors = {i: weakref.ref(self.args[i]) for i in positions}
        self._storages = {}
        for i in positions:
            self._users.setdefault(blocks[i], set()).add(i)
            dropped = partial(self._dropped, blocks[i], i)
            self._storages[i] = weakref.ref(self.args[i].untyped_storage(), dropped)

    def _dropped(self, block: UntypedStorage, position: int, _: object) -> None:
        self._users[block].remove(position)
        if not self._users[block]:
            self._memory.unpin(block)

    def survivors(self) -> list[Any]:
        """The inputs, with None for those that were dropped: an output may lie in their place."""
        found = list(self._values)
        for i, storage in self._storages.items():
            tensor: Tensor | None = self._tensors[i]()
            found[i] = None if storage() is None else found[i] if tensor is None else tensor
        return found

    def __enter__(self) -> Reuse:
        return self

    def __exit__(self, *error: object) -> None:
        self._storages.clear()
        self._users.clear()
