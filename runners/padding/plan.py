"""Which of a graph's inputs to pad and which results to slice, as data that JSON can hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchquilt._compat import capture as private
from torchquilt._compat import core
from torchquilt.errors import QuiltError
from torchquilt.regions.port import NAME
from torchquilt.regions.program import Program
from torchquilt.regions.source import source_of
from torchquilt.regions.symbols import SYMBOLIC, symbols_of

#: Keys of a traced graph's ``meta``: the positions of the inputs that it writes to, and why
#: padding changes the random numbers that it draws.
WRITTEN, OTHER_DRAWS = "quilt_written", "quilt_other_draws"
CONSTANT = "its size was traced as a constant; pass dynamic=True if it may vary"
#: Ops for which zeros are not neutral, so that padding along what they reduce changes the result.
_AVERAGES = ("mean", "nanmean", "var", "std", "var_mean", "std_mean", "median", "prod")


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _text(size: Any) -> str:
    """A size or a condition on sizes, as a Python expression."""
    return str(private.PythonPrinter().doprint(size.node.expr if hasattr(size, "node") else size))


def named_sizes(traced: Program, dims: Mapping[str, int], optional: bool) -> list[Any]:
    """The traced sizes of those of ``dims`` that the graph takes."""
    named = {node.meta.get(NAME, node.name): _value(node) for node in traced.placeholders}
    return [
        _size(name, named[name], dim)
        for name, dim in dims.items()
        if name in named and not (optional and _lacks(named[name], dim))
    ]


def padding_plan(
    traced: Program, sizes: Sequence[Any], values: Mapping[str, float]
) -> dict[str, Any]:
    """Which inputs to pad and which results to slice; or, as ``refusal``, why none may be."""
    names = [node.meta.get(NAME, node.name) for node in traced.placeholders]
    plan: dict[str, Any] = {"names": names, "inputs": [], "refusal": None}
    dynamic = [size for size in sizes if symbols_of(size)]
    if not dynamic:
        # Dynamo gives the sizes 0 and 1 graphs of their own, and those need no padding.
        if any(int(size) > 1 for size in sizes):
            plan["refusal"] = CONSTANT
        return plan
    padded = {size.node.expr for size in dynamic}
    if not all(size.is_Symbol for size in padded):
        return {**plan, "refusal": "its size is tied to the size of another dimension"}
    plan["refusal"] = next(_refusals(traced, padded), None)
    plan["padded"] = sorted(map(str, padded))
    plan["other_draws"] = traced.graph_module.meta.get(OTHER_DRAWS)
    plan["numbers"] = {
        str(i): _text(value)
        for i, value in enumerate(map(_value, traced.placeholders))
        if isinstance(value, SYMBOLIC) and padded.intersection(symbols_of(value))
    }
    plan["symbols"] = _symbols(traced.placeholders)
    plan["guards"] = _guards(dynamic[0].node.shape_env, padded, plan["symbols"])
    for i, node in enumerate(traced.placeholders):
        if isinstance(value := _value(node), Tensor) and padded.intersection(symbols_of(value)):
            fill = values.get(node.meta.get(NAME, node.name), 0)
            shape, strides = list(map(_text, value.shape)), list(map(_text, value.stride()))
            plan["inputs"].append([i, shape, strides, fill])
    plan["results"] = [
        [i, list(map(_text, value.shape)), order_of(value)]
        if isinstance(value, Tensor)
        else [i, _text(value), None]
        for i, value in enumerate(map(_value, traced.results))
        if padded.intersection(symbols_of(value))
    ]
    return plan


def _lacks(value: Any, dim: int) -> bool:
    return not isinstance(value, Tensor) or not -value.dim() <= dim < value.dim()


def _size(name: str, value: Any, dim: int) -> Any:
    if not isinstance(value, Tensor):
        raise QuiltError(f"Buckets can pad only tensors, and {name} is not one.")
    if _lacks(value, dim):
        raise QuiltError(f"Buckets has dim={dim}, but {name} has {value.dim()} dimensions.")
    return value.shape[dim]


def _symbols(placeholders: Sequence[Node]) -> dict[str, list[Any]]:
    """Where a call shows each symbol: an input's position, and its dimension if it is a tensor."""
    found: dict[str, list[Any]] = {}
    for i, value in enumerate(map(_value, placeholders)):
        for dim, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                found.setdefault(str(size.node.expr), [i, dim])
    return found


def _guards(shape_env: Any, padded: set[Any], known: Mapping[str, Any]) -> list[str]:
    """What the trace assumed of the padded sizes. Dynamo checks it of the unpadded ones only."""
    conditions = [shape_env.replace(guard.expr) for guard in shape_env.guards]
    for symbol in padded:
        bounds = shape_env.var_to_range[symbol]
        conditions += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return [
        _text(condition) if set(map(str, condition.free_symbols)) <= set(known) else "False"
        for condition in conditions
        if padded & condition.free_symbols
    ]


def order_of(value: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in value.stride()]
    return sorted(range(value.dim()), key=lambda dim: -(strides[dim] or 0))


def _refusals(traced: Program, padded: set[Any]) -> Iterator[str]:
    """The ways in which padding would show in a result, as far as the graph gives them away."""

    def dims(value: Any) -> list[int]:
        shape = value.shape if isinstance(value, Tensor) else ()
        return [dim for dim, size in enumerate(shape) if padded.intersection(symbols_of(size))]

    results = [value for value in map(_value, traced.results) if isinstance(value, Tensor)]
    written = [_value(traced.placeholders[i]) for i in traced.graph_module.meta[WRITTEN]]
    shared = [value for value in (*results, *written) if isinstance(value, Tensor)]
    for node in traced.placeholders:
        if dims(value := _value(node)):
            name = node.meta.get(NAME, node.name)
            if any(core.is_alias_of(value, each) for each in shared):
                yield f"the graph changes {name} in place or returns a view of it"
    for value in [*results, *map(_value, traced.placeholders)]:
        sizes: list[Any] = [value.shape[dim] for dim in dims(value)]
        if any(size.node.expr not in padded for size in sizes):
            yield f"padding cannot be told apart in a tensor of shape {list(value.shape)}"
    for node in traced.graph_module.graph.nodes:
        given = dims(_value(node.args[0])) if node.op.startswith("call") and node.args else []
        op, result = getattr(node.target, "__name__", node.target), _value(node)
        result = result[0] if isinstance(result, tuple) and result else result
        if given and _sees_padding(op, node, len(dims(result)) < len(given), given):
            yield f"{op} at {source_of(node)} would take the padding into account"


def _sees_padding(op: Any, node: Node, reduces: bool, dims: Sequence[int]) -> bool:
    def argument(position: int, name: str) -> Any:
        return node.args[position] if len(node.args) > position else node.kwargs.get(name)

    if op == "batch_norm":
        return bool(argument(5, "training"))
    if op != "getitem":
        return reduces and op in _AVERAGES
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    items: list[Any] = [item for item in index if item is not None]
    if Ellipsis in items:
        at, missing = items.index(Ellipsis), _value(node.args[0]).dim() - len(items) + 1
        items[at : at + 1] = [None] * missing
    starts = (getattr(items[dim], "start", items[dim]) for dim in dims if dim < len(items))
    return any(isinstance(start, int) and start < 0 for start in starts)
