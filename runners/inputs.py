"""A capture's inputs: check those that it uses in place, and copy the others in and back."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat import capture as private
from torchquilt.regions.port import Port
from torchquilt.runners import stamps
from torchquilt.runners.memory import Spans, address, alias, by_dtype, extent, picker, storage_id

_dtype, _shape, _device = attrgetter("dtype"), attrgetter("shape"), attrgetter("device")


class Uncapturable(Exception):
    """These inputs cannot be captured. The message is the reason, the same on every call."""


def _layouts(tensors: Sequence[Tensor]) -> list[Any]:
    return [*map(_shape, tensors), *map(Tensor.stride, tensors), *map(_dtype, tensors)]


class InPlace:
    """Inputs whose addresses a recording has frozen."""

    def __init__(self, indices: Sequence[int], args: Sequence[Any], *, trusted: bool) -> None:
        self._pick = picker(indices)
        tensors = self._pick(args)
        self._addresses = list(map(address, tensors))
        self._layouts = _layouts(tensors)
        # The guards have checked the layout of a tensor that is still the same object. One with
        # a history is not kept, because its autograd graph would be kept with it.
        trusted = trusted and all(tensor.grad_fn is None for tensor in tensors)
        self._objects = tensors if trusted else (None,)
        self._stamp = stamps.of_tensors()

    def unmoved(self, args: Sequence[Any]) -> bool:
        """Whether these inputs are where, and as, they were recorded."""
        return self._stamp.passes(self._are_unmoved, self._pick(args))

    def _are_unmoved(self, tensors: Sequence[Tensor]) -> bool:
        return list(map(address, tensors)) == self._addresses and (
            all(map(is_, tensors, self._objects)) or _layouts(tensors) == self._layouts
        )


class Inputs:
    """The values that a recording reads, and what keeps them equal to a call's.

    ``lent`` maps a storage that another capture lends to the storage behind it. Recording on the
    latter keeps the memory alive without keeping the loan open.
    """

    def __init__(
        self,
        ports: Sequence[Port],
        args: Sequence[Any],
        static: Sequence[int],
        copied: Sequence[int],
        lent: Mapping[int, torch.UntypedStorage],
        allocate: Callable[[Port, Tensor], Tensor],
    ) -> None:
        groups: dict[bool, list[int]] = {}
        for i in static:
            fixed = all(isinstance(size, int) for size in (*ports[i].shape, *ports[i].strides))
            trusted = fixed and storage_id(args[i]) not in lent and not args[i]._is_view()
            groups.setdefault(trusted, []).append(i)
        self._in_place = [
            InPlace(indices, args, trusted=trusted) for trusted, indices in groups.items()
        ]
        #: What the recording is given: aliases of static inputs, buffers, and numbers.
        self.values = list(args)
        for i in static:
            self.values[i] = alias(args[i], lent.get(storage_id(args[i])))
        for i in copied:
            self.values[i] = _buffer(ports[i], args[i], allocate)
        for i in set(range(len(args))).difference(static, copied):
            self.values[i] = args[i].clone() if isinstance(args[i], Tensor) else args[i]
        self._plan_copies(ports, static, copied)

    def _plan_copies(
        self, ports: Sequence[Port], static: Sequence[int], copied: Sequence[int]
    ) -> None:
        buffers = [(i, self.values[i]) for i in copied if self.values[i].numel()]
        if len(Spans(buffers).clusters()) < len(buffers):
            raise Uncapturable("static_buffer gave two inputs the same memory")
        # copy_ refuses to write to an expanded tensor, so only its distinct elements are copied.
        cuts = {i: cut for i, buffer in buffers if (cut := _distinct(buffer))}
        self._expanded = [(i, self.values[i][cut], cut) for i, cut in cuts.items()]
        whole = [(i, buffer) for i, buffer in buffers if i not in cuts]
        self._in = [(picker(indices), batch) for indices, batch in by_dtype(whole)]
        written = [(i, buffer) for i, buffer in whole if ports[i].mutated]
        self._back = [(picker(indices), batch) for indices, batch in by_dtype(written)]
        #: The memory that the buffers take, and the bytes that each call copies in and back.
        self.bytes = sum(extent(buffer) for _, buffer in buffers)
        moved = [*(b for _, b in whole + written), *(b for _, b, _ in self._expanded)]
        self.copied_bytes = sum(buffer.nbytes for buffer in moved)
        self._all_static = Spans((i, self.values[i]) for i in static)
        self._written_static = Spans((i, self.values[i]) for i in static if ports[i].mutated)
        writes = any(port.mutated for port in ports)
        self._exposed = [(i, extent(b), ports[i].mutated) for i, b in buffers if writes]

    def unmoved(self, args: Sequence[Any]) -> bool:
        """Whether every input that is used in place is still where it was recorded."""
        for group in self._in_place:  # noqa: SIM110  (a generator costs more on every call)
            if not group.unmoved(args):
                return False
        return True

    def entangled(self, args: Sequence[Any]) -> bool:
        """Whether a copy would hide a write to one input from another that shares its memory."""
        if not self._exposed:
            return False
        reach = written_reach = 0
        spans = sorted((address(args[i]), size, written) for i, size, written in self._exposed)
        for start, size, written in spans:
            others = self._all_static if written else self._written_static
            if start < (reach if written else written_reach) or others.touches(start, start + size):
                return True
            reach = max(reach, start + size)
            written_reach = max(written_reach, start + size) if written else written_reach
        return False

    def copy_in(self, args: Sequence[Any]) -> None:
        """Fill the buffers from a call's arguments."""
        for pick, buffers in self._in:
            private.foreach_copy_(buffers, pick(args))
        for i, buffer, cut in self._expanded:
            buffer.copy_(args[i][cut])

    def copy_back(self, args: Sequence[Any]) -> None:
        """Pass the writes to buffers on to the caller's tensors."""
        for pick, buffers in self._back:
            private.foreach_copy_(pick(args), buffers)


def signature(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The shapes, then the strides, dtypes and devices of ``tensors``."""
    return (*_layouts(tensors), *map(_device, tensors))


def _distinct(tensor: Tensor) -> tuple[slice, ...]:
    """The index that leaves one element of each expanded dimension; empty if there is none."""
    expanded = [size > 1 and not step for size, step in _dimensions(tensor)]
    return tuple(slice(1 if each else None) for each in expanded) if any(expanded) else ()


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """Each dimension's size and stride. The stride of a single element means nothing."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, step if size > 1 and tensor.numel() else 0) for size, step in steps]


def _buffer(port: Port, tensor: Tensor, allocate: Callable[[Port, Tensor], Tensor]) -> Tensor:
    if tensor.is_conj() or tensor.is_neg():
        raise Uncapturable(f"{port.name} is a lazily conjugated or negated view")
    buffer = allocate(port, tensor)
    if not isinstance(buffer, Tensor) or (
        (buffer.dtype, buffer.device, _dimensions(buffer))
        != (tensor.dtype, tensor.device, _dimensions(tensor))
    ):
        raise Uncapturable(
            f"static_buffer must give {port.name} a tensor of the same shape, strides, dtype "
            "and device"
        )
    if buffer.numel() and address(buffer) == address(tensor):
        raise Uncapturable(
            f"static_buffer returned {port.name} itself, which later calls would overwrite; "
            "name it in static= to use it in place"
        )
    return alias(buffer)
