"""The pass that computes common subexpressions once."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torchquilt.regions.effects import can_cross, escaping, is_op, is_ordered, memory_of, written_by
from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True, repr=False)
class RemoveDuplicates(Transform):
    """Common-subexpression removal: equal ATen ops on equal inputs run once.

    It works within each region, so after ``ShareRepeats`` equal blocks stay equal.
    """

    stage = Stage.PARTITION

    def apply(self, program: Program) -> Program:
        graph = program.graph_module.graph
        # Two results that the user may change apart must not become one tensor.
        apart = escaping(graph)
        for region in program.regions.values():
            seen: dict[Any, Node] = {}
            for node in region.nodes:
                if written_by(node):
                    seen.clear()
                elif _is_repeatable(node) and not apart & {memory_of(node), *_picked(node)}:
                    # By repr, since 1, 1.0 and True are equal and give different dtypes.
                    first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
                    if first is not node:
                        node.replace_all_uses_with(first)
                        graph.erase_node(node)
        return program


def _is_repeatable(node: Node) -> bool:
    value = node.meta.get("val")
    makes_tensors = isinstance(value, torch.Tensor | tuple | list)
    is_known = is_op(node.target) or node.target is operator.getitem
    return makes_tensors and is_known and not is_ordered(node)


def _picked(node: Node) -> list[Node]:
    return [] if can_cross(node) else list(node.users)
