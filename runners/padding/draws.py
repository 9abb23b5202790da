"""Give a padded graph the dropout masks that the unpadded one would draw.

Which number an element gets depends on the tensor's shape. So one op, which runs plain before the
rest, draws every mask at its real size and in eager's order, and pads it. The rest is captured.
"""

import contextlib
import functools
import json
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchquilt.regions.effects import draws
from torchquilt.regions.source import source_of
from torchquilt.regions.symbols import symbols_of
from torchquilt.runners.cpu import dropout
from torchquilt.runners.padding.plan import order_of

aten = torch.ops.aten
_NAME = "torchquilt::dropout_masks"
_REAL: ContextVar[Mapping[str, int] | None] = ContextVar("real_sizes", default=None)


@contextlib.contextmanager
def real_sizes(sizes: Mapping[str, int]) -> Iterator[None]:
    """Tell the graph that runs in this block what these symbols were before padding."""
    token = _REAL.set({**(_REAL.get() or {}), **sizes})
    try:
        yield
    finally:
        _REAL.reset(token)


def is_drawn_unpadded(graph: Graph) -> bool:
    """Whether a call of ``graph`` now would draw for smaller sizes than its inputs have."""
    return bool(_REAL.get()) and bool(graph.find_nodes(op="call_function", target=masks_op()))


def changed_draws(graph: Graph, padded: Collection[Any]) -> list[Node]:
    """The random ops of an ATen graph that work on tensors with one of the ``padded`` symbols."""
    return [
        node
        for node in filter(draws, graph.nodes)
        if any(
            symbol in padded
            for each in (node, *node.all_input_nodes)
            for symbol in symbols_of(each.meta.get("val"))
        )
    ]


def draw_first(graph: Graph) -> str | None:
    """Move all the draws of an ATen graph into one op at its start. Or say why that cannot be."""
    nodes = list(filter(draws, graph.nodes))
    sizes = _size_inputs(graph)
    if reason := next(filter(None, (_obstacle(node, nodes[0], sizes) for node in nodes)), None):
        return reason
    described = json.dumps({"symbols": list(sizes), "masks": list(map(_describe, nodes))})
    values = [node.meta["val"][1] for node in nodes]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        drawn = graph.call_function(masks_op(), (described, [*sizes.values()], values[0].device))
        masks = [graph.call_function(operator.getitem, (drawn, i)) for i in range(len(nodes))]
    drawn.meta["val"] = values
    for node, mask, value in zip(nodes, masks, values, strict=True):
        mask.meta["val"] = value
        apply_mask(node, mask)
        for item in list(node.users):
            if item.users:  # Saved from within a capture, it is the backward's to read in place.
                item.target, item.args = aten.clone.default, (mask,)
            else:
                graph.erase_node(item)
        graph.erase_node(node)
    return None


def apply_mask(dropout: Node, mask: Node) -> None:
    """Have the users of a dropout's result compute it from ``mask``, as its backward does."""
    given: Any = dropout.args
    scale = 0.0 if given[1] == 1 else 1 / (1 - given[1])
    for result in [item for item in dropout.users if item.args[1] == 0]:
        with dropout.graph.inserting_after(max(result, mask)):
            op = aten.native_dropout_backward.default
            masked = dropout.graph.call_function(op, (given[0], mask, scale))
        result.replace_all_uses_with(masked, propagate_meta=True)
        dropout.graph.erase_node(result)


def _size_inputs(graph: Graph) -> dict[str, Node]:
    sizes = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")}
    return {str(v): n for n, v in sizes.items() if isinstance(v, torch.SymInt) and symbols_of(v)}


def _obstacle(node: Node, first: Node, sizes: Collection[str]) -> str | None:
    where = f" ({source})" if (source := source_of(node)) else ""
    if "attention" in str(node.target):
        return (
            f"the attention kernel{where} draws its own dropout, which transformers' "
            'attn_implementation="eager" does not'
        )
    if node.target is not aten.native_dropout.default or node.args[2] is False:
        return f"{node.target}{where} draws for the padded shape"
    value = node.all_input_nodes[0].meta["val"]
    if value.device != first.meta["val"][0].device:
        return "it draws on several devices"
    if len(node.all_input_nodes) > 1 or any(
        symbols_of(size) and str(size) not in sizes for size in value.shape
    ):
        return f"the padding cannot be told apart in a dropout{where} of shape {list(value.shape)}"
    if not (value.is_cpu or _is_dense(value)):
        return f"a dropout{where} is given a tensor with gaps"
    return None


def _is_dense(value: Tensor) -> bool:
    """As text, since to compare traced sizes would guard them."""
    reach: Any = 1
    for dim in reversed(order_of(value)):
        if str(value.shape[dim]) != "1" and str(value.stride(dim)) != str(reach):
            return False
        reach = reach * value.shape[dim]
    return True


def _describe(dropout: Node) -> list[Any]:
    result, mask = dropout.meta["val"]
    shape = [str(size) if symbols_of(size) else int(size) for size in mask.shape]
    return [shape, order_of(mask), str(result.dtype).removeprefix("torch."), dropout.args[1]]


@functools.cache
def masks_op() -> Any:
    """The op, defined on first use: importing torchquilt registers nothing with torch."""
    schema = "(str described, SymInt[] sizes, Device device) -> Tensor[]"
    tags = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe
    torch.library.define(_NAME, schema, tags=tags)
    torch.library.impl(_NAME, "default", _masks)
    torch.library.register_fake(_NAME, _empty_masks)
    return torch.ops.torchquilt.dropout_masks.default


_parsed = functools.lru_cache(maxsize=64)(json.loads)


def _empty_masks(described: str, sizes: Sequence[Any], device: torch.device) -> list[Tensor]:
    plan = _parsed(described)
    padded = dict(zip(plan["symbols"], sizes, strict=True))
    return [
        _empty([padded.get(size, size) for size in shape], order, torch.bool, device)
        for shape, order, _, _ in plan["masks"]
    ]


def _masks(described: str, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    masks, real = _empty_masks(described, sizes, device), _REAL.get() or {}
    for i, (dims, order, dtype, p) in enumerate(_parsed(described)["masks"]):
        shape = [real.get(dim, size) for dim, size in zip(dims, masks[i].shape, strict=True)]
        if device.type == "cpu" and order == sorted(order):
            drawn = dropout.mask(shape, p)
        else:  # The kernel's draws follow the dtype and the layout, and not the values.
            like = _empty(shape, order, getattr(torch, dtype), device)
            drawn = aten.native_dropout.default(like, p, True)[1]
        if (drawn.shape, drawn.stride()) == (masks[i].shape, masks[i].stride()):
            masks[i] = drawn
        else:
            masks[i].zero_()[tuple(map(slice, shape))].copy_(drawn)
    return masks


def _empty(shape: Sequence[Any], order: Sequence[int], dtype: Any, device: Any) -> Tensor:
    return torch.empty_permuted(shape, list(order), dtype=dtype, device=device)
