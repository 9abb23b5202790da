"""The pass that drops ops whose results nothing reads."""

from dataclasses import dataclass

from torchquilt.regions.effects import is_ordered, written_by
from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True, repr=False)
class RemoveDeadCode(Transform):
    """Drops unused ATen ops, such as those that another pass left behind.

    Writes, checks, custom ops and random draws stay: eager would have run them.
    """

    stage = Stage.PARTITION

    def apply(self, program: Program) -> Program:
        graph = program.graph_module.graph
        for node in reversed(graph.nodes):
            is_check = node.op != "get_attr" and value_of(node) is None
            needed = node.users or is_check or is_ordered(node) or written_by(node)
            if node.op in ("call_function", "get_attr") and not needed:
                graph.erase_node(node)
        return program
