"""Where a tensor's elements lie, and tensors that lie in the same place."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt._compat import capture as private
from torchquilt._compat.fields import identity_of

#: The address of a tensor's first element.
address: Callable[[Tensor], int] = Tensor.data_ptr
#: The dtypes that torch's fused copy takes on every device. It refuses uint64, for one.
_FUSED_COPY = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.complex64, torch.complex128),
}


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes the items at ``indices`` out of a tuple, in one native call."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def storage_id(tensor: Tensor) -> int:
    """A number that is the same for all tensors on one storage, while that storage lives."""
    return identity_of(tensor.untyped_storage())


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


def storage_at(start: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over these addresses. It does not own them, so it keeps nothing alive."""
    storage: torch.UntypedStorage = private.storage_from_pointer(start, device, size)
    return storage


def frozen(tensors: Sequence[Tensor]) -> list[Tensor]:
    """``tensors`` as bare addresses, which is all that a recording knows of them.

    Those that share memory share a storage. They are valid only while someone else owns it.
    """
    found = {
        i: t.new_empty_strided(t.shape, t.stride()) for i, t in enumerate(tensors) if not t.numel()
    }
    for cluster in Spans(enumerate(tensors)).clusters():
        members = [tensors[i] for i in cluster]
        widest = max(member.element_size() for member in members)
        start = address(members[0]) - min(start_of(members[0]), address(members[0]) % widest)
        size = max(address(member) + extent(member) for member in members) - start
        storage = storage_at(start, size, members[0].device)
        for i, member in zip(cluster, members, strict=True):
            found[i] = Layout.of(member).on(storage, address(member) - start)
    return [found[i] for i in range(len(tensors))]


def alias(tensor: Tensor, storage: torch.UntypedStorage | None = None) -> Tensor:
    """``tensor`` without its history or version, on its own storage or at its place in another."""
    storage = tensor.untyped_storage() if storage is None else storage
    return Layout.of(tensor).on(storage, start_of(tensor))


def related(
    storage: torch.UntypedStorage, tensors: Collection[Tensor], shift: int = 0
) -> list[Tensor]:
    """``tensors`` in another storage. They share a version, so autograd sees a write to any."""
    first, *others = tensors
    base = Layout.of(first).on(storage, start_of(first) + shift)
    distances = (start_of(other) - start_of(first) for other in others)
    views = (
        view_of(base, Layout.of(other), at) for other, at in zip(others, distances, strict=True)
    )
    return [base, *map(Tensor.detach, views)]


def view_of(base: Tensor, layout: Layout, shift: int) -> Tensor:
    """The tensor that starts ``shift`` bytes after ``base``, as a view of it if torch allows."""
    if layout.dtype is base.dtype and (layout.conj, layout.neg) == (base.is_conj(), base.is_neg()):
        offset = base.storage_offset() + shift // layout.dtype.itemsize
        return base.as_strided(layout.shape, layout.strides, offset)
    return layout.on(base.untyped_storage(), start_of(base) + shift)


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


class Batch(NamedTuple):
    """Tensors of one dtype, with their positions, and a function that copies them in one call."""

    positions: list[int]
    tensors: list[Tensor]
    #: Takes the targets, then the sources.
    copy: Callable[[Sequence[Tensor], Sequence[Tensor]], object]


def batches(tensors: Iterable[tuple[int, Tensor]]) -> list[Batch]:
    """Numbered tensors, grouped for copying."""
    found: dict[torch.dtype, Batch] = {}
    for position, tensor in tensors:
        copy = private.foreach_copy_ if tensor.dtype in _FUSED_COPY else _copy_each
        batch = found.setdefault(tensor.dtype, Batch([], [], copy))
        batch.positions.append(position)
        batch.tensors.append(tensor)
    return list(found.values())


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
