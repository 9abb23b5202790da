"""Trace on a stand-in device, and hand the passes the same graphs on fake CUDA tensors.

A CPU build of torch cannot index or differentiate a fake CUDA tensor, but it can describe one.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode

from torchquilt._compat import core, views
from torchquilt.regions.program import Program
from torchquilt.transforms.pipeline import Pipeline

T = TypeVar("T")
CUDA = torch.device("cuda", 0)


class StandIn:
    """A device that plays the GPU, and the fake tensors on it."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.mode = core.FakeTensorMode(allow_non_fake_inputs=True, shape_env=views.ShapeEnv())

    def copy(self, value: T) -> T:
        """A deep copy of ``value`` whose tensors are fake, and take no memory."""
        with _Faking(self):
            copied = copy.deepcopy(value)
        return copied

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """``torch.tensor(..., device="meta")`` is never fake, which tracing would refuse."""
        before = views.fake_settings.allow_non_fake_inputs_override
        views.fake_settings.allow_non_fake_inputs_override = True
        try:
            yield
        finally:
            views.fake_settings.allow_non_fake_inputs_override = before


class _Faking(TorchFunctionMode):
    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A parameter copies itself by cloning its data.
        if func not in (torch.Tensor.__deepcopy__, torch.Tensor.clone):
            return func(*args, **kwargs or {})
        with self._stand_in.mode:
            return _like(args[0], self._stand_in.device).requires_grad_(args[0].requires_grad)


def _like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class Planning(Pipeline):
    """Runs its passes on a CUDA twin of each ATen graph, and none of their callables."""

    stand_in: StandIn

    def apply(self, program: Program) -> Program:
        if program.direction == "traced":
            return super().apply(program)
        return super().apply(_Twin(program, self.stand_in))


class _Twin(Program):
    def __init__(self, original: Program, stand_in: StandIn) -> None:
        self._original, self._mode = original.graph_module, stand_in.mode
        moved = _on_cuda(original.graph_module, stand_in.device)
        super().__init__(original.name, original.direction, moved, original.scope)
        self.saved_outputs = original.saved_outputs

    def link(self) -> Callable[[list[Any]], list[Any]]:
        """Work out the results' shapes, so that the code after a graph break is planned too."""

        def run(args: list[Any]) -> list[Any]:
            with self._mode, self._mode.shape_env.ignore_fresh_unbacked_symbols():
                return list(self._original(*args))

        return run


def _on_cuda(module: GraphModule, stand_in: torch.device) -> GraphModule:
    def move(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == stand_in.type:
            return CUDA
        if isinstance(value, core.FakeTensor) and value.device.type == stand_in.type:
            with core.disable_current_modes(), value.fake_mode:
                return _like(value, CUDA)
        return value

    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        twin = copies[node] = graph.node_copy(node, copies.__getitem__)
        twin.args, twin.kwargs = torch.fx.node.map_aggregate((twin.args, twin.kwargs), move)
        if "val" in twin.meta:
            twin.meta["val"] = core.pytree.tree_map(move, twin.meta["val"])
    return GraphModule(module, graph)
