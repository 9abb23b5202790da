"""Find the module calls that repeat, from the module stacks that the tracer left on nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch.fx import Node

from torchquilt.regions.canonical import dotted_name
from torchquilt.regions.effects import is_op, viewed_by
from torchquilt.regions.source import ModuleCall, modules_of

#: A module that is this much made of repeated blocks is a stack of them, and no block itself.
_STACK_SHARE = 0.8


@dataclass(eq=False)
class Call:
    """One module call, with the nodes that ran in it and the calls that it made."""

    module: ModuleCall
    nodes: list[Node] = field(default_factory=list)
    children: dict[ModuleCall, Call] = field(default_factory=dict)

    @cached_property
    def ops(self) -> Hashable:
        """Its ops and the shapes that they read. Constants may differ between calls that match."""
        return tuple((n.target, shapes_read(n)) for n in self.nodes if n.op == "call_function")

    @cached_property
    def shapes(self) -> Hashable:
        """The shapes that it reads, which calls that nearly match have in common."""
        return frozenset(shape for node in self.nodes for shape in shapes_read(node))


def call_tree(nodes: Iterable[Node]) -> Call:
    """The calls that ``nodes`` ran in, under one root."""
    root = Call(ModuleCall("", ""))
    for node in nodes:
        call = root
        call.nodes.append(node)
        for module in modules_of(node):
            if module not in call.children:
                call.children[module] = Call(module)
            call = call.children[module]
            call.nodes.append(node)
    return root


def outermost(call: Call, wanted: Callable[[ModuleCall], bool]) -> Iterator[Call]:
    """The calls under ``call`` that are ``wanted`` and lie in no other such call."""
    for child in call.children.values():
        yield from [child] if wanted(child.module) else outermost(child, wanted)


def repeated(call: Call, total: int) -> list[Call]:
    """The blocks under ``call``, in a graph of ``total`` nodes.

    Where some calls of one class by one parent match, all of them are blocks, so that a first
    layer that differs is one region and not many.
    """
    kinds: dict[type | str, list[Call]] = {}
    for child in call.children.values():
        kinds.setdefault(child.module.type, []).append(child)
    blocks = []
    for siblings in kinds.values():
        are_blocks = _repeat(siblings, len(call.nodes), total)
        for child in siblings:
            inner = repeated(child, total)
            blocks += [child] if are_blocks and not _fill(inner, child) else inner
    return blocks


def is_stack(call: Call) -> bool:
    """Whether ``call`` is mostly repeated blocks, so that those are cut out and not the whole."""
    return _fill(repeated(call, 2 * len(call.nodes)), call)


def _fill(blocks: Iterable[Call], call: Call) -> bool:
    return _size(blocks) >= _STACK_SHARE * len(call.nodes)


def works(node: Node) -> bool:
    """Whether ``node`` computes something, unlike a view or a size."""
    return is_op(node.target) and viewed_by(node) is None


def shapes_read(node: Node) -> tuple[Hashable, ...]:
    """The shape of each tensor that ``node`` reads. All dynamic sizes look alike."""
    values = (argument.meta.get("val") for argument in node.all_input_nodes)
    return tuple(
        tuple(size if type(size) is int else None for size in value.shape)
        for value in values
        if isinstance(value, torch.Tensor)
    )


def _repeat(siblings: Sequence[Call], parent_size: int, total: int) -> bool:
    if len(siblings) < 2 or all(map(_is_one_step, siblings)):
        return False
    listed = all(call.module.path.rpartition(".")[2].isdigit() for call in siblings)
    if not listed and len(siblings) < 3 and 2 * _size(siblings) < parent_size:
        return False
    if max(Counter(call.ops for call in siblings).values()) > 1:
        return True
    nearly = max(Counter(call.shapes for call in siblings).values()) > 1
    return nearly and 2 * _size(siblings) >= total


def _is_one_step(call: Call) -> bool:
    """A ``Linear`` or an activation is better fused with its neighbours than shared."""
    kind = call.module.type
    name = kind if isinstance(kind, str) else dotted_name(kind)
    is_layer = name.startswith("torch.nn.") and ".transformer." not in name and not call.children
    return is_layer or sum(map(works, call.nodes)) < 2


def _size(calls: Iterable[Call]) -> int:
    return sum(len(call.nodes) for call in calls)
