"""The nodes between two calls of blocks, as a graph of their own that autograd can lower once."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from torchquilt._compat import core, saving
from torchquilt.front.blocks.effects import check_calls
from torchquilt.front.blocks.inline import differentiate
from torchquilt.front.blocks.op import Block, Layout, Modes
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.sizes import Size, is_known
from torchquilt.front.blocks.stretches import Step, is_size, size_step, value_of
from torchquilt.guards import state
from torchquilt.regions.effects import BY_ADDRESS, packet_of, written_by
from torchquilt.regions.program import results_of
from torchquilt.regions.symbols import depends_on_data, symbols_of

#: Where the calls come from that give a number and do nothing else. ``None`` is a tensor's method.
_ARITHMETIC = ("_operator", "math", "builtins", "torch", "torch._ops.aten", None)


class Part:
    """Neighbouring nodes of a torch-level graph that needs no gradient.

    Args:
        wanted: those of the graph's nodes that it must give the value of.
        is_given: whether a tensor is known before the part runs.
    """

    def __init__(
        self, nodes: Sequence[Node], wanted: Sequence[Node], is_given: Callable[[Node], bool]
    ) -> None:
        for node in nodes:
            _check(node)
        check_calls(nodes, grad=False)
        #: Sizes are left out, and computed from their symbols wherever they are used.
        self.nodes = [node for node in nodes if not is_size(node)]
        inside = set(self.nodes)
        used = [each for node in self.nodes for each in node.all_input_nodes]
        outside = [each for each in used if each not in inside and not is_size(each)]
        if not all(is_plain(value_of(node)) and is_given(node) for node in outside):
            raise Refused("a value that is no plain tensor passes a block")
        self._outside = outside
        self.inputs = list({id(value_of(node)): node for node in outside}.values())
        self.outputs = list(wanted)
        values = [value_of(node) for node in (*self.nodes, *used, *wanted)]
        self.symbols = list(dict.fromkeys(symbols_of(values)))

    def key(self, layouts: Sequence[Layout]) -> Hashable:
        """Equal for two parts only if one ATen graph serves both."""
        given = {id(value_of(node)): index for index, node in enumerate(self.inputs)}
        numbers = {node: -1 - given[id(value_of(node))] for node in self._outside}
        numbers |= {node: index for index, node in enumerate(self.nodes)}

        def text(value: Any) -> Any:
            if isinstance(value, Node):
                return f"%{numbers[value]}" if value in numbers else f"size {value_of(value)}"
            return (type(value), repr(value)) if state.is_plain(value) else id(value)

        calls = [
            (n.op, text(n.target), map_aggregate((n.args, n.kwargs), text)) for n in self.nodes
        ]
        return repr((calls, [*map(text, self.outputs)], layouts, self.symbols))

    def lowered(
        self, owner: GraphModule, layouts: Sequence[Layout], sizes: Mapping[Any, torch.SymInt]
    ) -> GraphModule:
        """Its ATen graph. That takes ``sizes``, and then inputs with these ``layouts``.

        A node's ``nn_module_stack`` holds only the position of the node that it came from.
        """
        graph = Graph()
        symbols = {symbol: graph.placeholder(f"size_{i}") for i, symbol in enumerate(sizes)}
        given = {
            id(value_of(n)): graph.placeholder(f"input_{i}") for i, n in enumerate(self.inputs)
        }
        copies = {node: given[id(value_of(node))] for node in self._outside}

        def make(step: Step) -> Node:
            return graph.call_function(step.target, step.args)

        def copy_of(node: Node) -> Any:
            if node not in copies:
                copies[node] = size_step(value_of(node), symbols.__getitem__, make)
            return copies[node]

        for index, node in enumerate(self.nodes):
            copies[node] = graph.node_copy(node, copy_of)
            copies[node].meta["nn_module_stack"] = {str(index): (str(index), Part)}
        graph.output(tuple(map(copy_of, self.outputs)))
        module = saving.LazyGraphModule(owner, graph)
        block = Block(module, layouts, (), Modes.now(), list(sizes.values()))
        differentiate(block)
        if block.forward is None or block.backward is not None:
            raise Refused("it needs a gradient")
        _check_lowered(block.forward.graph, len(sizes) + len(layouts), len(self.outputs))
        return block.forward


def is_plain(value: Any) -> bool:
    """Whether the layout of this fake tensor is all that a trace can learn of it."""
    is_dense = type(value) is core.FakeTensor and value.layout is torch.strided
    return is_dense and not (value.is_conj() or value.is_neg() or value.constant is not None)


def _check(node: Node) -> None:
    value, target = value_of(node), node.target
    if node.op == "call_module" or node.meta.get("custom"):
        raise Refused("it has a module or an annotation")
    if getattr(target, "__name__", None) == "_set_grad_enabled" and node.args[0]:
        raise Refused("it switches gradients on")
    for each in core.pytree.tree_leaves(value):
        numbers = each.shape if isinstance(each, torch.Tensor) else [each]
        if isinstance(each, torch.SymFloat) or not all(map(is_known, numbers)):
            raise Refused("a number in it is a dynamic float, or depends on data")
    if is_size(node) and not isinstance(target, Size) and target is not operator.getitem:
        home = None if node.op == "call_method" else getattr(target, "__module__", "")
        if home not in _ARITHMETIC or value == ():
            raise Refused("a call in it that gives a number may have an effect")


def _check_lowered(graph: Graph, inputs: int, outputs: int) -> None:
    """Autograd adds inputs and results for effects and for changed layouts."""
    if (len(graph.find_nodes(op="placeholder")), len(results_of(graph))) != (inputs, outputs):
        raise Refused("it does more than compute and write values")
    for node in graph.nodes:
        if packet_of(node) in BY_ADDRESS or depends_on_data(node):
            raise Refused("it addresses a storage, or has a size that depends on data")
        if written_by(node) and node.target is not torch.ops.aten.copy_.default:
            raise Refused("it gives a tensor other memory")
