"""Dynamic sizes across the edge of a block: compare them, and compute them from their symbols."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchquilt._compat import core
from torchquilt.regions.symbols import SYMBOLIC


class Size:
    """The target of a node that computes one dynamic number from the symbols in it."""

    def __init__(self, expression: Any, symbols: Sequence[Any]) -> None:
        self.__name__ = "dynamic_size"
        self._expression, self._symbols = expression, symbols

    def __call__(self, *sizes: Any) -> Any:
        return computed(self._expression, dict(zip(self._symbols, sizes, strict=True)))


def computed(expression: Any, sizes: Mapping[Any, Any]) -> Any:
    """``expression`` with Python's operators, so that a tracer sees each step."""
    if expression.is_Integer:
        return int(expression)
    return core.sympy_interp(core.PythonReferenceAnalysis, sizes, expression)


def is_known(value: Any) -> bool:
    """Whether ``value`` is a plain number, or a dynamic one that does not depend on data."""
    return not isinstance(value, SYMBOLIC) or bool(value.node.has_hint())


def agree(first: Any, second: Any) -> bool:
    """Whether two nests of tuples are equal. Dynamic sizes that now are, are guarded to stay so.

    Each layer of a growing cache has a symbol of its own for one and the same length.
    """
    pairs: list[tuple[Any, Any]] = []

    def look_alike(a: Any, b: Any) -> bool:
        if isinstance(a, tuple) and isinstance(b, tuple):
            return len(a) == len(b) and all(map(look_alike, a, b))
        a, b = _settled(a), _settled(b)
        if not (isinstance(a, SYMBOLIC) and isinstance(b, SYMBOLIC)):
            return type(a) is type(b) and bool(a == b)
        pairs.append((a, b))
        return type(a) is type(b) and is_known(b) and bool(a.node.hint == b.node.hint)

    return look_alike(first, second) and all(a.node.expr == b.node.expr or a == b for a, b in pairs)


def _settled(value: Any) -> Any:
    is_number = isinstance(value, torch.SymInt) and value.node.expr.is_Integer
    return int(value.node.expr) if is_number else value
