"""Keep what a region reads of an input apart from what it then writes there.

Inductor drops a copy that looks needless, and updates an input in place where it can. A shift, a
swap or a ``_foreach_`` op then reads elements that are already overwritten, and so does a
scatter of a tensor into itself. So such reads go through a copy that it does not drop. Where
fusing that copy away is safe, its scheduler does so.
"""

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt.regions.effects import memory_of, packet_of, viewed_by, written_by

aten = torch.ops.aten
#: Inductor's passes know ``aten.clone`` as a copy, but not this.
KEPT_COPY = torch.ops.prims.clone.default
#: Their first argument is what they update. A copy of it would be a copy of a whole cache.
_UPDATES = (
    *(aten.copy, aten.copy_, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter),
    *(aten.index_put, aten.index_copy, aten.index_add, aten.index_fill, aten.as_strided_scatter),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce),
)
#: Their results are never their arguments, and are complete before anything is written.
_FINISH_FIRST = (
    *(aten.mm, aten.bmm, aten.addmm, aten.convolution, aten._native_batch_norm_legit_functional),
    aten._scaled_dot_product_flash_attention_for_cpu,
)


def with_reads_copied(graph_module: GraphModule) -> GraphModule:
    """A new module that does what ``graph_module`` does. Its writes must follow its reads."""
    graph = Graph()
    graph.output(graph.graph_copy(graph_module.graph, {}))
    written = {memory_of(each) for node in graph.nodes for each in written_by(node)}
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    final = {memory_of(node.all_input_nodes[-1]) for node in writes}
    copies: dict[Node, Node] = {}
    for node in list(graph.nodes):
        updated = _origin(node.all_input_nodes[0]) if packet_of(node) in _UPDATES else None
        for read in _values_read_by(node) if written or updated else ():
            if memory_of(read) in written or (updated and _origin(read) is updated):
                if read not in copies:
                    with graph.inserting_before(node):
                        copies[read] = graph.call_function(KEPT_COPY, (read,))
                _read_from(copies[read], node, read)
        if updated in written and node not in final:
            written.add(node)  # It may be made in the input's memory, which changes again.
    return GraphModule(graph_module, graph)


def has_foreach(graph: Graph) -> bool:
    """Whether a copy must be a call: a GPU kernel for a list of tensors would absorb a loop."""
    names = (getattr(node.target, "__name__", "") for node in graph.nodes)
    return any(name.startswith("_foreach_") and "norm" not in name for name in names)


def _origin(node: Node) -> Node:
    """The node that ``node`` could turn into a view of, once ops that change nothing are gone."""
    while node.op == "call_function" and node.target is not KEPT_COPY:
        operands = [n for n in node.all_input_nodes if not _is_size(n)]
        if len(operands) != 1 and packet_of(node) not in (aten.copy, aten.slice_scatter):
            break
        node = operands[-1]
    return node


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _values_read_by(node: Node) -> list[Node]:
    if packet_of(node) in _UPDATES:
        found: list[Node] = []
        torch.fx.map_arg((node.args[1:], node.kwargs), found.append)
        return [each for each in found if not _is_size(each)]
    if node.op != "call_function" or _is_size(node) or viewed_by(node) is not None:
        return []
    by_address = packet_of(node) is aten.as_strided_copy
    return [] if by_address or packet_of(node) in _FINISH_FIRST else node.all_input_nodes


def _read_from(copy: Node, node: Node, read: Node) -> None:
    updated = node.args[:1]
    node.replace_input_with(read, copy)
    if packet_of(node) in _UPDATES:
        node.args = (*updated, *node.args[1:])
