"""Make the ATen graph of a deep model's inference from parts that are each lowered once.

What lies between blocks, such as the update of a cache, repeats as they do. AOTAutograd then sees
only an outline of the graph, for the code that it puts around it. Whatever the parts could get
wrong is refused, and goes through AOTAutograd whole.
"""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import autograd, dynamo, saving
from torchquilt._compat.fields import copy_weights_sources, dynamo_source_of, set_dynamo_source
from torchquilt.front.blocks.inline import calls_in, copy_in
from torchquilt.front.blocks.op import Layout, Modes, Site
from torchquilt.front.blocks.parts import Part, is_plain
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.sizes import is_known
from torchquilt.front.blocks.stretches import is_size, storage_of, tensors_of, value_of
from torchquilt.front.lowering.owned import Lifted
from torchquilt.regions.program import Program, results_of
from torchquilt.regions.scope import log

_WRITE = torch.ops.aten.copy_.default
_PLACE = ("nn_module_stack", "stack_trace")


@contextlib.contextmanager
def stitched(lifted: Lifted) -> Iterator[Lifted]:
    """What to give AOTAutograd meanwhile: an outline that stands for ``lifted``, or that itself."""
    traced = lifted.program
    whole = None
    if not torch.is_grad_enabled() and calls_in(traced.graph_module):
        try:
            whole = _Whole(traced.graph_module)
        except Exception as error:  # if the fault is the model's, it comes again
            log.debug("%s is lowered whole: %r", traced.name, error)
    if whole is None:
        yield lifted
        return
    trace, waiting = autograd.graph_compile.aot_dispatch_base_graph, [whole]

    def capture(function: Any, inputs: Any, described: Any, *args: Any, **options: Any) -> Any:
        if not waiting:  # a compiler's own use of AOTAutograd
            return trace(function, inputs, described, *args, **options)
        return waiting.pop().finished(inputs, described), inputs, described, None

    outline = Program(traced.name, "traced", whole.outline(), traced.scope)
    with dynamo.replaced(autograd.graph_compile, "aot_dispatch_base_graph", capture):
        yield lifted._replace(program=outline)


