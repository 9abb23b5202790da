"""The symbols that stand for dynamic sizes in traced values."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat.fields import has_symbolic_sizes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def symbols_of(value: Any) -> list[Any]:
    """The free symbols in a traced value, in an order that is the same in every process."""
    if isinstance(value, SYMBOLIC):
        return list(_free_symbols(value.node.expr))
    if isinstance(value, torch.Tensor):
        if not has_symbolic_sizes(value):
            return []
        sizes: Any = (*value.shape, *(value.stride() if value.layout is torch.strided else ()))
        return [s for size in sizes if type(size) is not int for s in _free_symbols(size.node.expr)]
    if isinstance(value, tuple | list):
        return [symbol for item in value for symbol in symbols_of(item)]
    return []


@lru_cache(maxsize=1024)
def _free_symbols(expression: Any) -> tuple[Any, ...]:
    return tuple(sorted(expression.free_symbols, key=str))


def size_holders(placeholders: Iterable[Node]) -> dict[Any, Node]:
    """For each symbol that a graph takes as a plain number, the placeholder that brings it."""
    holders: dict[Any, Node] = {}
    for node in placeholders:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol:
            holders.setdefault(value.node.expr, node)
    return holders


def depends_on_data(node: Node) -> bool:
    """Whether a size or scalar that ``node`` reads or makes is known only once the graph runs."""
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    return any(symbol.name.startswith(("u", "zuf")) for symbol in symbols_of(values))
