"""Compute a value where it will be stored, instead of computing it aside and copying it there.

Tracing turns ``cache.index_copy_(...)`` into ``new = index_copy(cache, ...)`` and
``cache.copy_(new)``: two passes over the whole cache to change one row of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from torchquilt.runners.cpu.trace import Buffer, Step, View

aten = torch.ops.aten

_IN_PLACE: dict[Any, Any] = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.index_add.default: aten.index_add_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.masked_fill.Scalar: aten.masked_fill_.Scalar,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
#: For an update of part of a tensor, the view that selects the part.
_PART: dict[Any, Any] = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}


def update_in_place(steps: Sequence[Step]) -> list[Step]:
    """``steps`` without the copies into inputs that can go. Outputs must have their storage."""
    uses: dict[Buffer, list[int]] = defaultdict(list)
    for i, step in enumerate(steps):
        for view in step.views():
            uses[view.buffer].append(i)
    result: list[Step | None] = list(steps)
    for at, copy in enumerate(steps):
        if copy.function is not aten.copy_.default or not _is_plain_store(*copy.args[:2]):
            continue
        target, value = copy.args[:2]
        born, last = uses[value.buffer][0], uses[value.buffer][-1]
        maker = steps[born]
        # From its birth to its last use, the value must be all that the target's memory is for.
        touching = [i for i in uses[target.buffer] if born <= i <= last]
        rewritten = any(
            v.buffer is value.buffer for i in uses[value.buffer] for v in steps[i].written
        )
        if touching != [born, at] or rewritten or list(maker.made) != [value]:
            continue
        if (update := _as_update(maker, target)) is not None:
            result[born], result[at] = update, None
            value.buffer.storage = target.buffer.storage
            value.buffer.start = (target.offset - value.offset) * target.dtype.itemsize
            uses[target.buffer] = sorted(uses[target.buffer] + uses[value.buffer])
    return [step for step in result if step is not None]


def _is_plain_store(target: View, value: Any) -> bool:
    return (
        isinstance(value, View)
        and target.buffer.storage is not None
        and value.buffer.storage is None
        and (
            value.is_whole
            or (value.offset, value.buffer.bytes) == (target.offset, target.buffer.bytes)
        )
        and (value.dtype, value.shape, value.strides)
        == (target.dtype, target.shape, target.strides)
    )


def _as_update(maker: Step, target: View) -> Step | None:
    if not maker.args or maker.args[0] != target:
        return None
    if maker.function in _IN_PLACE:
        return Step(_IN_PLACE[maker.function], maker.args, maker.kwargs, [target], [target])
    if maker.function in _PART:
        found = _PART[maker.function](target.tensor(), *maker.args[2:], **maker.kwargs)
        shape = tuple(found.shape)
        part = View(target.buffer, target.dtype, shape, found.stride(), found.storage_offset())
        return Step(aten.copy_.default, [part, maker.args[1]], {}, [part], [part])
    return None
