"""The pass that runs linear layers which share an input as one product."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from torchquilt._compat import core
from torchquilt.regions.program import Program
from torchquilt.regions.tidy import PLACE
from torchquilt.transforms.toolkit.matching import PatternTransform
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.purity import is_pure
from torchquilt.transforms.toolkit.spelling import node_name, spelling_of
from torchquilt.transforms.toolkit.transform import Stage


@dataclass(frozen=True, repr=False)
class MergeLinears(PatternTransform):
    """Turns projections of one input, such as query, key and value, into one matrix product.

    The weights are joined inside the graph, on every call. So the model is untouched, no copy can
    go stale, and each weight gets its own gradient; the price is that copy.
    """

    stage = Stage.REWRITE

    def apply(self, program: Program) -> Program:
        graph = program.graph_module.graph
        groups: dict[Any, list[Node]] = {}
        barrier = None  # nothing moves past a write or a change of mode
        for node in graph.nodes:
            if node_name(node) == "linear" and (key := _key(node)):
                groups.setdefault((barrier, *key), []).append(node)
            elif not is_pure(node):
                barrier = node
        merged = [group for group in groups.values() if len(group) > 1]
        for group in merged:
            _merge(graph, group)
        self.report(program, len(merged), "No two linear layers read the same tensor.")
        return program


def _key(node: Node) -> tuple[Any, ...] | None:
    """What layers must have in common to merge; None if this one cannot."""
    source, weight, bias = spelling_of(node).arguments.values()
    held = [each for each in (weight, bias) if each is not None]
    # Inputs exist before the first of the layers runs. Subclasses may not concatenate.
    if not node.users or any(each.op != "placeholder" for each in held):
        return None
    values = [value_of(each) for each in held]
    shapes = [value.shape for value in values]
    if any(type(value) is not core.FakeTensor or value.layout != torch.strided for value in values):
        return None
    if (
        len(shapes[0]) != 2
        or type(shapes[0][0]) is not int
        or shapes[1:] not in ([], [shapes[0][:1]])
    ):
        return None
    return source, *((value.dtype, value.requires_grad) for value in values)


def _merge(graph: Graph, layers: Sequence[Node]) -> None:
    sources, weights, biases = zip(
        *(spelling_of(n).arguments.values() for n in layers), strict=True
    )
    with graph.inserting_before(layers[0]):
        weight = graph.call_function(torch.cat, (list(weights),))
        bias = None if biases[0] is None else graph.call_function(torch.cat, (list(biases),))
        product = graph.call_function(torch.nn.functional.linear, (sources[0], weight, bias))
        sizes = [value_of(each).shape[0] for each in weights]
        parts = graph.call_function(torch.split, (product, sizes, -1))
    for index, layer in enumerate(layers):
        with graph.inserting_before(layer):
            view = graph.call_function(operator.getitem, (parts, index))
            # The model may reshape or write to a layer's result, so it gets memory of its own.
            part = graph.call_method("clone", (view,), {"memory_format": torch.contiguous_format})
        part.meta.update({key: layer.meta[key] for key in PLACE if key in layer.meta})
        layer.replace_all_uses_with(part)
        graph.erase_node(layer)
