"""A dropout that is off gives its input itself in eager, where torch traces a copy of it.

The copy is taken out wherever a write, in the graph or after it, could tell the two apart.
"""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from torchquilt._compat.fields import version_of
from torchquilt.front.blocks.inline import calls_in
from torchquilt.front.blocks.parts import is_plain
from torchquilt.front.blocks.stretches import storage_of, tensors_of

_DROPOUTS = (
    functional.dropout,
    torch.dropout,
    torch.ops.aten.dropout,
    torch.ops.aten.dropout.default,
)


def skip_idle_dropouts(graph_module: GraphModule) -> bool:
    """Edit a torch-level graph and its blocks. Return whether the graph itself has changed."""
    for block in dict.fromkeys(site.block for site in calls_in(graph_module).values()):
        skip_idle_dropouts(block.graph_module)
    graph = graph_module.graph
    #: For the memory of each copy, the memory that it is in eager.
    true: dict[int, int] = {}
    sharing: dict[int, list[Node]] = defaultdict(list)
    for node in filter(_is_idle, graph.nodes):
        given, made = map(storage_of, _ends(node))
        true[made] = true.get(given, given)
        sharing[true[made]].append(node)
    if not sharing:
        return False
    edges = *graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes
    outside = {storage_of(each) for node in edges for each in tensors_of(node) if is_plain(each)}
    skipped: list[Node] = []
    for nodes in sharing.values():
        tensors = [each for node in nodes for each in _ends(node)]
        is_written = any(each.is_inference() or version_of(each) for each in tensors)
        if is_written or len(outside & {*map(storage_of, tensors)}) > 1:
            skipped += nodes
    for node in skipped:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    if skipped:
        graph_module.recompile()
    return bool(skipped)


def _is_idle(node: Node) -> bool:
    if not any(node.target is each for each in _DROPOUTS) or len(node.all_input_nodes) != 1:
        return False
    given: dict[str, Any] = dict(zip(("input", "p", "train"), node.args, strict=False))
    given |= node.kwargs
    is_on = given.get("train", given.get("training", True)) and given.get("p") != 0
    return not is_on and [*map(is_plain, _ends(node))] == [True, True]


def _ends(node: Node) -> list[torch.Tensor]:
    return [*tensors_of(node.all_input_nodes[0]), *tensors_of(node)]
