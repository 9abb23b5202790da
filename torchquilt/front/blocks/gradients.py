"""Fit a block's backward to what its caller does with the block's inputs and results."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import core
from torchquilt._compat.fields import version_of
from torchquilt.front.blocks.op import Block, Site
from torchquilt.regions.effects import memory_of
from torchquilt.regions.program import results_of

#: The key of a node's ``meta`` that says that a backward inside the graph starts from it.
IS_LOSS = "quilt_is_loss"


def leave_out_unused(graph: Graph) -> None:
    """Give each call a block whose backward starts only from the results that get a gradient.

    To start from zeros for the others would be wrong: zero times an infinite slope is NaN.
    """
    calls = [node for node in graph.nodes if isinstance(node.target, Site)]
    if not any(len(_with_gradients(call.target.block)) > 1 for call in calls):
        return
    losses = (node for node in graph.nodes if node.meta.get(IS_LOSS))
    reached = _reached(graph, [*results_of(graph), *losses])
    variants: dict[tuple[Block, frozenset[int]], Block] = {}
    for call in calls:
        site = call.target
        used = _used(call, reached)
        if used and (unused := frozenset(_with_gradients(site.block) - used)):
            if (site.block, unused) not in variants:
                variants[site.block, unused] = _detached(site.block, unused)
            site.block, site.unused = variants[site.block, unused], unused


def overwrites_saved(site: Site) -> bool:
    """Whether the caller later writes to a tensor that the block's backward would read.

    Eager may well have saved another one: the block's partitioner did not see the write.
    """
    block = site.block
    if block.forward is None or block.backward is None:
        return False
    results, count = block.results(backward=False), len(block.outputs)
    saved = {memory_of(node) for node in results[count:] if node}
    ports = [
        *block.forward.graph.find_nodes(op="placeholder")[len(block.sizes) :],
        *results[:count],
    ]
    return any(
        port and version_of(tensor) != version and memory_of(port) in saved
        for port, (tensor, version) in zip(ports, site.versions, strict=True)
    )


def _with_gradients(block: Block) -> set[int]:
    return {i for i, layout in enumerate(block.outputs) if layout.requires_grad}


def _used(call: Node, reached: set[Node]) -> set[Any]:
    return {item.args[1] for item in call.users if item in reached}


def _reached(graph: Graph, outputs: Iterable[Node | None]) -> set[Node]:
    """The nodes of a torch-level graph that a gradient may reach from ``outputs``."""
    reached = {node for node in outputs if node}
    for node in reversed(graph.nodes):
        values = core.pytree.tree_leaves(node.meta.get("example_value"))
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if isinstance(node.target, Site):
            inner = node.target.block.graph_module.graph
            results = results_of(inner)
            inside = _reached(inner, (results[i] for i in _used(node, reached)))
            pairs: Any = zip(inner.find_nodes(op="placeholder"), node.args, strict=True)
            reached.update(given for taken, given in pairs if taken in inside)
            continue
        # A write passes a gradient on though nothing uses the node that makes it.
        if node.op != "output" and not _is_result(node) and _may_write(node, tensors):
            reached.add(node)
        if node in reached and tensors and not any(each.requires_grad for each in tensors):
            reached.remove(node)
        if node in reached:
            reached.update(node.all_input_nodes)
    return reached


def _is_result(node: Node) -> bool:
    return any(isinstance(each.target, Site) for each in node.all_input_nodes[:1])


def _may_write(node: Node, tensors: list[torch.Tensor]) -> bool:
    return any(version_of(each) for each in tensors) if tensors else bool(node.all_input_nodes)


def _detached(block: Block, unused: frozenset[int]) -> Block:
    graph = copy.deepcopy(block.graph_module.graph)
    output, results = graph.output_node(), results_of(graph)
    with graph.inserting_before(output):
        for index in sorted(unused):
            results[index] = graph.call_method("detach", (results[index],))
    output.args = (tuple(results),)
    outputs = [
        layout._replace(requires_grad=False) if index in unused else layout
        for index, layout in enumerate(block.outputs)
    ]
    graph_module = GraphModule(block.graph_module, graph)
    return Block(graph_module, block.inputs, outputs, block.modes, block.sizes)
