"""Recognise a decoder in its graphs: the step for one token, and the cache that a prompt fills."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from torchquilt.regions.effects import memory_of, packet_of
from torchquilt.regions.program import Program
from torchquilt.regions.symbols import size_holders, symbols_of

aten = torch.ops.aten

#: The key of ``region.data`` that marks the regions of a step for a fixed number of tokens.
DECODES = "decodes"
#: The key that lists, by wire, the region's outputs which are part of a new cache of fixed size.
NEW_CACHE = "new_cache"

_UPDATES = (
    *(aten.index_copy, aten.index_put, aten.scatter, aten.select_scatter, aten.slice_scatter),
    *(aten.copy, aten.roll),  # as a full window makes room
)
_BLANKS = (aten.zeros, aten.full, aten.empty, aten.new_zeros, aten.new_empty)


def mark(program: Program) -> None:
    """Note in the regions what the runner must know later, when there are no traced values."""
    if program.direction != "inf":
        return
    appended = (appended_length(node) for node in appends(program))
    decodes = any(not symbols_of(n) for n in appended) or any(map(_is_fixed, updates(program)))
    new = _new_cache(program)
    for region in program.regions.values():
        if decodes:
            region.data[DECODES] = True
        if wires := [port.wire for port in region.outputs if port.node in new]:
            region.data[NEW_CACHE] = wires


def appends(program: Program) -> list[Node]:
    """The nodes that add a computed value to a cache that grows, to use and return it."""
    returned = {memory_of(node) for node in program.results if isinstance(node, Node)}
    sizes = size_holders(program.placeholders).keys()

    def varies(cat: Node) -> bool:
        past, new = (part.meta["val"] for part in parts_of(cat))
        # A full window keeps its length. It is the mask, or the count of tokens, that grows then.
        is_window = cat not in program.results and sizes - set(symbols_of(list(new.shape)))
        return bool(symbols_of(past.shape[_dim(cat)]) or is_window)

    return [node for node in returned if _is_append(node) and varies(node)]


def parts_of(cat: Node) -> list[Node]:
    """What is concatenated."""
    return list(cat.args[0])  # type: ignore[arg-type]


def appended_length(cat: Node) -> int:
    """How much an append adds."""
    length: int = parts_of(cat)[1].meta["val"].shape[_dim(cat)]
    return length


def updates(program: Program) -> Iterator[list[Node]]:
    """For each input of which a part is overwritten: the updates, last first, and the input."""
    graph = program.graph_module.graph
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, value = write.args[:2]
        chain = _chain(value) if isinstance(value, Node) else []
        if len(chain) > 1 and chain[-1] is target and chain[-1].op == "placeholder":
            yield chain


def _chain(node: Node) -> list[Node]:
    """``node``, what it is an update of, and so on."""
    chain = [memory_of(node)]
    while packet_of(chain[-1]) in _UPDATES:
        first, *others = map(memory_of, chain[-1].all_input_nodes)
        is_copy = packet_of(chain[-1]) is aten.copy and others
        chain.append(others[0] if is_copy and packet_of(others[0]) in _UPDATES else first)
    return chain


def _is_fixed(chain: list[Node]) -> bool:
    """Whether what is written has no dynamic size but those of the cache, such as the batch."""
    values = (each.meta.get("val") for node in chain for each in node.all_input_nodes)
    written = [value for value in values if isinstance(value, torch.Tensor)]
    known = set(symbols_of(chain[-1].meta.get("val")))
    is_partial = any(packet_of(node) not in (aten.copy, aten.roll) for node in chain[:-1])
    return is_partial and known.issuperset(symbols_of(written))


def _new_cache(program: Program) -> set[Node]:
    """The results that start blank and are partly filled, and the counters that go with them."""
    results = {node for node in program.results if isinstance(node, Node)}
    chains = ((node, _chain(node)) for node in results)
    filled = {node for node, chain in chains if chain[1:] and packet_of(chain[-1]) in _BLANKS}
    counters = {node for node in results if getattr(node.meta.get("val"), "shape", None) == ()}
    # A one-hot code is made so too. A cache comes as keys and values, or is read at once.
    is_read = any(user.op != "output" for node in filled for user in node.users)
    return filled | counters if is_read or len(filled) > 1 else set()


def _dim(cat: Node) -> int:
    return cat.args[1] if len(cat.args) > 1 else cat.kwargs.get("dim", 0)  # type: ignore[return-value]


def _is_append(node: Node) -> bool:
    if packet_of(node) is not aten.cat or len(parts := parts_of(node)) != 2:
        return False
    past, new = parts
    shape = past.meta["val"].shape
    return (
        memory_of(past).op == "placeholder"
        and memory_of(new).op != "placeholder"
        and len(shape) == node.meta["val"].dim() == new.meta["val"].dim()
        and any(user.op != "output" for user in node.users)
    )
