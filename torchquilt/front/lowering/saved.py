"""Keep what a forward saves for its backward safe from writes that eager allows or notices.

The partitioner may save an input or an output and compute from it again, where eager saves the
result. Compiled views also have versions of their own, so autograd misses writes through them.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from torchquilt.regions.effects import draws, memory_of, viewed_by, written_by
from torchquilt.regions.program import results_of
from torchquilt.regions.tidy import PLACE
from torchquilt.transforms.toolkit.propagate import faking


def ban_recomputing_from_callers_tensors(
    joint: Graph, outputs: int, reusable: Collection[int]
) -> None:
    """Have the backward read an input or an output only where eager's backward reads it too.

    If that reads an input at one of the positions ``reusable`` at all, it must not change anyway.
    What is made of it may then be computed again, which saves memory.
    """
    inputs = joint.find_nodes(op="placeholder")
    forward, read = [], set[Node]()
    for node in filter(_reads_values, joint.nodes):
        if node.meta.get("partitioner_tag") == "is_forward":
            forward.append(node)
        else:
            read.update(map(memory_of, node.all_input_nodes))
    changeable = [node for i, node in enumerate(inputs) if i not in reusable or node not in read]
    visible = [*changeable, *results_of(joint)[:outputs]]
    callers = {memory_of(node) for node in visible if _is_tensor(node)}
    for node in forward:
        if not draws(node) and not callers.isdisjoint(map(memory_of, node.all_input_nodes)):
            node.meta.setdefault("recompute", torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE)


def _reads_values(node: Node) -> bool:
    makes_tensors = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
    return node.op == "call_function" and makes_tensors and viewed_by(node) is None


def copy_exposed(forward: Graph, saved: int) -> None:
    """Save a copy of whatever a write could reach unnoticed.

    That is an input which the graph itself writes to, and memory of which it returns a view.
    """
    results = results_of(forward)
    outputs = len(results) - saved
    returned = [node for node in results[:outputs] if _is_tensor(node)]
    written = {memory_of(each) for node in forward.nodes for each in written_by(node)}
    copies: dict[Node, Node] = {}
    for position, node in enumerate(results[outputs:], outputs):
        if not _is_tensor(node):
            continue
        memory = memory_of(node)
        shown = [] if memory.op == "placeholder" else returned
        if memory in written or any(n is not node and memory_of(n) is memory for n in shown):
            results[position] = _on_copy(node, copies)
    if copies:
        forward.output_node().args = (tuple(results),)


def _on_copy(node: Node, copies: dict[Node, Node]) -> Node:
    """A node like ``node``, with its strides, on a copy of the memory that it views."""
    if node not in copies:
        graph, base = node.graph, viewed_by(node)
        args: tuple[Any, ...] = (node, node)
        kwargs: dict[str, Any] = {}
        target: Any = torch.ops.aten.copy.default
        if base is not None:
            viewed, target = _on_copy(base, copies), node.target
            swapped = torch.fx.map_arg(
                (node.args, node.kwargs), lambda n: viewed if n is base else n
            )
            args, kwargs = swapped
        after = node.next
        while after.op == "placeholder":
            after = after.next
        if base is not None and copies[base] >= after:
            after = copies[base].next
        with graph.inserting_before(after):
            made = copies[node] = graph.call_function(target, args, kwargs)
        made.meta = {key: node.meta[key] for key in PLACE if key in node.meta}
        with faking([node]):
            values = torch.fx.map_arg((args, kwargs), lambda n: n.meta["val"])
            made.meta["val"] = target(*values[0], **values[1])
    return copies[node]


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)
