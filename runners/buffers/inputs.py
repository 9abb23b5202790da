"""A capture's inputs: check those that it uses in place, and copy the others in and back."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor, UntypedStorage

from torchquilt.regions.port import Port
from torchquilt.runners import stamps
from torchquilt.runners.buffers.layout import (
    Layout,
    Spans,
    address,
    batches,
    extent,
    frozen,
    picker,
)
from torchquilt.runners.buffers.memory import PoolMemory
from torchquilt.runners.driver import Uncapturable

Key = tuple[Any, ...]
#: A subclass's ``static_buffer``.
Allocate = Callable[[Port, Tensor], Tensor]

_dtype, _shape, _device = attrgetter("dtype"), attrgetter("shape"), attrgetter("device")


def signature(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The shapes, then the strides, dtypes and devices of ``tensors``."""
    return (
        *map(_shape, tensors),
        *map(Tensor.stride, tensors),
        *map(_dtype, tensors),
        *map(_device, tensors),
    )


def key_reader(copied: Sequence[int], numbers: Sequence[int]) -> Callable[[Sequence[Any]], Key]:
    """A function from a call's arguments to the signature of some, and then the text of others."""
    pick_copied, pick_numbers = picker(copied), picker(numbers)
    if not numbers:
        return lambda args: signature(pick_copied(args))
    return lambda args: (*signature(pick_copied(args)), *map(_number, pick_numbers(args)))


def _number(value: Any) -> str:
    """Text keeps 1 apart from 1.0 and 0.0 from -0.0, and makes NaN equal to itself."""
    return f"{value.item()!r} ({value.dtype})" if isinstance(value, Tensor) else repr(value)


