"""Find the work on a cache that grows with every call, such as a key-value cache.

No size of it comes twice, so it runs plain. The work between, on the new tokens alone, has the
same shapes on every call, and replays.
"""

import torch
from torch.fx import Node

from torchquilt.regions.effects import memory_of
from torchquilt.regions.port import holder_of
from torchquilt.regions.program import Program
from torchquilt.regions.symbols import SYMBOLIC, size_holders, symbols_of
from torchquilt.runners.policy.decoding import appends, parts_of, updates

REASON = "it works on a cache that grows with every call"


def growing_work(program: Program) -> set[Node]:
    """The nodes that read such a cache, or that have a size which the new tokens do not have."""
    if program.direction != "inf":
        return set()
    found = _by_appending(program) | _by_position(program)
    return found and _with_constants(program, found)


def _with_constants(program: Program, found: set[Node]) -> set[Node]:
    """Add what reads no tensor and serves only ``found``, as a mask's ranges and fill values do.

    Each would otherwise be a capture of its own, in the middle of the plain work.
    """
    constants: dict[Node, None] = {}
    for node in _calls(program):
        tensors = (each for each in node.all_input_nodes if each.op != "get_attr")
        if all(each in constants or isinstance(each.meta.get("val"), SYMBOLIC) for each in tensors):
            constants[node] = None
    for node in reversed(constants):
        if node.users and found.issuperset(node.users):
            found.add(node)
    return found


def _by_appending(program: Program) -> set[Node]:
    """Where the cache is a longer tensor after each call."""
    if not (found := appends(program)):
        return set()
    pasts, added = zip(*map(parts_of, found), strict=True)
    steady = set(symbols_of([list(node.meta["val"].shape) for node in added]))
    # The same object may hold an encoder's keys too, which are not worth copying in every time.
    caches = {holder_of(memory_of(past)) for past in pasts} - {None}

    def grows(node: Node) -> bool:
        is_cached = holder_of(memory_of(node)) in caches
        return is_cached or not steady.issuperset(symbols_of(node.meta.get("val")))

    return {node for node in _calls(program) if any(map(grows, (node, *node.all_input_nodes)))}


def _by_position(program: Program) -> set[Node]:
    """Where it has a fixed size, and a Python number says how much of it is filled."""
    if not (chains := list(updates(program))):
        return set()
    given = (node.meta.get("val") for node in program.placeholders)
    sizes = symbols_of([value for value in given if isinstance(value, torch.Tensor)])
    positions = size_holders(program.placeholders).keys() - set(sizes)

    def moves(node: Node) -> bool:
        values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
        return not positions.isdisjoint(symbols_of(values))

    caches = {node for chain in chains if any(map(moves, chain)) for node in chain}
    return {
        node
        for node in (_calls(program) if positions else ())
        if moves(node) or not caches.isdisjoint(map(memory_of, node.all_input_nodes))
    }


def _calls(program: Program) -> list[Node]:
    return [node for node in program.graph_module.graph.nodes if node.op == "call_function"]
