"""Turn the nodes that a block made between two requests into steps that any call can repeat.

Most of them become one shared ``Block``. Writes to tensors from outside stay steps of their own,
and so do views that the ``Block``'s op could not return as fresh tensors.
"""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from torchquilt._compat import core
from torchquilt._compat.fields import identity_of
from torchquilt.front.blocks.effects import check_calls
from torchquilt.front.blocks.op import Block, Layout, Modes
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.sizes import Size, is_known
from torchquilt.regions.symbols import SYMBOLIC, symbols_of

#: Module calls below the block's own, with paths that start at the block.
Stack = dict[str, tuple[str, Any]]


@dataclass
class Stretch:
    """Nodes that follow each other in the outer graph, and how their tensors stood at the end."""

    nodes: list[Node]
    #: Whether they write to a tensor that an earlier stretch or the caller made.
    writes: bool
    modes: Modes
    #: By the id of a fake tensor.
    layouts: dict[int, Layout]
    versions: dict[int, int]

    def takes(self) -> list[Node]:
        """The nodes from outside that it uses, apart from sizes."""
        own, used = set(self.nodes), (each for n in self.nodes for each in n.all_input_nodes)
        return [node for node in dict.fromkeys(used) if node not in own and not is_size(node)]


@dataclass(eq=False)
class Step:
    """A node to make. Among its arguments, a ``Node`` is the one of the recorded call."""

    op: str
    target: Any
    args: Any
    kwargs: Any = field(default_factory=dict)
    #: The recorded node that it stands for, if there is one.
    like: Node | None = None
    #: Its value in the recorded call.
    value: Any = None


def value_of(node: Node) -> Any:
    """The fake value of one of Dynamo's nodes."""
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The fake tensors in that value."""
    leaves = core.pytree.tree_leaves(value_of(node))
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share their memory."""
    return identity_of(tensor.untyped_storage())


def is_size(node: Node) -> bool:
    """Whether ``node`` is a number, or a tuple of numbers such as a shape."""
    value = value_of(node)
    numbers = value if isinstance(value, tuple) else [value]
    return all(isinstance(each, (int, float, *SYMBOLIC)) for each in numbers)


def size_step(value: Any, symbol: Callable[[Any], Node], make: Callable[..., Any]) -> Any:
    """``value`` as constants, the ``symbol`` nodes, and what ``make`` makes of a ``Step``."""
    if isinstance(value, tuple):
        return tuple(size_step(each, symbol, make) for each in value)
    if not isinstance(value, SYMBOLIC):
        return value
    expression, symbols = value.node.expr, symbols_of(value)
    if not symbols:
        return value.node.hint
    if expression.is_Symbol:
        return symbol(expression)
    args = tuple(map(symbol, symbols))
    return make(Step("call_function", Size(expression, symbols), args, value=value))