class _Whole:
    """The ATen graph of ``traced``. A tensor is known by the id of Dynamo's fake of it."""

    def __init__(self, traced: GraphModule) -> None:
        self._traced, graph = traced, traced.graph
        self._inputs = list(graph.find_nodes(op="placeholder"))
        self._results = results_of(graph)
        self._check_edges()
        _check_identities(graph)
        self._module = saving.LazyGraphModule(torch.nn.Module(), Graph())
        self._graph = self._module.graph
        self._given = {n: self._graph.placeholder(f"arg{i}_1") for i, n in enumerate(self._inputs)}
        self._end = self._graph.output(())
        #: The node that holds each tensor's latest value, and each symbol.
        self._latest: dict[int, Any] = {}
        self._symbols: dict[Any, Node] = {}
        #: For each storage, the tensors on it that are inputs or leave a part.
        self._sharing: dict[int, set[int]] = defaultdict(set)
        #: The tensors that a part writes to, with the last node that does.
        self._writes: dict[int, tuple[torch.Tensor, Node]] = {}
        self._lowered: dict[Hashable, GraphModule] = {}
        self._attributes: dict[Any, str] = {}
        self._sizes: dict[Node, Any] = {}
        for node, copy in self._given.items():
            copy.meta["val"] = value = value_of(node)
            if not isinstance(value, torch.SymInt):
                self._hold(node, copy)
            elif value.node.expr.is_Symbol:
                self._symbols.setdefault(value.node.expr, copy)
        body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        for is_call, nodes in itertools.groupby(body, _is_of_a_call):
            if not is_call:
                self._add_part(list(nodes))
            for node in nodes if is_call else ():
                if isinstance(node.target, Site):
                    self._add_call(node, node.target)
        self._add_part([], [node for node in dict.fromkeys(self._results) if is_size(node)])
        self._close()

    def outline(self) -> GraphModule:
        """A graph with the same inputs, writes and results, which computes nothing."""
        graph = Graph()
        copies = {node: graph.node_copy(node) for node in self._inputs}
        for node, copy in copies.items():
            set_dynamo_source(copy, dynamo_source_of(node))
            if id(value_of(node)) in self._writes:
                graph.call_method("zero_", (copy,))
        values = [value_of(node) for node in self._results]

        tensors = {id(each): each for each in values if isinstance(each, torch.Tensor)}
        returned = {id(value_of(n)): c for n, c in copies.items() if id(value_of(n)) in tensors}

        def results(*inputs: torch.Tensor) -> list[Any]:
            made = dict(zip(returned, inputs, strict=True))
            made |= {key: Layout.of(t).empty() for key, t in tensors.items() if key not in made}
            return [made.get(id(each), each) for each in values]

        graph.output(graph.call_function(results, tuple(returned.values())))
        module: GraphModule = saving.LazyGraphModule(self._traced, graph)
        module.meta.update(self._traced.meta)
        copy_weights_sources(self._traced, module)
        return module

    def finished(self, inputs: Sequence[Any], described: Sequence[Any]) -> GraphModule:
        """The graph as AOTAutograd would give it, for its own stand-ins for the ``inputs``."""
        for node, value, each in zip(self._given.values(), inputs, described, strict=True):
            if isinstance(value, torch.Tensor) and not _is_laid_out_as(value, node.meta["val"]):
                raise Refused("the model changes the layout of an input")
            node.meta.update(val=autograd.extract_val(value), desc=each)
        self._end.meta["desc"] = [autograd.PlainAOTOutput(i) for i in range(len(self._results))]
        self._graph.eliminate_dead_code()
        self._module.recompile()
        module: GraphModule = self._module
        return module

    def _check_edges(self) -> None:
        if (
            next(itertools.chain(self._traced.parameters(), self._traced.buffers()), None)
            is not None
        ):
            raise Refused("it holds tensors of its own")
        given, returned = ([*map(value_of, each)] for each in (self._inputs, self._results))
        for value in (*given, *returned):
            is_number = type(value) is torch.SymInt and is_known(value)
            if not is_number and not (is_plain(value) and all(map(is_known, value.shape))):
                raise Refused("an input or a result is neither a plain tensor nor a size")
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        memory, own = set(map(storage_of, tensors)), set(map(id, tensors))
        if len(own) < len(tensors):
            raise Refused("it takes one tensor twice")
        for value in (each for each in returned if isinstance(each, torch.Tensor)):
            if value.requires_grad or (storage_of(value) in memory and id(value) not in own):
                raise Refused("it returns a view of an input, or a tensor with gradients on")

    def _hold(self, node: Node, copy: Node) -> None:
        value = value_of(node)
        self._latest[id(value)] = copy
        self._sharing[storage_of(value)].add(id(value))

    def _add_call(self, call: Node, site: Site) -> None:
        block = site.block
        if block.forward is None or block.backward is not None or block.modes != Modes.now():
            raise Refused("a block runs in a mode of its own")
        given = [
            self._given[node] if is_size(node) else self._latest[id(value_of(node))]
            for node in call.args
            if isinstance(node, Node)
        ]
        copies = copy_in(self._module, self._end, site, block.forward, given, self._attributes)
        results: list[Any] = block.results(backward=False)
        for item in call.users:
            index: Any = item.args[1]
            self._hold(item, copies[results[index]])

    def _add_part(self, nodes: list[Node], sizes: Sequence[Node] = ()) -> None:
        inside = set(nodes)
        leaving = [n for n in nodes if not inside.issuperset(n.users) and not is_size(n)]
        if not all(is_plain(value_of(node)) for node in leaving):
            raise Refused("a value that is no plain tensor passes a block")
        new = {id(value_of(n)): n for n in leaving if id(value_of(n)) not in self._latest}
        part = Part(nodes, [*new.values(), *sizes], lambda n: id(value_of(n)) in self._latest)
        if not part.nodes and not sizes:
            return
        holders = {s: self._symbols[s] for s in part.symbols if s in self._symbols}
        given = [self._latest[id(value_of(node))] for node in part.inputs]
        layouts = [
            Layout.of(copy.meta["val"])._replace(requires_grad=value_of(node).requires_grad)
            for node, copy in zip(part.inputs, given, strict=True)
        ]
        if (key := part.key(layouts)) not in self._lowered:
            values = {symbol: node.meta["val"] for symbol, node in holders.items()}
            self._lowered[key] = part.lowered(self._traced, layouts, values)
        inner = self._lowered[key]
        inputs = inner.graph.find_nodes(op="placeholder")
        taken = [*holders.values(), *given]
        copies = copy_in(self._module, self._end, None, inner, taken, self._attributes)
        for node in (
            each for each in inner.graph.nodes if each.op not in ("placeholder", "output")
        ):
            meta = copies[node].meta
            origins = [part.nodes[int(index)] for index in meta.pop(_PLACE[0], ())]
            meta.update({k: each.meta[k] for each in origins for k in _PLACE if k in each.meta})
        for write in inner.graph.find_nodes(op="call_function", target=_WRITE):
            written = part.inputs[inputs.index(write.args[0]) - len(holders)]
            self._put_off(copies[write], value_of(written))
        for node, result in zip(part.outputs, results_of(inner.graph), strict=True):
            if is_size(node):
                self._sizes[node] = copies.get(result, result)
            elif _traced_layout(copies[result].meta["val"]) == _traced_layout(value_of(node)):
                self._hold(node, copies[result])
            else:
                raise Refused("autograd lays a tensor out otherwise than Dynamo")

    def _put_off(self, write: Any, tensor: torch.Tensor) -> None:
        """Later parts read the new value. Only an input is written to, and only at the end."""
        value = write.args[1]
        if write.users or not _is_laid_out_as(value.meta["val"], tensor):
            raise Refused("a write gives a tensor another layout")
        self._latest[id(tensor)], self._writes[id(tensor)] = value, (tensor, write)
        self._graph.erase_node(write)

    def _close(self) -> None:
        if any(len(self._sharing[storage_of(each)]) > 1 for each, _ in self._writes.values()):
            raise Refused("it writes to memory that two tensors share")
        for node, copy in self._given.items():
            if (key := id(value_of(node))) in self._writes:
                with self._graph.inserting_before(self._end):
                    write = self._graph.call_function(_WRITE, (copy, self._latest[key]))
                write.meta.update(self._writes[key][1].meta)
        results = (
            self._sizes[node] if is_size(node) else self._latest[id(value_of(node))]
            for node in self._results
        )
        self._end.args = (tuple(results),)


def _check_identities(graph: Graph) -> None:
    """Two nodes may have one fake for their value only if the second passes that tensor on."""
    seen: set[int] = set()
    for node in graph.nodes:
        own = set(map(id, tensors_of(node)))
        given = (id(tensor) for each in node.all_input_nodes for tensor in tensors_of(each))
        if (again := own & seen) and again.difference(given):
            raise Refused("two of its tensors cannot be told apart")
        seen |= own


def _traced_layout(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Each size and stride in the traced call, apart from dimensions that hold one element."""
    numbers: Any = zip(tensor.shape, tensor.stride(), strict=True)
    pairs = ([n if type(n) is int else n.node.hint for n in pair] for pair in numbers)
    return [(size, stride if size > 1 else 0) for size, stride in pairs]


def _is_of_a_call(node: Node) -> bool:
    called = node.args[0] if node.target is operator.getitem else node
    return isinstance(called, Node) and isinstance(called.target, Site)


def _is_laid_out_as(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Compared without a guard on any size."""

    def facts(value: torch.Tensor) -> Any:
        numbers: Any = (*value.shape, *value.stride())
        return value.dtype, [n if type(n) is int else n.node.expr for n in numbers]

    return bool(facts(tensor) == facts(other))
