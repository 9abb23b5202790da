"""What a node does besides computing its value: aliasing, writing, and drawing random numbers."""

import operator
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, Node

from torchquilt._compat import core
from torchquilt._compat.fields import schema_of

aten = torch.ops.aten
#: These take places in a storage, wherever in it their argument starts.
BY_ADDRESS = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy)


def is_op(target: Any) -> bool:
    """Whether ``target`` is one overload of a dispatcher op, with a schema and tags."""
    return isinstance(target, core.OpOverload)


def packet_of(node: Node) -> Any:
    """The op that ``node`` calls, whichever overload it is, such as ``aten.add``; or None."""
    return getattr(node.target, "overloadpacket", None)


@lru_cache(maxsize=2048)
def _annotated(op: Any, writes: bool) -> tuple[tuple[int, str], ...]:
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(schema_of(op).arguments)
        if argument.alias_info is not None and argument.alias_info.is_write == writes
    )


def _annotated_arguments(node: Node, writes: bool) -> list[Node]:
    found: list[Node] = []
    if is_op(node.target):
        for position, name in _annotated(node.target, writes):
            given = node.args[position] if position < len(node.args) else node.kwargs.get(name)
            torch.fx.map_arg(given, found.append)
    return found


def written_by(node: Node) -> list[Node]:
    """The arguments that ``node`` changes in place."""
    return _annotated_arguments(node, writes=True)


def viewed_by(node: Node) -> Node | None:
    """The argument whose memory ``node``'s result shares, if there is one."""
    if node.target is operator.getitem:
        parent = node.all_input_nodes[0] if node.all_input_nodes else None
        return parent if parent is not None and viewed_by(parent) else None
    # The schema of _unsafe_view does not admit that it is one.
    if node.target is aten._unsafe_view.default:
        return node.all_input_nodes[0]
    return next(iter(_annotated_arguments(node, writes=False) or written_by(node)), None)


def memory_of(node: Node) -> Node:
    """The node that made the memory which ``node`` is a view of; itself if it is no view."""
    while (base := viewed_by(node)) is not None:
        node = base
    return node


def escaping(graph: Graph) -> set[Node]:
    """The nodes whose memory is returned, written to, or given to an op that we cannot see into."""
    shared = list(graph.output_node().all_input_nodes)
    for node in graph.nodes:
        opaque = is_ordered(node) and not is_op(node.target)
        shared += node.all_input_nodes if opaque else written_by(node)
    return set(map(memory_of, shared))


def can_cross(node: Node) -> bool:
    """Whether ``node``'s value may pass from one region to another: a tensor or a scalar."""
    if node.op in ("placeholder", "get_attr"):
        return node.op == "placeholder"
    value = node.meta.get("val")
    if value is None:  # the ops that save and restore random state record none
        return not any(user.target is operator.getitem for user in node.users)
    return not isinstance(value, tuple | list | dict | torch.Size)


def is_random(node: Node) -> bool:
    """Whether ``node`` is an op that may draw from a generator."""
    target: Any = node.target
    return is_op(target) and torch.Tag.nondeterministic_seeded in target.tags


def draws(node: Node) -> bool:
    """Whether ``node`` does take random numbers. Attention without dropout does not."""
    if not is_random(node):
        return False
    target: Any = node.target
    for position, argument in enumerate(schema_of(target).arguments):
        if argument.name == "dropout_p":
            given = dict(enumerate(node.args)).get(position, node.kwargs.get("dropout_p", 0))
            return bool(given != 0)
    return True


def is_ordered(node: Node) -> bool:
    """Whether ``node`` may touch hidden state: a generator, a process group, or anything at all."""
    target: Any = node.target
    if node.op != "call_function":
        return False
    if is_op(target):
        return is_random(node) or target.namespace not in ("aten", "prims")
    return getattr(target, "__module__", None) not in ("_operator", "math", "builtins", "torch")


def dependencies(nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """Pairs ``(first, then)`` that every valid order of ``nodes`` keeps: data, writes, draws."""
    memory: dict[Node, Node] = {}
    readers: dict[Node, list[Node]] = {}
    writer: dict[Node, Node] = {}
    last_ordered = None
    for node in nodes:
        for argument in node.all_input_nodes:
            if argument not in memory:
                memory[argument] = memory_of(argument)
            yield argument, node
            if memory[argument] in writer:
                yield writer[memory[argument]], node
        for target in written_by(node):
            yield from ((reader, node) for reader in readers.pop(memory[target], ()))
            writer[memory[target]] = node
        for argument in node.all_input_nodes:
            readers.setdefault(memory[argument], []).append(node)
        base = viewed_by(node)
        memory[node] = node if base is None else memory[base]
        if is_ordered(node):
            if last_ordered is not None:
                yield last_ordered, node
            last_ordered = node
