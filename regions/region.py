"""A region: a convex set of nodes with ports and a callable."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt.regions.canonical import digest, node_lines, value_text
from torchquilt.regions.display import Displayed
from torchquilt.regions.effects import draws, is_ordered, is_random, memory_of, written_by
from torchquilt.regions.port import Port
from torchquilt.regions.source import ModuleCall, SourceLine, modules_of, source_of
from torchquilt.regions.symbols import symbols_of

#: Takes one value per input port, and returns a sequence with one value per output port.
RegionCallable = Callable[..., Sequence[Any]]

_SYMBOL = re.compile(r"\b(?:s|u|zf|zuf)\d+\b")


class Region(Displayed):
    """A convex set of a program's nodes, which runs as one call.

    Attributes:
        name: ``g<N>.<fwd|bwd|inf>.r<i>``.
        nodes: its nodes in the program's graph, in order.
        inputs, outputs: its ports, in the order of the callable's arguments and results.
        callable: what runs it. A pass may replace or wrap it. ATen ops until one does.
        compiler: the name of the pass that compiled it, or None.
        code: the source that the compiler generated, or None.
        cut: why the graph was cut to make this region.
        notes: remarks that passes leave for ``explain()``, by the pass's name.
        data: anything that a pass attaches. Values that JSON can hold are saved.
        forward: for a backward region, the names of the forward regions that it belongs to.
        parts: for a run of regions joined into one capture, those regions.
    """

    def __init__(
        self,
        name: str,
        owner: GraphModule,
        nodes: Iterable[Node],
        inputs: Iterable[Port],
        outputs: Iterable[Port],
    ) -> None:
        self.name = name
        self.nodes = tuple(nodes)
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.compiler: str | None = None
        self.code: str | None = None
        self.cut = ""
        self.notes: dict[str, str] = {}
        self.data: dict[str, Any] = {}
        self.forward: tuple[str, ...] = ()
        self.parts: tuple[Region, ...] = ()
        self._owner = owner

    @classmethod
    def around(
        cls, name: str, owner: GraphModule, nodes: Sequence[Node], sizes: Mapping[Any, Node]
    ) -> Region:
        """The region of ``nodes``. ``sizes`` maps each dynamic size to the node that holds it."""
        inside = set(nodes)
        read = {arg: None for node in nodes for arg in node.all_input_nodes if arg not in inside}
        if sizes:
            # A compiler cannot recover s0 and s1 from a tensor whose size is s0 * s1.
            used = {s: None for node in [*read, *nodes] for s in symbols_of(node.meta.get("val"))}
            held = (sizes[symbol] for symbol in used if symbol in sizes)
            read.update((node, None) for node in held if node not in inside)
        written = {memory_of(target) for node in nodes for target in written_by(node)}
        inputs = [Port.of(n, mutated=bool(written) and memory_of(n) in written) for n in read]
        outputs = [Port.of(node) for node in nodes if not inside.issuperset(node.users)]
        return cls(name, owner, nodes, inputs, outputs)

    @cached_property
    def callable(self) -> RegionCallable:
        """What runs this region. ATen ops until a pass replaces it."""
        return to_callable(self)

    @cached_property
    def graph_module(self) -> GraphModule:
        """The region alone, as a module that takes its inputs and returns its outputs."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        for node in _nodes(self.inputs):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta.update({k: v for k, v in node.meta.items() if k == "val"})
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in _nodes(self.outputs)))
        return GraphModule(self._owner, graph)

    @cached_property
    def structure(self) -> tuple[str, ...]:
        """Its ops, constants, shapes, strides and dtypes, a line per node and with no names."""
        inputs = _nodes(self.inputs)
        names: dict[str, str] = {}

        def sized(text: str) -> str:
            return _SYMBOL.sub(lambda found: names.setdefault(found[0], f"${len(names)}"), text)

        lines = node_lines(self._owner, list(self.nodes), inputs, sized if self.is_dynamic else str)
        position = {node: i for i, node in enumerate([*inputs, *self.nodes])}
        returned = (f"%{position[n]} {value_text(n.meta.get('val'))}" for n in _nodes(self.outputs))
        return *lines, f"return {sized(', '.join(returned))}"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of ``structure``: equal for equal regions, in every process."""
        return digest("\n".join(self.structure))

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether any size in it is symbolic."""
        return any(symbols_of(node.meta.get("val")) for node in [*_nodes(self.inputs), *self.nodes])

    @cached_property
    def is_pure(self) -> bool:
        """Whether it only computes its outputs: it writes to nothing, draws nothing, and calls no
        op from outside torch, which might."""
        opaque = (node for node in self.nodes if is_ordered(node) and not is_random(node))
        return not any(opaque) and not any(draws(node) or written_by(node) for node in self.nodes)

    @cached_property
    def source(self) -> tuple[SourceLine, ...]:
        """The lines of the user's code that it came from, each once, in order."""
        return tuple(dict.fromkeys(filter(None, map(source_of, self.nodes))))

    @cached_property
    def modules(self) -> tuple[ModuleCall, ...]:
        """The module calls that its nodes ran in, each once, outer ones first."""
        return tuple(dict.fromkeys(call for node in self.nodes for call in modules_of(node)))

    def example_inputs(self) -> list[Any]:
        """Fresh values for the inputs, with the traced shapes and strides, to call it alone."""
        generator = torch.Generator().manual_seed(0)
        return [_example(node.meta.get("val"), generator) for node in _nodes(self.inputs)]


#: The number of elements from which freeing inputs early is worth a slower way to run a graph.
_WORTH_FREEING = 1 << 22


class AtenCallable:
    """Runs a graph op by op."""

    def __init__(self, graph_module: GraphModule) -> None:
        self.graph_module = graph_module

    def __call__(self, *args: Any) -> Sequence[Any]:
        results: Sequence[Any] = self.graph_module.forward(*args)
        return results

    def consume(self, args: list[Any]) -> Sequence[Any]:
        """The same, for a list that it may empty, to free each input after its last use."""
        if sum(arg.numel() for arg in args if type(arg) is torch.Tensor) < _WORTH_FREEING:
            return self(*args)
        interpreter = torch.fx.Interpreter(self.graph_module)
        interpreter.extra_traceback = False
        results: Sequence[Any] = interpreter.boxed_run(args)
        return results


def to_callable(region: Region) -> RegionCallable:
    """A callable that runs ``region`` as ATen ops, whatever passes have done to its own."""
    return AtenCallable(region.graph_module)


def _nodes(ports: Iterable[Port]) -> list[Node]:
    return [port.node for port in ports if port.node is not None]


def _hint(size: Any) -> Any:
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    return 2 if size.node.hint is None else size.node.hint


def _example(value: Any, generator: torch.Generator) -> Any:
    if not isinstance(value, torch.Tensor):
        return _hint(value)
    shape, strides = list(map(_hint, value.shape)), list(map(_hint, value.stride()))
    extent = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    # Zero is a valid index into anything, and small positive floats suit logs and roots.
    flat = torch.zeros(extent)
    if value.is_floating_point() or value.is_complex():
        flat.uniform_(0.01, 0.1, generator=generator)
    return flat.to(value.device, value.dtype).as_strided(shape, strides)
