"""The pass that runs linear layers which share an input as one product."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.derive import derive, is_weight
from torchquilt.transforms.toolkit.find import find_nodes
from torchquilt.transforms.toolkit.layers import find_plain, is_fixed
from torchquilt.transforms.toolkit.matching import PatternTransform
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.purity import is_pure
from torchquilt.transforms.toolkit.spelling import arguments_of
from torchquilt.transforms.toolkit.transform import Stage


@dataclass(frozen=True, repr=False)
class MergeLinears(PatternTransform):
    """Turns projections of one input, such as query, key and value, into one matrix product.

    Weights that get no gradient are joined once, and again when one changes. Those that are being
    trained change at every step, and are joined inside the graph. The model is left as it is.
    """

    stage = Stage.REWRITE

    def apply(self, program: Program) -> Program:
        self.report(program, merge_linears(program), "No two linear layers read the same tensor.")
        return program


def merge_linears(program: Program, only_once: bool = False) -> int:
    """Merge each group of layers, or only those whose weights can be joined once. Counts them."""
    layers, plain = set(find_nodes(program, "linear")), set(find_plain(program, "linear"))
    groups: dict[Any, list[Node]] = {}
    barrier = None  # nothing moves past a write or a change of mode
    for node in program.graph_module.graph.nodes:
        if node in layers and (key := _key(node)):
            groups.setdefault((barrier, *key), []).append(node)
        elif not is_pure(node):
            barrier = node
    several = (group for group in groups.values() if len(group) > 1)
    found = [(each, plain.issuperset(each) and all(map(_joins_once, each))) for each in several]
    merged = [(group, once) for group, once in found if once or not only_once]
    for group, once in merged:
        _merge(program, group, once)
    return len(merged)


def joined(*weights: torch.Tensor) -> torch.Tensor:
    """The weight, or the bias, of the merged layer. Saved models name this."""
    return torch.cat(weights)


def _held(layer: Node) -> list[Node]:
    return [each for each in map(arguments_of(layer).get, ("weight", "bias")) if each is not None]


def _joins_once(layer: Node) -> bool:
    has_gradient = value_of(layer).requires_grad
    return all(
        is_fixed(w) and not (has_gradient and value_of(w).requires_grad) for w in _held(layer)
    )


def _key(node: Node) -> tuple[Any, ...] | None:
    """What layers must have in common to merge; None if this one cannot."""
    held, result = _held(node), value_of(node)
    # These exist before the first of the layers runs. Subclasses may not concatenate.
    if not node.users or not held or not all(w.op == "placeholder" or is_weight(w) for w in held):
        return None
    values = [value_of(each) for each in held]
    if any(
        hasattr(v, "__tensor_flatten__") or v.layout != torch.strided for v in (*values, result)
    ):
        return None
    shapes = [value.shape for value in values]
    if (
        len(shapes[0]) != 2
        or type(shapes[0][0]) is not int
        or shapes[1:] not in ([], [shapes[0][:1]])
        or arguments_of(node).get("out") is not None
    ):
        return None
    return arguments_of(node)["self"], *((value.dtype, value.requires_grad) for value in values)


def _merge(program: Program, layers: Sequence[Node], once: bool) -> None:
    graph, first = program.graph_module.graph, value_of(layers[0])
    sizes = [value_of(_held(layer)[0]).shape[0] for layer in layers]
    with graph.inserting_before(layers[0]):
        held = [
            derive(program, joined, *each)
            if once
            else graph.call_function(torch.cat, (list(each),))
            for each in zip(*map(_held, layers), strict=True)
        ]
        source = arguments_of(layers[0])["self"]
        product = graph.call_function(torch.nn.functional.linear, (source, *held))
        parts = graph.call_function(torch.split, (product, sizes, -1))
    if once:  # Freeze goes on to pack it, before the pipeline has worked out its value.
        whole = first.new_empty(*first.shape[:-1], sum(sizes), requires_grad=first.requires_grad)
        product.meta.update(layers[0].meta, example_value=whole)
    for index, layer in enumerate(layers):
        with graph.inserting_before(layer):
            view = graph.call_function(operator.getitem, (parts, index))
            # The model may reshape or write to a layer's result, so it gets memory of its own.
            part = graph.call_method("clone", (view,), {"memory_format": torch.contiguous_format})
        layer.replace_all_uses_with(part, propagate_meta=True)
        graph.erase_node(layer)
