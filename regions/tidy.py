"""Put a fresh ATen graph into the shape that cuts best."""

import operator
from typing import Any

import torch
from torch.fx import Graph

from torchquilt.regions.effects import dependencies
from torchquilt.regions.symbols import size_holders

aten = torch.ops.aten
#: The keys of ``node.meta`` that say where in the model a node came from.
PLACE = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def tidy(graph: Graph) -> None:
    """Stand each node beside the one that it cannot be parted from, or should not be."""
    for node in graph.find_nodes(op="get_attr"):
        for user in list(node.users):
            with graph.inserting_before(user):
                own = graph.node_copy(node)
            user.replace_input_with(node, own)
        graph.erase_node(node)
    for node in reversed(graph.find_nodes(op="call_function", target=operator.getitem)):
        parent, *others = node.all_input_nodes
        if parent.op == "call_function" and not others:
            parent.append(node)
    # These zeros have no memory, and a compiled region that reads them would crash.
    for node in graph.find_nodes(op="call_function", target=aten._efficientzerotensor.default):
        node.target = aten.zeros.default
    _merge_equal_sizes(graph)
    _count_last(graph)
    _settle_group_norm_layouts(graph)
    _hoist_writes(graph)


def _merge_equal_sizes(graph: Graph) -> None:
    """Read each dynamic size from one input, though each layer of a cache may bring it again."""
    inputs = graph.find_nodes(op="placeholder")
    holders = size_holders(inputs)
    for node in inputs:
        value = node.meta.get("val")
        holder = holders.get(value.node.expr, node) if isinstance(value, torch.SymInt) else node
        if holder is not node:
            node.replace_all_uses_with(holder)


def _count_last(graph: Graph) -> None:
    """Move to the end the counts that are only returned, such as each layer's tokens so far.

    They differ on every call, and would keep the work around them from replaying as one.
    """
    output = graph.output_node()
    for node in graph.find_nodes(op="call_function", target=operator.add):
        from_inputs = all(each.op == "placeholder" for each in node.all_input_nodes)
        if from_inputs and list(node.users) == [output]:
            output.prepend(node)
            node.meta.pop("nn_module_stack", None)


def _settle_group_norm_layouts(graph: Graph) -> None:
    """Give one image with its channels last the usual strides before a group norm reads it.

    The stride of a batch of one may not be the traced one, and that kernel tells layouts by it.
    """
    for target in aten.native_group_norm.default, aten.native_group_norm_backward.default:
        for node in graph.find_nodes(op="call_function", target=target):
            for image in node.all_input_nodes:
                value: Any = image.meta.get("val")
                layout = _CHANNELS_LAST.get(getattr(value, "ndim", 0))
                if layout and str(value.shape[0]) == "1" and not value.is_contiguous():
                    dense: dict[str, Any] = {"memory_format": layout}
                    with graph.inserting_before(node):
                        copy = graph.call_function(aten.clone.default, (image,), dense)
                    copy.meta = {key: node.meta[key] for key in PLACE if key in node.meta}
                    copy.meta["val"] = value.clone(**dense)
                    node.replace_input_with(image, copy)


def _hoist_writes(graph: Graph) -> None:
    """Move each write to an input from the graph's end up to the work that it stores.

    A compiler can update a key-value cache in place only if both are in one region.
    """
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    if not writes:
        return
    position: dict[torch.fx.Node, float] = {node: i for i, node in enumerate(graph.nodes)}
    needs: dict[torch.fx.Node, list[torch.fx.Node]] = {node: [] for node in writes}
    for first, then in dependencies(graph.nodes):
        if then in needs:
            needs[then].append(first)
    for node in writes:
        last = max(needs[node], key=position.__getitem__)
        if last.op == "placeholder":
            continue
        node.meta.update({key: last.meta[key] for key in PLACE if key in last.meta})
        while last.next.target in (operator.getitem, node.target) and last.next is not node:
            last = last.next
        last.append(node)
        position[node] = position[last] + 1 / len(position)
