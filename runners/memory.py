"""Where a tensor's elements lie, and tensors that lie in the same place."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt._compat import capture as private

#: The address of a tensor's first element.
address: Callable[[Tensor], int] = Tensor.data_ptr


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes the items at ``indices`` out of a tuple, in one native call."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def storage_id(tensor: Tensor) -> int:
    """A number that is the same for all tensors on one storage, while that storage lives."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their extent, each once, in any order of the dimensions."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return tensor.numel() == 0
        expected *= size
    return True


class Layout(NamedTuple):
    """How a tensor reads the bytes that start at its address."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    conj: bool
    neg: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        """The layout that ``tensor`` has."""
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def on(self, storage: torch.UntypedStorage, start: int) -> Tensor:
        """A tensor ``start`` bytes into ``storage``, which autograd relates to no other."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, start // self.dtype.itemsize, self.shape, self.strides)
        tensor = tensor.conj() if self.conj else tensor
        return private.neg_view(tensor) if self.neg else tensor


def start_of(tensor: Tensor) -> int:
    """How many bytes into its storage a tensor starts."""
    return int(tensor.storage_offset()) * tensor.element_size()


def alias(tensor: Tensor, storage: torch.UntypedStorage | None = None) -> Tensor:
    """``tensor`` without its history or version, on its own storage or at its place in another."""
    storage = tensor.untyped_storage() if storage is None else storage
    return Layout.of(tensor).on(storage, start_of(tensor))


class Spans:
    """The address ranges of some tensors, each with a number, for quick look-up."""

    def __init__(self, tensors: Iterable[tuple[int, Tensor]]) -> None:
        found = ((address(tensor), extent(tensor), number) for number, tensor in tensors)
        self.spans = sorted((start, start + size, number) for start, size, number in found if size)
        self._starts = [start for start, _, _ in self.spans]
        self._furthest = list(itertools.accumulate(((e, n) for _, e, n in self.spans), max))

    def touches(self, start: int, end: int) -> bool:
        """Whether any range shares a byte with this one."""
        before = bisect.bisect_left(self._starts, end)
        return before > 0 and self._furthest[before - 1][0] > start

    def around(self, start: int, end: int) -> int | None:
        """The number of a range that holds all of this one."""
        before = bisect.bisect_right(self._starts, start)
        reach, number = self._furthest[before - 1] if before else (0, None)
        return number if reach >= end else None

    def clusters(self) -> list[list[int]]:
        """The numbers, grouped so that ranges which share bytes are together, lowest first."""
        groups: list[list[int]] = []
        for position, (start, _, number) in enumerate(self.spans):
            if position == 0 or start >= self._furthest[position - 1][0]:
                groups.append([])
            groups[-1].append(number)
        return groups


def by_dtype(tensors: Iterable[tuple[int, Tensor]]) -> list[tuple[list[int], list[Tensor]]]:
    """Numbered tensors in batches that one fused copy can take."""
    batches: dict[Any, tuple[list[int], list[Tensor]]] = {}
    for number, tensor in tensors:
        numbers, members = batches.setdefault((tensor.dtype, tensor.device), ([], []))
        numbers.append(number)
        members.append(tensor)
    return list(batches.values())
