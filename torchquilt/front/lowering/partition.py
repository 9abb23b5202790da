"""Split a joint graph into a forward and a backward that draw the numbers which eager draws.

torch's partitioner knows only some random ops. It merges equal calls of the others, and may run
one again in the backward, or move one from the backward to the forward.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import autograd, dynamo
from torchquilt.front.lowering.draws import keep_draws
from torchquilt.regions.effects import can_cross, draws, is_op, memory_of, viewed_by
from torchquilt.regions.program import results_of

aten = torch.ops.aten
#: Ops from elsewhere are custom ones, which may draw without saying so.
_KNOWN_NAMESPACES = ("aten", "prims", "_c10d_functional")
_UNIQUE = "quilt_unique"


def split_joint(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    """A ``partition_fn`` for AOTAutograd. Call it while tracing, under Dynamo's lock."""
    joint.graph.eliminate_dead_code()
    _alias_saved_results(joint.graph)
    if autograd.config.cse:
        joint.graph = _without_duplicates(joint.graph)
    keep_draws(filter(_may_draw, joint.graph.nodes))
    drawn = _pin_draws(joint.graph)
    returned = results_of(joint.graph)[: options["num_fwd_outputs"]]
    visible = {*joint.graph.find_nodes(op="placeholder"), *returned}
    choose = autograd.partitioners.choose_saved_values_set

    def choose_saved(*args: Any, **kwargs: Any) -> list[Node]:
        # Whatever the backward turns out not to read is dropped from this list afterwards.
        chosen = [*choose(*args, **kwargs), *drawn]
        values = (each for node in chosen for each in ([node] if can_cross(node) else node.users))
        return list(dict.fromkeys(each for node in values for each in _to_save(node, visible)))

    with (
        autograd.config.patch(cse=False),
        dynamo.replaced(autograd.partitioners, "choose_saved_values_set", choose_saved),
    ):
        graphs: tuple[GraphModule, GraphModule] = autograd.min_cut(joint, inputs, **options)
    return graphs


def _alias_saved_results(joint: Graph) -> None:
    """Autograd detaches a result that it saves, such as a tanh's.

    The partitioner does not know that op, and would keep a result that it could compute again.
    """
    for node in joint.find_nodes(op="call_function", target=aten.detach.default):
        if all(user.meta.get("partitioner_tag") == "is_backward" for user in node.users):
            node.target = aten.alias.default


def _may_draw(node: Node) -> bool:
    target: Any = node.target
    return is_op(target) and (draws(node) or target.namespace not in _KNOWN_NAMESPACES)


def _without_duplicates(graph: Graph) -> Graph:
    """torch's removal of common subexpressions, with an argument that tells the draws apart."""
    for number, node in enumerate(filter(_may_draw, graph.nodes)):
        node.update_kwarg(_UNIQUE, number)
    merged: Graph = autograd.cse(graph)
    for node in merged.nodes:
        if _UNIQUE in node.kwargs:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != _UNIQUE}
    return merged


def _pin_draws(graph: Graph) -> list[Node]:
    """Keep each draw on its own side, and return the forward's.

    What is still tagged for a checkpoint, such as a custom op, is left to torch.
    """
    forward = []
    for node in filter(_may_draw, graph.nodes):
        side = node.meta.get("partitioner_tag")
        if side == "is_backward" and draws(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
        elif side == "is_forward" and not autograd.partitioners.must_recompute(node):
            node.meta["partitioner_tag"] = "must_be_in_forward"
            forward.append(node)
    return forward


def _to_save(node: Node, visible: set[Any]) -> list[Node]:
    """``node``; or, for a view of an input or an output, that tensor and the view's sizes.

    Autograd notices a write to a saved tensor by its version, which a compiled view does not share.
    """
    if memory_of(node) not in visible or node.meta.get("saved_tensor_with_no_vc_check"):
        return [node]
    sizes = []
    while (base := viewed_by(node)) is not None:
        sizes += [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), torch.SymInt)]
        node = base
    return [node, *sizes]
