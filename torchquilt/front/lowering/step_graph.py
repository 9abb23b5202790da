"""Spare the gradients in a whole step's ATen graph two passes through memory."""

from typing import Any

import torch
from torch.fx import Graph, Node

from torchquilt.regions.effects import escaping, memory_of

aten = torch.ops.aten


def streamline(graph: Graph) -> None:
    """Call it on the functional graph, before it is cut."""
    _drop_copies(graph)
    _unbundle_products(graph)


def _drop_copies(graph: Graph) -> None:
    """Each gradient was traced as a copy. Most are laid out well, and no one else's, as it is."""
    shared = escaping(graph)
    for copy in graph.find_nodes(op="call_function", target=aten.copy.default):
        blank, gradient = copy.all_input_nodes[0], copy.all_input_nodes[-1]
        memory = memory_of(gradient)
        if blank.target is not aten.empty_like.default or memory.op != "call_function":
            continue
        if _layout(gradient) != _layout(copy) or (copy in shared and memory in shared):
            continue
        if copy in shared:
            # It stays in ``.grad``, where a view would have the next trace guard on its base.
            shared.add(memory)
            copy.target, copy.args = aten.detach.default, (gradient,)
        else:
            copy.replace_all_uses_with(gradient)
            graph.erase_node(copy)
        if not blank.users:
            graph.erase_node(blank)


def _unbundle_products(graph: Graph) -> None:
    """Clipping scales all gradients in one op. Beside its reader, each product can be fused."""
    for bundle in graph.find_nodes(op="call_function", target=aten._foreach_mul.Tensor):
        tensors: Any = bundle.args[0]
        factor = bundle.all_input_nodes[-1]
        inputs = map(memory_of, bundle.all_input_nodes)
        dtypes = {each.meta["val"].dtype for each in bundle.all_input_nodes}
        if len(dtypes) > 1 or any(each.op == "placeholder" for each in inputs):
            continue  # An input may be written to before that reader.
        for item in list(bundle.users):
            item.target, item.args = aten.mul.Tensor, (tensors[item.args[1]], factor)
            if item.users:
                min(item.users).prepend(item)
        graph.erase_node(bundle)


def _layout(node: Node) -> tuple[Any, ...]:
    value = node.meta["val"]
    return str((value.shape, value.stride(), value.storage_offset())), value.dtype, value.device
