"""Keep the outputs that a loss does not use out of the gradients.

AOTAutograd has one backward for all of a graph's outputs, and gives it zeros for an unused one.
Eager would not run that part at all. Zero times infinity is NaN, and a weight that gets zeros in
place of None is decayed by its optimizer.

So the backward takes a flag wherever the gradients of different outputs meet, and drops what
comes only from unused ones. One compiled and captured backward then serves every choice of outputs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from torchquilt.regions.effects import memory_of
from torchquilt.regions.program import results_of
from torchquilt.regions.tidy import PLACE
from torchquilt.transforms.toolkit.propagate import faking

aten = torch.ops.aten
#: Stands among the outputs for a term that comes from none of them, and so always counts.
_ALWAYS = -1


class Flag(NamedTuple):
    """An input of the backward that says whether any of these outputs has a gradient."""

    outputs: Sequence[int]
    device: str


class Ports(NamedTuple):
    """Positions among the inputs and outputs of autograd's node for a graph."""

    #: Of each output, by AOTAutograd's description of it.
    outputs: dict[Any, int]
    #: Of the input that each result of the backward is the gradient of.
    gradients: list[int | None]
    #: AOTAutograd's description of each result of the forward.
    results: Sequence[Any] = ()

    @classmethod
    def of(cls, joint: Graph, outputs: int) -> "Ports":
        """Read them before the graph is split, which may lose the descriptions."""
        given = joint.find_nodes(op="placeholder")
        inputs = _positions(n.meta.get("desc") for n in given if _is_tensor(n))
        described = joint.output_node().meta["desc"]
        of_inputs = (whole(getattr(whole(each), "grad_of", None)) for each in described[outputs:])
        gradients = list(map(inputs.get, of_inputs))
        return cls(_positions(described[:outputs]), gradients, described[:outputs])


@dataclass
class UnusedOutputs:
    """Which outputs each part of a backward comes from, by their positions in autograd's node."""

    #: For each gradient, by its position among the tensor inputs.
    needs: dict[int, list[int]] = field(default_factory=dict)
    #: The backward's last inputs.
    flags: list[Flag] = field(default_factory=list)
    #: The outputs that have gradients; and the sets of them whose backwards read one saved tensor.
    outputs: frozenset[int] = frozenset()
    sharing: frozenset[frozenset[int]] = frozenset()

    @classmethod
    def dropped_from(cls, backward: Graph, ports: Ports) -> "UnusedOutputs":
        """Add the flags to ``backward``."""
        sources = _sources(backward, ports.outputs)
        needs: dict[int, set[int]] = {}
        for gradient, position in zip(results_of(backward), ports.gradients, strict=True):
            if position is not None and isinstance(gradient, Node):
                needs.setdefault(position, set()).update(sources[gradient] or [_ALWAYS])
        conditional = {i: sorted(each) for i, each in needs.items() if _ALWAYS not in each}
        sharing = frozenset(
            sources[node]
            for node in backward.nodes
            for operand in node.all_input_nodes
            if node.op != "output" and not sources[operand] and _is_tensor(operand)
        )
        outputs = frozenset().union(*(sources[n] for n in backward.find_nodes(op="placeholder")))
        return cls(conditional, _add_flags(backward, sources), outputs, sharing)

    def left_after(self, used: Sequence[bool]) -> frozenset[int]:
        """The outputs that eager could still backpropagate, after a backward of these."""
        chosen = {i for i, is_used in enumerate(used) if is_used}
        return self.outputs.difference(chosen, *(each for each in self.sharing if each & chosen))

    def flag_values(self, used: Sequence[bool]) -> list[torch.Tensor]:
        """The flags for a backward of these outputs."""
        return [
            torch.full((), any(used[i] for i in outputs), device=device)
            for outputs, device in self.flags
        ]

    def without_gradient(self, used: Sequence[bool]) -> set[int]:
        """The inputs that get no gradient from these outputs."""
        return {i for i, outputs in self.needs.items() if not any(used[j] for j in outputs)}


def _is_tensor(node: Node) -> bool:
    return torch.is_tensor(node.meta.get("val"))


def whole(described: Any) -> Any:
    """AOTAutograd's description of a tensor subclass, given that of one of its parts."""
    while type(described).__name__.startswith("Subclass"):
        described = described.base
    return described


def _positions(described: Iterable[Any]) -> dict[Any, int]:
    """Autograd sees a tensor subclass whole, and no effect token."""
    seen = dict.fromkeys(whole(each) for each in described if "Token" not in type(each).__name__)
    return {each: position for position, each in enumerate(seen)}


def _sources(backward: Graph, outputs: dict[Any, int]) -> dict[Node, frozenset[int]]:
    """For each node, the outputs whose gradients it is computed from."""
    sources: dict[Node, frozenset[int]] = {}
    for node in backward.nodes:
        operands = [sources[each] for each in node.all_input_nodes]
        sources[node] = frozenset().union(*operands)
        if output := getattr(whole(node.meta.get("desc")), "output", None):
            sources[node] = frozenset([outputs[whole(output)]])
        elif isinstance(node.meta.get("val"), torch.SymInt):
            sources[node] = frozenset()
        elif node.meta.get("is_gradient_acc") and any(operands) and not all(operands):
            sources[node] |= {_ALWAYS}
    return sources


def _add_flags(graph: Graph, sources: dict[Node, frozenset[int]]) -> list[Flag]:
    meeting = dict.fromkeys(
        memory_of(operand)
        for node in graph.nodes
        if node.op == "call_function"
        for operand in node.all_input_nodes
        if sources[operand] and sources[operand] < sources[node] and _ALWAYS not in sources[operand]
    )
    flags: dict[Flag, Node] = {}
    last = graph.find_nodes(op="placeholder")[-1:]
    for node in meeting:
        value = node.meta.get("val")
        # An unused output's own gradient is zeros already.
        if node.op == "placeholder" or not isinstance(value, torch.Tensor):
            continue
        if value.layout is torch.strided and (value.is_floating_point() or value.is_complex()):
            flag = Flag(tuple(sorted(sources[node])), str(value.device))
            if flag not in flags:
                with graph.inserting_after([*last, *flags.values()][-1]), faking([node]):
                    flags[flag] = graph.placeholder(f"tangents_used_{len(flags)}")
                    flags[flag].meta["val"] = value.new_empty((), dtype=torch.bool)
            _zero_unless(flags[flag], node)
    return list(flags)


def _zero_unless(flag: Node, node: Node) -> None:
    graph, value = node.graph, node.meta["val"]
    like = {"dtype": value.dtype, "device": value.device}
    with graph.inserting_before(node.next):
        zero = graph.call_function(aten.scalar_tensor.default, (0,), like)
        kept = graph.call_function(aten.where.self, (flag, node, zero))
    node.replace_all_uses_with(kept, lambda user: user is not kept)
    place = {key: node.meta[key] for key in PLACE if key in node.meta}
    with faking([node]):
        zero.meta = place | {"val": value.new_empty(())}
        kept.meta = place | {"val": torch.where(flag.meta["val"], value, zero.meta["val"])}
