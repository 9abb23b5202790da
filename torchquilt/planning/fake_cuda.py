"""Hand the passes, on fake CUDA tensors, the graphs that were traced on a stand-in device.

A CPU build of torch cannot index or differentiate a fake CUDA tensor, but it can describe one.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import core
from torchquilt.planning.stand_in import StandIn, empty_on
from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage

CUDA = torch.device("cuda", 0)


class Planning(Pipeline):
    """Runs its passes on a CUDA twin of each ATen graph, and none of their callables."""

    stand_in: StandIn

    def run_stages(self, program: Program, *stages: Stage) -> Program:
        if Stage.PARTITION in stages:
            _move(program, self.stand_in)
        return super().run_stages(program, *stages)


def _move(program: Program, stand_in: StandIn) -> None:
    """Give ``program`` the twin of its graph. The graph itself is what a call then runs."""
    original = program.graph_module

    def run(args: list[Any]) -> list[Any]:
        """Work out the results' shapes, so that the code after a graph break is planned too."""
        with stand_in:
            return list(original(*args))

    program.graph_module = _on_cuda(original, stand_in.device)
    program.refresh()
    vars(program)["link"] = lambda: run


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
