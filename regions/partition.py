"""Cut a program into convex regions by labelling its nodes."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

from torch.fx import Node

from torchquilt.errors import TransformError
from torchquilt.regions.effects import can_cross, dependencies
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region

Label = Hashable | None


def partition(
    program: Program,
    label: Callable[[Node], Label],
    why: str | Callable[[Label], str],
) -> list[Region]:
    """Cut every region further, so that nodes with different labels are apart.

    Nodes that share a label become one region wherever data, writes and random draws allow it,
    and several where they do not. Nodes labelled None stay where they are. Cuts made earlier
    stay. ``why``, or ``why(label)``, is what ``explain()`` says of each new region.

    Returns the regions of the nodes that have a label. Takes time linear in the graph's size.
    """
    if program.direction == "traced":
        raise TransformError(
            "Regions exist only after autograd. Give the pass `stage = tq.Stage.PARTITION`."
        )
    program.catch_up()
    groups: list[tuple[list[Node], Region, Label]] = []
    for region in program.regions.values():
        labels = _labels(region.nodes, label)
        groups += [(nodes, region, labels[nodes[0]]) for nodes in _convex_groups(labels)]
    regions = program.arrange([(nodes, before) for nodes, before, _ in groups])
    for region, (nodes, before, key) in zip(regions, groups, strict=True):
        if region is not before and len(nodes) < len(before.nodes):
            region.cut = why if isinstance(why, str) else why(key)
    return [region for region, (*_, key) in zip(regions, groups, strict=True) if key is not None]


def _labels(nodes: Sequence[Node], label: Callable[[Node], Label]) -> dict[Node, Label]:
    """Label ``nodes``, overruling labels that would send anything but a tensor or scalar across."""
    labels = {node: label(node) for node in nodes}
    position = {node: i for i, node in enumerate(nodes)}
    start = end = 0
    for i, node in enumerate(nodes):
        if not can_cross(node):
            end = max([end, *(position[user] for user in node.users if user in position)])
        if i < end:
            continue
        # Whatever stands between a tuple and its users comes along, so no label can part them.
        if start < i:
            tied = nodes[start : i + 1]
            working = (labels[each] for each in tied if each.op != "get_attr")
            labels.update(dict.fromkeys(tied, next((k for k in working if k is not None), None)))
        start = i + 1
    return labels


def _convex_groups(labels: Mapping[Node, Label]) -> list[list[Node]]:
    """Group the nodes by label, in an order that can run."""
    import networkx as nx

    runs = [(key, list(nodes)) for key, nodes in itertools.groupby(labels, labels.get)]
    named = [key for key, _ in runs if key is not None]
    if len(set(named)) == len(named):
        return [nodes for _, nodes in runs]
    run_of = {node: i for i, (_, nodes) in enumerate(runs) for node in nodes}
    edges = {(run_of[a], run_of[b]) for a, b in dependencies(labels) if a in run_of}

    def contracted(unit: Sequence[int]) -> "nx.DiGraph[int]":
        graph: nx.DiGraph[int] = nx.DiGraph()
        graph.add_nodes_from(unit)
        graph.add_edges_from((unit[a], unit[b]) for a, b in edges if unit[a] != unit[b])
        return graph

    # Each run joins the first run of its label. Where that makes a cycle, all the runs in the
    # cycle stay apart: they then stand in their first order, which had none.
    first: dict[Label, int] = {}
    unit = [i if key is None else first.setdefault(key, i) for i, (key, _) in enumerate(runs)]
    cycles = nx.strongly_connected_components(contracted(unit))
    tangled = {member for cycle in cycles if len(cycle) > 1 for member in cycle}
    unit = [i if joined in tangled else joined for i, joined in enumerate(unit)]
    members: dict[int, list[Node]] = {}
    for joined, (_, nodes) in zip(unit, runs, strict=True):
        members.setdefault(joined, []).extend(nodes)
    order = nx.lexicographical_topological_sort(contracted(unit))
    ordered = (node for joined in order for node in members[joined])
    return [list(nodes) for _, nodes in itertools.groupby(ordered, labels.get)]
