"""Turn small copies and arithmetic into launches: their cost is the call, not the work.

Only operators with one correctly rounded result are here, so a replay keeps eager's bits.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from torchquilt.regions.effects import is_op
from torchquilt.runners.cpu.library import Library
from torchquilt.runners.cpu.trace import Step, View, broadcast

aten = torch.ops.aten

#: Past this many elements the work outweighs the call, and torch may use several threads.
SMALL = 16384
_DIMS = 4
_ARGTYPES = ["char*", "const char*", "const char*", *["int64_t"] * (2 + 4 * _DIMS), "double"]


class _Op(enum.IntEnum):
    COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATE = range(6)


_ARITHMETIC: dict[Any, _Op] = {
    aten.add.Tensor: _Op.ADD,
    aten.sub.Tensor: _Op.SUBTRACT,
    aten.mul.Tensor: _Op.MULTIPLY,
    aten.div.Tensor: _Op.DIVIDE,
}
#: An operation, its result and its operands. The second may be a number.
_Piece = tuple[_Op, View, View, Any]


def to_launches(steps: Sequence[Step], library: Library) -> list[Step]:
    """``steps``, with launches in place of the operators that the library does as torch does."""
    kernel, converted = library.kernel("tq_pointwise", _ARGTYPES), []
    for step in steps:
        launches = [_words(*piece) for piece in _pieces(step)] if is_op(step.function) else []
        if launches and all(launches):
            converted += [Step(kernel, words) for words in launches]
        else:
            converted.append(step)
    return converted


def _pieces(step: Step) -> Iterator[_Piece]:
    op, args = step.function, step.args
    if op is aten.copy_.default and type(args[1]) is View and args[0].buffer is not args[1].buffer:
        yield _Op.COPY, args[0], args[1], 0
    if len(step.made) != 1 or not (out := step.made[0]).is_whole:
        return
    if op is aten.clone.default:
        yield _Op.COPY, out, args[0], 0
    elif op is aten.cat.default and all(len(part.shape) == len(out.shape) for part in args[0]):
        offset = out.offset
        for part in args[0]:
            yield _Op.COPY, replace(out, shape=part.shape, offset=offset), part, 0
            dim = args[1] if len(args) > 1 else 0
            offset += part.shape[dim] * out.strides[dim]
    elif op is aten.neg.default:
        yield _Op.NEGATE, out, args[0], 0
    elif op is aten.pow.Tensor_Scalar and args[1] == 2:
        yield _Op.MULTIPLY, out, args[0], args[0]
    elif op in _ARITHMETIC and not step.kwargs and type(args[0]) is View:
        # torch divides by a single number in more than one way, depending on the release.
        by_many = type(args[1]) is View and args[1].bytes > 4
        if op is not aten.div.Tensor or by_many:
            yield _ARITHMETIC[op], out, args[0], args[1]


def _words(op: _Op, out: View, a: View, b: Any) -> list[Any]:
    """The fields of ``tq_pointwise``'s struct, or none if it cannot do this."""
    views = [out, a, b] if type(b) is View else [out, a]
    dtype = out.dtype if op is _Op.COPY else torch.float32
    if any(view.dtype is not dtype for view in views) or math.prod(out.shape) > SMALL:
        return []
    if type(b) not in (View, float) and not (type(b) is int and abs(b) <= 2**24):
        return []
    loops = _loops(dtype.itemsize, *[(view.shape, view.strides) for view in views])
    other, number = (b, 0.0) if type(b) is View else (None, b)
    return [out, a, other, op, dtype.itemsize, *loops, number] if loops else []


@lru_cache(maxsize=512)
def _loops(item: int, *layouts: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[int, ...]:
    """Sizes, then each operand's strides in bytes, in the first's memory order and merged."""
    shape = layouts[0][0]
    strides = [[step * item for step in broadcast(*layout, shape)] for layout in layouts]
    dims = zip(shape, *strides, *[[0] * len(shape)] * (3 - len(layouts)), strict=True)
    merged: list[tuple[int, ...]] = []
    for size, *steps in sorted((dim for dim in dims if dim[0] != 1), key=lambda dim: -dim[1]):
        if merged and list(merged[-1][1:]) == [size * step for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, *steps))
    if len(merged) > _DIMS:
        return ()
    padded = [(1, 0, 0, 0)] * (_DIMS - len(merged)) + merged
    return tuple(number for column in zip(*padded, strict=True) for number in column)
