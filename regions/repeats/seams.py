"""Move work out of repeated CUDA blocks, where leaving it in would cost a kernel per block.

A transformer layer ends by adding its residual, and the next begins by normalising the sum. Apart
they are two kernels. Here the add and the norm become a region between the blocks, a seam. The
seams are equal, and so is what remains of the blocks, so each is still compiled once.

And what every block would compute alike, such as the bias of an attention mask, is computed once.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.fx import Node

from torchquilt.regions.effects import (
    can_cross,
    is_op,
    is_random,
    memory_of,
    packet_of,
    viewed_by,
    written_by,
)
from torchquilt.regions.repeats.labels import Block
from torchquilt.regions.repeats.loops import token
from torchquilt.regions.repeats.modules import works

#: What Inductor fuses, besides the ops that torch tags as pointwise. A miss only costs a kernel.
_FUSED = frozenset(
    {
        *("_to_copy", "mean", "sum", "var_mean", "native_dropout", "native_dropout_backward"),
        *("scalar_tensor", "constant_pad_nd"),
        *("native_layer_norm", "native_layer_norm_backward"),
        *("_fused_rms_norm", "_fused_rms_norm_backward"),
    }
)


def open_seams(labels: dict[Node, Block | int], visible: Iterable[Node]) -> None:
    """Relabel the ends of each run of equal CUDA blocks as lying between the blocks.

    Nodes that are merged leave the graph. The ``visible`` ones, which the caller gets, never are.
    """
    written = (target for node in labels for target in written_by(node))
    apart = {memory_of(node) for node in (*visible, *written)}
    members: dict[Block, list[Node]] = {}
    for node, label in labels.items():
        if isinstance(label, Block):
            members.setdefault(label, []).append(node)
    on_gpu = [(i, nodes) for i, nodes in enumerate(members.values()) if any(map(_is_cuda, nodes))]
    for _, group in itertools.groupby(on_gpu, lambda each: list(map(token, each[1]))):
        run = list(group)
        if len(run) < 2:
            continue
        head, tail = _ends(run[0][1], run[1][1])
        for before, nodes in run:
            labels.update({nodes[place]: before for place in head})
            labels.update({nodes[place]: before + 1 for place in tail})
        for first, *others in _common([nodes for _, nodes in run], apart):
            labels[first] = run[0][0]
            for other in others:
                other.replace_all_uses_with(first)
                other.graph.erase_node(other)
                del labels[other]


def _common(blocks: Sequence[Sequence[Node]], apart: set[Node]) -> list[tuple[Node, ...]]:
    """The copies of each node that has one value in all ``blocks``, and that ends as a kernel."""
    inside, copies, original = set(blocks[0]), {}, dict[Node, Node]()
    for first, *others in zip(*blocks, strict=True):
        given = first.all_input_nodes
        nodes = (first, *others)
        if (
            _is_fusible(first)
            and can_cross(first)
            and not is_random(first)
            and all(each in copies or each not in inside for each in given)
            and all(_arguments(other, original) == _arguments(first, {}) for other in others)
            and apart.isdisjoint(map(memory_of, (*given, *nodes)))
        ):
            copies[first] = nodes
            original.update(dict.fromkeys(others, first))
    # What only fusible ops read costs no kernel where it is.
    stored = (
        memory_of(n) for n in copies if any(u in inside and not _is_fusible(u) for u in n.users)
    )
    moved = _reached(stored, set(copies), "all_input_nodes")
    return [nodes for first, nodes in copies.items() if first in moved]


def _arguments(node: Node, original: Mapping[Node, Node]) -> str:
    """As text, since 1, 1.0 and True are equal and give different dtypes."""
    return repr(torch.fx.map_arg((node.args, node.kwargs), lambda each: original.get(each, each)))


def _ends(first: Sequence[Node], second: Sequence[Node]) -> tuple[set[int], set[int]]:
    """The places in a block of its head and its tail. Both are empty unless both do work."""
    handed_on = {given for node in second for given in node.all_input_nodes}.intersection(first)
    early, late = _fusible_from_edge(second, "all_input_nodes"), _fusible_from_edge(first, "users")
    readers = _reached({user for node in handed_on for user in node.users}, early, "users")
    # What those read comes along, such as a cast of the norm's weight.
    head = _reached(filter(_computes, readers), early, "all_input_nodes")
    writers = _reached(handed_on, late, "all_input_nodes")
    tail = _reached(filter(_computes, writers), late, "users")
    places = (
        {i for i, node in enumerate(second) if node in head},
        {i for i, node in enumerate(first) if node in tail},
    )
    return places if all(places) and places[0].isdisjoint(places[1]) else (set(), set())


def _fusible_from_edge(block: Sequence[Node], towards: str) -> set[Node]:
    """The nodes with only fusible ones between them and the block's inputs, or its users."""
    inside, found = set(block), set[Node]()
    for node in reversed(block) if towards == "users" else block:
        neighbours = inside.intersection(getattr(node, towards))
        if _is_fusible(node) and neighbours <= found:
            found.add(node)
    return found


def _reached(starts: Iterable[Node], within: set[Node], towards: str) -> set[Node]:
    found: set[Node] = set()
    waiting = list(starts)
    while waiting:
        if (node := waiting.pop()) in within and node not in found:
            found.add(node)
            waiting += getattr(node, towards)
    return found


def _is_fusible(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_fusible(node.all_input_nodes[0])
    if not is_op(node.target):
        return isinstance(node.meta.get("val"), torch.SymInt)
    tags = getattr(node.target, "tags", ())
    fuses = torch.Tag.pointwise in tags or packet_of(node).__name__ in _FUSED
    is_size = isinstance(node.meta.get("val"), torch.SymInt)
    return (fuses or is_size or viewed_by(node) is not None) and not written_by(node)


def _computes(node: Node) -> bool:
    if node.target is operator.getitem:
        return _computes(node.all_input_nodes[0])
    return works(node) and not isinstance(node.meta.get("val"), torch.SymInt)


def _is_cuda(node: Node) -> bool:
    return getattr(node.meta.get("val"), "is_cuda", False)
