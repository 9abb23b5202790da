"""The pass that computes, once, what depends on no input."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core, passes
from torchquilt.regions.effects import escaping, is_op, is_ordered, memory_of, viewed_by
from torchquilt.regions.program import Program
from torchquilt.regions.symbols import symbols_of
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True, repr=False)
class FoldConstants(Transform):
    """Replaces work on constants, such as a causal mask built from ``arange``, with its result.

    Parameters and buffers are a graph's inputs, so they are never folded and may change freely.
    No tensor larger than ``max_bytes`` is kept.
    """

    stage = Stage.PARTITION
    max_bytes: int = 1 << 20

    def apply(self, program: Program) -> Program:
        module, graph = program.graph_module, program.graph_module.graph
        values = self._constants(program)
        for node, value in reversed(values.items()):
            if node.op != "get_attr" and viewed_by(node) is None and node.users:
                name = f"_folded_{node.name}"
                module.register_buffer(name, value)
                for user in list(node.users):
                    with graph.inserting_before(user):
                        constant = graph.get_attr(name)
                    constant.meta.update(node.meta)
                    user.replace_input_with(node, constant)
            if not node.users:
                graph.erase_node(node)
        return program

    def _constants(self, program: Program) -> dict[Node, torch.Tensor]:
        values: dict[Node, torch.Tensor] = {}
        # Whoever gets a result may write to it, so each call must make its own.
        fresh = escaping(program.graph_module.graph)
        with core.disable_current_modes(), passes.DisableAutocast(), torch.inference_mode(False):
            for node in program.graph_module.graph.nodes:
                if not self._is_foldable(node) or memory_of(node) in fresh:
                    continue
                op: Any = node.target
                if op is torch.ops.aten.lift_fresh_copy.default:  # of torch.tensor([...])
                    literal = node.all_input_nodes[0]
                    found = getattr(program.graph_module, str(literal.target), None)
                    if literal.op == "get_attr" and type(found) is torch.Tensor:
                        values[literal], values[node] = found, found.clone()
                elif all(arg in values for arg in node.all_input_nodes):
                    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                    if (value := op(*args, **kwargs)).stride() == node.meta["val"].stride():
                        values[node] = value
        return values

    def _is_foldable(self, node: Node) -> bool:
        value = node.meta.get("val")
        return (
            is_op(node.target)
            and not is_ordered(node)
            and isinstance(value, torch.Tensor)
            and value.layout is torch.strided
            and not symbols_of(value)
            and value.numel() * value.element_size() <= self.max_bytes
            and (value.is_cpu or (value.is_cuda and torch.cuda.is_available()))
        )