class Plan:
    """The steps for one stretch.

    Args:
        wanted: the nodes of the stretch that something later uses.
        symbol: finds the outer graph's input for a symbol.
        attributes: what the outer graph's ``get_attr`` nodes refer to.
        inner_stack: a node's module calls below the block.
    """

    def __init__(
        self,
        stretch: Stretch,
        wanted: Collection[Node],
        symbol: Callable[[Any], Node],
        attributes: Mapping[str, Any],
        inner_stack: Callable[[Node], Stack],
    ) -> None:
        self.stretch, self._symbol = stretch, symbol
        self.steps: list[Step] = []
        self._own, self._made = set(stretch.nodes), dict[Node, Any]()
        self._takes = stretch.takes()
        _check_values(self._takes, stretch.nodes)
        changes_modes = check_calls(stretch.nodes, stretch.modes.grad)
        # An op that changes a tensor in place, or does nothing, has its input for its value.
        self._first = {id(value_of(n)): n for n in reversed([*self._takes, *stretch.nodes])}
        wanted = [node for node in stretch.nodes if node in wanted]
        self._whole = self._returned_whole(wanted)
        self._results: list[Step] = []
        self._site = Step("call_function", None, ())
        #: For each wanted node: a step, a node from outside, or a constant.
        self.gives = {} if stretch.writes else {node: self._needed(node) for node in wanted}
        if changes_modes and (not self._results or any(step.like for step in self.steps)):
            raise Refused("it changes a mode around a view or a write")
        if self._results:
            self._site.target = self._block(attributes, inner_stack)
            self.steps = [self._site, *self._results, *self.steps]
        else:
            self.steps, self._made = [], {}
            for node in stretch.nodes:
                self._made[node] = self._sized(node) if is_size(node) else self._copy(node)
            self.gives = {node: self._made[node] for node in wanted}

    def _returned_whole(self, wanted: list[Node]) -> set[Node]:
        """Those whose memory nothing else that is wanted or taken shares."""
        nodes = {self._first[id(value_of(n))] for n in (*self._takes, *wanted) if not is_size(n)}
        if not all(isinstance(value_of(node), torch.Tensor) for node in nodes):
            raise Refused("it keeps the results of one op together across a request")
        users = Counter(storage_of(value_of(node)) for node in nodes)
        alone = {node for node in nodes if users[storage_of(value_of(node))] == 1}
        return {node for node in alone if str(value_of(node).storage_offset()) == "0"}

    def _needed(self, node: Node) -> Any:
        if is_size(node):
            return self._sized(node)
        node = self._first[id(value_of(node))]
        if node in self._own and node not in self._made:
            if node in self._whole or not _is_view(node):
                args = self._site, len(self._results)
                result = Step("call_function", operator.getitem, args, {}, node, value_of(node))
                self._results.append(self._made.setdefault(node, result))
            else:
                self._made[node] = self._copy(node, self._needed)
        return self._made.get(node, node)

    def _sized(self, node: Node) -> Any:
        return size_step(value_of(node), self._symbol, self._add)

    def _copy(self, node: Node, given: Callable[[Node], Any] | None = None) -> Step:
        def earlier(each: Node) -> Any:
            return self._sized(each) if is_size(each) else self._made.get(each, each)

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), given or earlier)
        return self._add(Step(node.op, node.target, args, kwargs, node, value_of(node)))

    def _add(self, step: Step) -> Step:
        self.steps.append(step)
        return step

    def _block(self, attributes: Mapping[str, Any], inner_stack: Callable[[Node], Stack]) -> Block:
        nodes, layouts, graph = self.stretch.nodes, self.stretch.layouts, Graph()
        values = [value_of(each) for node in nodes for each in (node, *node.all_input_nodes)]
        symbols = {s: self._symbol(s) for s in dict.fromkeys(symbols_of(values))}
        tensors = list(dict.fromkeys(self._first[id(value_of(node))] for node in self._takes))
        copies: dict[Node, Any] = {}
        for index, node in enumerate([*symbols.values(), *tensors]):
            copies[node] = graph.placeholder(f"input_{index}")
            copies[node].meta["example_value"] = value_of(node)

        def make(step: Step) -> Node:
            node = graph.call_function(step.target, step.args)
            node.meta["example_value"] = step.value
            return node

        def copy_of(node: Node) -> Any:
            if node not in copies and is_size(node):
                copies[node] = size_step(value_of(node), lambda s: copies[symbols[s]], make)
            return copies[node if node in copies else self._first[id(value_of(node))]]

        for node in nodes:
            copies[node] = graph.node_copy(node, copy_of)
            copies[node].meta["nn_module_stack"] = inner_stack(node)
        results = [step.like for step in self._results if step.like]
        graph.output(tuple(copies[node] for node in results))
        held = {str(n.target): attributes[str(n.target)] for n in nodes if n.op == "get_attr"}
        self._site.args = (*symbols.values(), *tensors)
        self._site.value = tuple(map(value_of, results))
        return Block(
            GraphModule(held, graph),
            [layouts[id(value_of(node))] for node in tensors],
            [layouts[id(value_of(node))] for node in results],
            self.stretch.modes,
            sizes=[value_of(node) for node in symbols.values()],
        )


def filled(value: Any, made: Callable[[Any], Any]) -> Any:
    """A step's arguments, with what ``made`` gives for each step and node among them."""
    return map_aggregate(value, lambda each: made(each) if isinstance(each, Step | Node) else each)


def _is_view(node: Node) -> bool:
    """Whether it shares the memory of an input, or is one of several results that do."""
    if node.target is operator.getitem and isinstance(
        value_of(node.all_input_nodes[0]), tuple | list
    ):
        return _is_view(node.all_input_nodes[0])
    given = {storage_of(tensor) for each in node.all_input_nodes for tensor in tensors_of(each)}
    return any(storage_of(tensor) in given for tensor in tensors_of(node))


def _check_values(takes: list[Node], nodes: list[Node]) -> None:
    if not all(isinstance(value_of(node), torch.Tensor) for node in takes):
        raise Refused("it uses a value from outside that is neither a tensor nor a size")
    for node in (*takes, *nodes):
        shapes = [size for tensor in tensors_of(node) for size in tensor.shape]
        if not all(map(is_known, [value_of(node), *shapes])):
            raise Refused("a size or a number in it depends on data")
        if isinstance(value_of(node), torch.SymFloat) and node.target == "item":
            raise Refused("it reads a float that has changed between calls")
