"""Mend the graphs that Dynamo makes of the backwards of ``torch.autograd.Function``s."""

import re

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import autograd, engine
from torchquilt.errors import QuiltError
from torchquilt.regions.program import results_of

#: The frame of ``once_differentiable`` in a node's stack.
_ONCE = re.compile(r'autograd.function\.py", line \d+, in wrapper')


def tie_constant_gradients(graph_module: GraphModule) -> None:
    """Make each result of a custom backward in a torch-level graph depend on what it is given.

    A mixture of experts adds its auxiliary loss by a backward that returns ones. The graph would
    not show which outputs that term belongs to.
    """
    for owner in (each for each in graph_module.modules() if isinstance(each, GraphModule)):
        for call in owner.graph.find_nodes(op="call_function", target=autograd.function_apply):
            forward, backward = (getattr(owner, node.target) for node in call.args[:2])
            _tie(backward.graph, saved=len(results_of(forward.graph)[1]))
            _keep_grad_mode(backward.graph)
            backward.recompile()


def _keep_grad_mode(graph: Graph) -> None:
    """Dynamo switches gradients off in a custom backward, which would cut a double backward."""
    switches = graph.find_nodes(op="call_function", target=engine.set_grad_enabled)
    if len(switches) < 2 or (switches[0].args, switches[-1].args) != ((False,), (True,)):
        return
    if any(_ONCE.search(node.stack_trace or "") for node in graph.nodes):
        with graph.inserting_before(switches[0]):
            graph.call_function(_refuse_history)
    graph.erase_node(switches[0])
    graph.erase_node(switches[-1])


def _refuse_history() -> None:
    if torch.is_grad_enabled():
        raise QuiltError(
            "A backward with create_graph=True reached a function that is marked "
            "once_differentiable. Leave out create_graph=True, or give it a second derivative."
        )


def _tie(graph: Graph, saved: int) -> None:
    def is_tensor(node: Node) -> bool:
        return torch.is_tensor(node.meta.get("example_value"))

    inputs = graph.find_nodes(op="placeholder")
    given = list(filter(is_tensor, inputs[: len(inputs) - saved]))
    derived = set(given)
    for node in graph.nodes:
        is_size = isinstance(node.meta.get("example_value"), torch.SymInt | torch.Size)
        if not is_size and not derived.isdisjoint(node.all_input_nodes):
            derived.add(node)
    output = graph.output_node()
    for result in [n for n in output.all_input_nodes if is_tensor(n) and n not in derived]:
        value, tied = result.meta["example_value"], result
        like = {"dtype": value.dtype, "device": value.device}
        with graph.inserting_before(output):
            for gradient in given:
                zero = graph.call_method("new_zeros", (gradient, ()), like)
                tied = graph.call_method("add", (tied, zero))
                tied.meta["example_value"] = value
        output.replace_input_with(result, tied)