class Inputs:
    """The values that a recording reads, and what keeps them equal to a call's.

    It keeps none of the caller's memory alive: a replay happens only while the call's own
    tensors are at the recorded addresses.
    """

    def __init__(
        self,
        ports: Sequence[Port],
        args: Sequence[Any],
        static: Sequence[int],
        copied: Sequence[int],
        memory: PoolMemory,
        allocate: Allocate | None,
    ) -> None:
        self._pick_static, self._stamp = picker(static), stamps.of_tensors()
        self._places = _places(self._pick_static(args))
        #: The buffers that are taken from the pool, and those that ``allocate`` gave.
        self.blocks = [] if allocate else memory.take([extent(args[i]) for i in copied])
        self._own = [_checked(allocate, ports[i], args[i]) for i in copied] if allocate else []
        for i in copied:
            if args[i].is_conj() or args[i].is_neg():
                raise Uncapturable(f"{ports[i].name} is a lazily conjugated or negated view")
        buffers = self._own or [
            Layout.of(args[i]).on(block, 0) for i, block in zip(copied, self.blocks, strict=True)
        ]
        tensors = frozen([*self._pick_static(args), *buffers])
        given = dict(zip([*static, *copied], tensors, strict=True))
        #: What the recording is given: addresses of static inputs and buffers, and numbers.
        self.values = [
            given[i] if i in given else value.clone() if isinstance(value, Tensor) else value
            for i, value in enumerate(args)
        ]
        #: By position, the blocks that only the recording reads, and nothing is copied back from.
        self.read_only_blocks = {
            i: block for i, block in zip(copied, self.blocks, strict=False) if not ports[i].mutated
        }
        #: The memory that the buffers take, in the pool and outside it.
        self.pool_bytes = sum(block.nbytes() for block in self.blocks)
        self.own_bytes = sum(map(extent, self._own))
        self._ports, self._static, self._copied = ports, static, copied
        self._plan_copies()

    def follow(
        self, args: Sequence[Any], moved: Sequence[int]
    ) -> dict[UntypedStorage, UntypedStorage] | None:
        """Take the new addresses of the static inputs that have ``moved``, if that is all it takes.

        Returns the new storage for each old one. None, with nothing changed, if another static
        input has changed, or a moved one has another layout or shares its memory.
        """
        given, known = self._pick_static(args), self._pick_static(self.values)
        if signature(given) != signature(known) or any(type(args[i]) is not Tensor for i in moved):
            return None
        stayed = set(self._static).difference(moved)
        if any(address(args[i]) != address(self.values[i]) for i in stayed if args[i].numel()):
            return None
        for each in (args, self.values):
            clusters = Spans((i, each[i]) for i in self._static).clusters()
            if not {cluster[0] for cluster in clusters if len(cluster) == 1}.issuperset(moved):
                return None
        new = dict(zip(moved, frozen([args[i] for i in moved]), strict=True))
        if any(_frame(tensor) != _frame(self.values[i]) for i, tensor in new.items()):
            return None
        places = {self.values[i].untyped_storage(): t.untyped_storage() for i, t in new.items()}
        self.values = [new.get(i, value) for i, value in enumerate(self.values)]
        self._places, self._stamp = _places(given), stamps.of_tensors()
        self._plan_copies()
        return places

    def _plan_copies(self) -> None:
        ports, static, copied = self._ports, self._static, self._copied
        buffers = [(i, self.values[i]) for i in copied if self.values[i].numel()]
        if len(Spans(buffers).clusters()) < len(buffers):
            raise Uncapturable("static_buffer gave two inputs the same memory")
        # copy_ refuses to write to an expanded tensor, so only its distinct elements are copied.
        cuts = {i: cut for i, buffer in buffers if (cut := _distinct(buffer))}
        self._expanded = [(i, self.values[i][cut], cut) for i, cut in cuts.items()]
        whole = [(i, buffer) for i, buffer in buffers if i not in cuts]
        self._in = [(picker(each.positions), each) for each in batches(whole)]
        written = [(i, buffer) for i, buffer in whole if ports[i].mutated]
        self._back = [(picker(each.positions), each) for each in batches(written)]
        moved = [*(b for _, b in whole + written), *(b for _, b, _ in self._expanded)]
        #: The bytes that each call copies in and back.
        self.copied_bytes = sum(buffer.nbytes for buffer in moved)
        self._all_static = Spans((i, self.values[i]) for i in static)
        self._written_static = Spans((i, self.values[i]) for i in static if ports[i].mutated)
        writes = any(port.mutated for port in ports)
        self._exposed = [(i, extent(b), ports[i].mutated) for i, b in buffers if writes]

    def unmoved(self, args: Sequence[Any]) -> bool:
        """Whether every input that is used in place is where, and as, it was recorded."""
        stamp, tensors = self._stamp, self._pick_static(args)
        return stamp.read(tensors) == stamp.passed or stamp.passes(self._are_unmoved, tensors)

    def _are_unmoved(self, tensors: Sequence[Tensor]) -> bool:
        return _places(tensors) == self._places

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
        for pick, (_, buffers, copy) in self._in:
            copy(buffers, pick(args))
        for i, buffer, cut in self._expanded:
            buffer.copy_(args[i][cut])

    def copy_back(self, args: Sequence[Any]) -> None:
        """Pass the writes to buffers on to the caller's tensors."""
        for pick, (_, buffers, copy) in self._back:
            copy(pick(args), buffers)


def _places(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return (*map(address, tensors), *signature(tensors))


def _frame(tensor: Tensor) -> tuple[Any, ...]:
    """All that a recording may assume of where a tensor lies, short of its address."""
    storage = tensor.untyped_storage()
    return Layout.of(tensor), tensor.storage_offset(), storage.nbytes(), address(tensor) % 64


def _distinct(tensor: Tensor) -> tuple[slice, ...]:
    """The index that leaves one element of each expanded dimension; empty if there is none."""
    expanded = [size > 1 and not step for size, step in _dimensions(tensor)]
    return tuple(slice(1 if each else None) for each in expanded) if any(expanded) else ()


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """Each dimension's size and stride. The stride of a single element means nothing."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, step if size > 1 and tensor.numel() else 0) for size, step in steps]


def _checked(allocate: Allocate, port: Port, tensor: Tensor) -> Tensor:
    buffer = allocate(port, tensor.to(port.device))
    if not isinstance(buffer, Tensor) or (
        (buffer.dtype, buffer.device, _dimensions(buffer))
        != (tensor.dtype, port.device, _dimensions(tensor))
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
    return buffer.detach()
