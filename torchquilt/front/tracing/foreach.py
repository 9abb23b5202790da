"""Find an in-place ``_foreach_`` op in which one pair reads what another writes.

Eager on the CPU goes pair by pair. A graph reads all the operands before it writes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchquilt._compat import core
from torchquilt._compat.fields import identity_of


class _Operand(NamedTuple):
    storage: int
    start: float
    end: float
    #: None for a tensor that every pair reads.
    pair: int | None
    is_written: bool


def pairs_interfere(target: Any, args: Any) -> bool:
    """Whether ``target`` is such an op, when called with these proxies."""
    name = str(getattr(target, "__name__", "")).partition(".")[0]
    if not (name.startswith("_foreach_") and name.endswith("_")):
        return False
    near: list[_Operand] = []
    for each in sorted(_operands(args), key=lambda operand: operand[:2]):
        near = [other for other in near if other.storage == each.storage and other.end > each.start]
        if any(other.pair != each.pair and (other.is_written or each.is_written) for other in near):
            return True
        near.append(each)
    return False


def _operands(args: Any) -> Iterator[_Operand]:
    for position, argument in enumerate(args):
        pairs = enumerate(argument) if isinstance(argument, list | tuple) else [(None, argument)]
        for pair, proxy in pairs:
            value = proxy.node.meta.get("example_value") if hasattr(proxy, "node") else None
            if isinstance(value, core.FakeTensor) and value.layout is torch.strided:
                storage = identity_of(value.untyped_storage())
                yield _Operand(storage, *_span(value), pair, position == 0)


def _span(tensor: torch.Tensor) -> tuple[float, float]:
    """In bytes. With dynamic sizes it is the whole storage."""
    start = tensor.storage_offset()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    if type(start) is not int or type(last) is not int:
        return 0, math.inf
    return start * tensor.element_size(), (start + last + 1) * tensor.element_size()
