"""Where to draw the nodes of an acyclic graph, and which of its edges are worth drawing."""

from collections.abc import Iterable
from typing import NamedTuple

Edge = tuple[int, int]


class Layout(NamedTuple):
    """Nodes in rows, from top to bottom."""

    rows: list[list[int]]
    #: Each node's distance from the middle of its row, in node widths.
    lanes: dict[int, float]
    #: The edges that no longer path implies.
    edges: list[Edge]


def layered(count: int, edges: Iterable[Edge], max_width: int, late: Iterable[int] = ()) -> Layout:
    """Lay out the nodes ``0..count-1``, whose edges each lead to a higher number.

    Those in ``late``, which no edge leads to, stand just above their first use, not at the top.
    """
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(count))
    graph.add_edges_from(_essential(count, edges))
    rows: list[list[int]] = []
    column: dict[int, float] = {}
    generations = list(nx.topological_generations(graph))
    depth = {node: i for i, generation in enumerate(generations) for node in generation}
    for node in late:
        generations[0].remove(node)
        generations[min((depth[user] for user in graph.succ[node]), default=1) - 1].append(node)
    for generation in generations:
        # Standing under its parents keeps a node's edges from crossing its neighbours'.
        ordered = sorted(generation, key=lambda n: (sum(column[p] for p in graph.pred[n]), n))
        for start in range(0, len(ordered), max_width):
            rows.append(ordered[start : start + max_width])
            column.update((node, i - (len(rows[-1]) - 1) / 2) for i, node in enumerate(rows[-1]))
    places = nx.multipartite_layout(graph, subset_key=dict(enumerate(rows)), align="horizontal")
    reach = max((abs(float(x)) for x, _ in places.values()), default=0.0)
    scale = (max(map(len, rows)) - 1) / 2 / reach if reach else 0.0
    lanes = {node: float(x) * scale for node, (x, _) in places.items()}
    return Layout(rows, lanes, list(graph.edges))


def _essential(count: int, edges: Iterable[Edge]) -> list[Edge]:
    """The transitive reduction, on bit sets: networkx's takes quadratic time on a chain."""
    parents: list[set[int]] = [set() for _ in range(count)]
    for first, then in edges:
        parents[then].add(first)
    ancestors, kept = [0] * count, []
    for node in range(count):
        for parent in sorted(parents[node], reverse=True):
            if not ancestors[node] >> parent & 1:
                kept.append((parent, node))
                ancestors[node] |= ancestors[parent] | 1 << parent
    return kept
