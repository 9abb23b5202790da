"""Recorded work as data: buffers, views of them, and the steps that read and write those."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchquilt._compat.fields import schema_of
from torchquilt.runners.cpu.kernel import Kernel


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. Inputs, constants and outputs have a storage; the rest lie in an arena."""

    bytes: int
    storage: torch.UntypedStorage | None = None
    start: int = 0


@dataclass(slots=True)
class View:
    """A tensor's place in a buffer. Strides and the offset count elements."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def bytes(self) -> int:
        """The size of its elements together."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a block of memory, in any order, with no gap or overlap."""
        filled = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != filled:
                return 0 in self.shape
            filled *= size
        return True

    @property
    def is_whole(self) -> bool:
        """Whether it holds each byte of its buffer once."""
        return self.bytes == self.buffer.bytes and self.is_dense

    def address(self, arena: torch.UntypedStorage) -> int:
        """Where its first element is."""
        storage = arena if self.buffer.storage is None else self.buffer.storage
        return storage.data_ptr() + self.buffer.start + self.offset * self.dtype.itemsize

    def tensor(self, arena: torch.UntypedStorage | None = None) -> torch.Tensor:
        """A tensor over it that shares no version counter and no history with any other."""
        storage: Any = arena if self.buffer.storage is None else self.buffer.storage
        if storage.nbytes() != self.buffer.bytes:
            # Operators such as slice_scatter see a tensor's whole storage, and its offset in that.
            storage = storage[self.buffer.start : self.buffer.start + self.buffer.bytes]
        blank = torch.empty(0, dtype=self.dtype, device="cpu")
        return blank.set_(storage, self.offset, self.shape, self.strides)


@dataclass(eq=False, slots=True)
class Step:
    """One call of a ``Kernel``, an operator or an opaque callable, with views for tensors.

    ``results`` is what it returned, flattened. ``made`` are the results in memory of their own,
    and ``written`` the arguments that it may change.
    """

    function: Kernel | Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    written: Sequence[View] = ()
    results: Sequence[Any] = ()
    made: Sequence[View] = ()

    def views(self) -> list[View]:
        """Every view that it touches."""
        values = self.args  # a kernel's are flat, and it makes nothing
        if not isinstance(self.function, Kernel):
            values = flatten([self.args, list(self.kwargs.values()), self.made])
        return [value for value in values if type(value) is View]

    def named(self) -> dict[str, Any]:
        """An operator's arguments by name, defaults included."""
        op: Any = self.function
        arguments = schema_of(op).arguments
        named = {argument.name: argument.default_value for argument in arguments}
        return named | dict(zip(named, self.args, strict=False)) | dict(self.kwargs)


def region_starts(name: str) -> None:
    """The function of a step that only marks where the steps of a region begin."""


def broadcast(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> list[int]:
    """The strides after expanding to ``target``. A dimension of size 1 gets 1, whatever it had."""
    own = [0 if size == 1 else step for size, step in zip(shape, strides, strict=True)]
    padded = [0] * (len(target) - len(own)) + own
    return [1 if size == 1 else step for size, step in zip(target, padded, strict=True)]


def flatten(value: Any) -> list[Any]:
    """The leaves of nested lists and tuples."""
    if not isinstance(value, (list, tuple)):
        return [value]
    leaves = []
    for item in value:
        if isinstance(item, (list, tuple)):
            leaves += flatten(item)
        else:
            leaves.append(item)
    return leaves


def replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """``value`` with ``change`` applied to each leaf of type ``kind``."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (list, tuple)):
        items = [replace(item, kind, change) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, dict):
        return {name: replace(item, kind, change) for name, item in value.items()}
    return value
