"""The pass that cuts around chosen ops."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from torchquilt.regions.partition import partition
from torchquilt.regions.program import Program
from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit.find import OpChoice
from torchquilt.transforms.toolkit.matching import PatternTransform, nearest
from torchquilt.transforms.toolkit.pickling import reduced
from torchquilt.transforms.toolkit.spelling import check_ops, node_name, op_name
from torchquilt.transforms.toolkit.transform import Stage


@dataclass(frozen=True, init=False, repr=False)
class SplitAt(PatternTransform):
    """Makes each call of one of ``ops`` a region of its own.

    An op is a torch function, an ATen or custom op, or a name. One that torch lowers to several
    ATen ops, such as ``F.linear``, keeps them together.
    """

    stage = Stage.PARTITION
    ops: tuple[Any, ...]

    def __init__(self, *ops: Any) -> None:
        if len(ops) == 1 and isinstance(ops[0], list | tuple):
            ops = tuple(ops[0])
        check_ops("SplitAt", ops)
        object.__setattr__(self, "ops", ops)

    def apply(self, program: Program) -> Program:
        chosen, nodes = OpChoice(self.ops), list(program.graph_module.graph.nodes)
        first_of_call: dict[Node, Node] = {}
        for node in filter(node_name, nodes):
            # A backward holds only scraps of the forward's calls, which it computes again.
            if program.direction != "bwd" and (call := chosen.lowered_call(node)):
                continues = node.prev in first_of_call and chosen.lowered_call(node.prev) == call
                first_of_call[node] = first_of_call[node.prev] if continues else node
            elif chosen.calls(node):
                first_of_call[node] = node
        if first_of_call:
            partition(program, first_of_call.get, self.as_code())
        names = list(map(op_name, self.ops))
        self.report(
            program,
            len(set(first_of_call.values())),
            lambda: nearest("op after autograd", names, map(node_name, nodes)),
        )
        return program

    def check_call(self, scope: Scope) -> None:
        # A backward is traced when it first runs, which is after this.
        if not any("backward" in op_name(op) for op in self.ops):
            PatternTransform.check_call(self, scope)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self)
