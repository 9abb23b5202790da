"""Find the work on a cache that grows with every call, such as a key-value cache.

No size of it comes twice, so it runs plain. The work between, on the new tokens alone, has the
same shapes on every call, and replays.
"""

import torch
from torch.fx import Node

from torchquilt.regions.effects import memory_of, packet_of
from torchquilt.regions.port import holder_of
from torchquilt.regions.program import Program
from torchquilt.regions.symbols import symbols_of

REASON = "it works on a cache that grows with every call"


def growing_work(program: Program) -> set[Node]:
    """The nodes that read such a cache, or that have a size which the new tokens do not have."""
    if program.direction != "inf":
        return set()
    returned = {memory_of(node) for node in program.results if isinstance(node, Node)}
    appends = [node for node in returned if _is_append(node)]
    if not appends:
        return set()
    pasts, added = zip(*map(_parts, appends), strict=True)
    steady = set(symbols_of([list(node.meta["val"].shape) for node in added]))
    # The same object may hold an encoder's keys too, which are not worth copying in every time.
    caches = {holder_of(memory_of(past)) for past in pasts} - {None}

    def grows(node: Node) -> bool:
        is_cached = holder_of(memory_of(node)) in caches
        return is_cached or not steady.issuperset(symbols_of(node.meta.get("val")))

    calls = (node for node in program.graph_module.graph.nodes if node.op == "call_function")
    return {node for node in calls if any(map(grows, (node, *node.all_input_nodes)))}


def _parts(cat: Node) -> list[Node]:
    return list(cat.args[0])  # type: ignore[arg-type]


def _is_append(node: Node) -> bool:
    """Whether ``node`` adds a computed value to an input of varying length, for further use."""
    if packet_of(node) is not torch.ops.aten.cat or len(parts := _parts(node)) != 2:
        return False
    past, new = parts
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    shape = past.meta["val"].shape
    return (
        memory_of(past).op == "placeholder"
        and memory_of(new).op != "placeholder"
        and len(shape) == node.meta["val"].dim()
        and bool(symbols_of(shape[dim]))
        and any(user.op != "output" for user in node.users)
    )
