"""What a device can do with the memory that its recordings share."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchquilt._compat import capture as private
from torchquilt._compat.fields import identity_of


class Lendable(NamedTuple):
    """One storage of a recording's outputs, made ready to leave without a copy."""

    #: What leaves. Every tensor on it counts as a use, whatever view or autograd node keeps it.
    front: UntypedStorage
    #: What was allocated, which ``PoolMemory.unpin`` takes.
    block: UntypedStorage


class PoolMemory:
    """The base of the pools that our drivers make. It also stands for a plugin driver's pool.

    A block is pinned from its allocation until ``unpin``: later recordings keep out of it until
    then, and may write to it afterwards. Here nothing is ever unpinned.
    """

    #: Whether a lent tensor can do all that one of the caller's own can, such as be resized.
    lends_results = False
    #: Whether the recording that is being made can use a block as soon as it is unpinned.
    reuses_inputs = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def reserved(self) -> int | None:
        """The bytes that the pool takes from the device. None where only its recordings know."""
        return None

    def take(self, sizes: Sequence[int]) -> list[UntypedStorage]:
        """Pinned blocks."""
        return [UntypedStorage(size, device=self.device) for size in sizes]

    def unpin(self, block: UntypedStorage) -> bool:
        """Let later recordings use ``block``'s memory too. Returns whether they may."""
        return False

    def close(self) -> None:
        """Nothing will run here again, so a block that is still in use need keep only itself."""

    def lendable(self, block: UntypedStorage, tensors: Collection[Tensor]) -> Lendable | None:
        """``block``, in which ``tensors`` lie, ready to be lent; None if it must be copied."""
        return Lendable(block[0 : block.nbytes()], block)

    def probes(self, front: UntypedStorage, is_result: bool) -> list[Callable[[], object]]:
        """Quick functions, of which one changes its answer while ``front`` is not back."""
        return [partial(private.storage_use_count, identity_of(front))]

    def note_readers(self, fronts: Sequence[UntypedStorage], queues: set[Any]) -> None:
        """Add to ``queues`` each one that the borrower says is at work on these storages."""

    def is_worth_borrowing(self) -> bool:
        """Whether work that runs uncaptured should go through ``borrow``."""
        return False

    def borrow(self, work: Callable[[], Sequence[Any]]) -> tuple[Sequence[Any], bool]:
        """Run ``work`` in the unpinned memory. Also says whether its results are all it left."""
        return work(), True
