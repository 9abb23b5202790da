"""One traced graph on its way through the passes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.fx import Graph, GraphModule, Node

from torchquilt.regions.display import Displayed, Table
from torchquilt.regions.effects import can_cross
from torchquilt.regions.link import link_watchable
from torchquilt.regions.region import Region
from torchquilt.regions.scope import Scope
from torchquilt.regions.symbols import size_holders

Direction = Literal["traced", "inf", "fwd", "bwd"]


@dataclass
class PassRecord:
    """What one pass did to one program."""

    transform: str
    seconds: float = 0.0
    #: How often its pattern matched, for a pass that looks for one.
    matches: int | None = None
    #: The change to the graph as a unified diff; empty if there was none.
    diff: str = ""
    regions_before: int = 0
    regions_after: int = 0
    notes: list[str] = field(default_factory=list)


class Program(Displayed):
    """One graph, and the regions that it has been cut into so far.

    Attributes:
        name: ``g0`` before autograd; then ``g0.inf``, or ``g0.fwd`` and ``g0.bwd``.
        direction: ``"traced"`` for the torch-level graph that REWRITE passes get, which has no
            regions; ``"inf"``, ``"fwd"`` or ``"bwd"`` for an ATen graph.
        graph_module: the whole graph. Its nodes stand in the order of their regions.
        steps: what runs, in order: the regions, some perhaps joined into one capture.
        saved_outputs: how many of a forward's last outputs are kept for its backward.
        examples: while the REWRITE passes run, the traced call's value for each placeholder.
        history: a record per pass so far. The running pass may fill in the last one.
        scope: what it shares with the compiled model's other graphs.
    """

    def __init__(
        self,
        name: str,
        direction: Direction,
        graph_module: GraphModule,
        scope: Scope | None = None,
    ) -> None:
        self.name = name
        self.direction = direction
        self.graph_module = graph_module
        self.scope = scope or Scope()
        self.saved_outputs = 0
        self.examples: Sequence[Any] = ()
        self.history: list[PassRecord] = []
        self.steps: list[Region] = []
        self._regions: dict[str, Region] = {}
        self.refresh()

    @property
    def regions(self) -> Mapping[str, Region]:
        """Name to region, in execution order."""
        return Table(f"the regions of {self.name}", lambda: self._regions)

    @property
    def placeholders(self) -> list[Node]:
        """The graph's inputs."""
        return list(self.graph_module.graph.find_nodes(op="placeholder"))

    @property
    def results(self) -> list[Any]:
        """The graph's outputs: nodes, and constants such as None."""
        return results_of(self.graph_module.graph)

    def arrange(self, groups: Sequence[tuple[Sequence[Node], Region | None]]) -> list[Region]:
        """Make ``groups`` the regions, in this order, which the caller has made valid.

        Each group names the region that it was cut from. If it is all of that region, and its
        ports are the same, the region stays, with its callable.
        """
        end = self.graph_module.graph.output_node()
        sizes = size_holders(self.placeholders)
        self._regions = {}
        for index, (nodes, before) in enumerate(groups):
            for node in nodes:
                end.prepend(node)
            region = Region.around(f"{self.name}.r{index}", self.graph_module, nodes, sizes)
            if before is not None and _outline(before) == _outline(region):
                before.name, region = region.name, before
            elif before is not None:
                region.cut, region.data = before.cut, dict(before.data)
            self._regions[region.name] = region
        self.steps = list(self._regions.values())
        return list(self.steps)

    def refresh(
        self, edited: frozenset[Node] = frozenset(), stands_for: Mapping[Node, Node] | None = None
    ) -> None:
        """Bring the regions in line with the graph.

        A new node joins the region of the node that it ``stands_for``, or else its successor's.
        """
        if self.direction == "traced":
            return
        regions = list(self._regions.values())
        # By name, so that the cuts survive a pass that copies the graph.
        home = {node.name: i for i, region in enumerate(regions) for node in region.nodes}
        body = [n for n in self.graph_module.graph.nodes if n.op not in ("placeholder", "output")]
        latest, successor = {}, len(regions) - 1
        for node in reversed(body):
            latest[node] = successor = home.get(node.name, successor)
        index: dict[Node, int] = {}
        current = 0
        for node in body:
            tuples = (arg for arg in node.all_input_nodes if arg.op != "get_attr")
            tied = [index[arg] for arg in tuples if arg in index and not can_cross(arg)]
            if tied:
                # A tuple and its users share a region, with whatever stands between them.
                current, between = min(tied), node.prev
                while index.get(between, current) != current:
                    index[between], between = current, between.prev
            elif stands_for and node in stands_for and node.name not in home:
                wanted = home.get(stands_for[node].name, latest[node])
                current = min(max(wanted, current), latest[node])
            else:
                current = latest[node]
            index[node] = current
        groups = [
            (list(nodes), regions[i] if regions else None)
            for i, nodes in itertools.groupby(body, index.__getitem__)
        ]
        for nodes, region in groups:
            if region is not None and not edited.isdisjoint(nodes):
                region.nodes = ()  # so that it is built again, and its callable with it
        self.arrange(groups)

    def catch_up(self) -> None:
        """Refresh the regions if the running pass has added, moved or erased nodes."""
        body = [n for n in self.graph_module.graph.nodes if n.op not in ("placeholder", "output")]
        if body != [node for region in self._regions.values() for node in region.nodes]:
            self.refresh()

    def link(self) -> Callable[[list[Any]], list[Any]]:
        """A function that runs the steps. It takes the graph's inputs as one list."""
        wires = [node.name for node in self.placeholders]
        steps, consuming = tuple(self.steps), self.direction == "bwd"
        return link_watchable(self.name, wires, steps, self.results, self.scope, consuming)


def results_of(graph: Graph) -> list[Any]:
    """What ``graph`` returns, as a list."""
    returned = graph.output_node().args[0]
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _outline(region: Region) -> tuple[Any, ...]:
    return region.nodes, [p.node for p in region.inputs], [p.node for p in region.outputs]
