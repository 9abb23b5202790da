"""Hand the passes, on fake CUDA tensors, the graphs that were traced on a stand-in device.

A CPU build of torch cannot index or differentiate a fake CUDA tensor, but it can describe one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import core
from torchquilt.regions.program import Program
from torchquilt.transforms.pipeline import Pipeline
from torchquilt.views.stand_in import StandIn, empty_on

CUDA = torch.device("cuda", 0)


class Planning(Pipeline):
    """Runs its passes on a CUDA twin of each ATen graph, and none of their callables."""

    stand_in: StandIn

    def apply(self, program: Program) -> Program:
        if program.direction == "traced":
            return super().apply(program)
        return super().apply(_Twin(program, self.stand_in))


class _Twin(Program):
    def __init__(self, original: Program, stand_in: StandIn) -> None:
        self._original, self._mode = original.graph_module, stand_in
        moved = _on_cuda(original.graph_module, stand_in.device)
        super().__init__(original.name, original.direction, moved, original.scope)
        self.saved_outputs = original.saved_outputs

    def link(self) -> Callable[[list[Any]], list[Any]]:
        """Work out the results' shapes, so that the code after a graph break is planned too."""

        def run(args: list[Any]) -> list[Any]:
            with self._mode:
                return list(self._original(*args))

        return run


def _on_cuda(module: GraphModule, stand_in: torch.device) -> GraphModule:
    def move(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == stand_in.type:
            return CUDA
        if isinstance(value, core.FakeTensor) and value.device.type == stand_in.type:
            with core.disable_current_modes(), value.fake_mode:
                return empty_on(value, CUDA)
        return value

    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        twin = copies[node] = graph.node_copy(node, copies.__getitem__)
        twin.args, twin.kwargs = torch.fx.node.map_aggregate((twin.args, twin.kwargs), move)
        if "val" in twin.meta:
            twin.meta["val"] = core.pytree.tree_map(move, twin.meta["val"])
    return GraphModule(module, graph)
