"""The pass that trades time for memory in training: activation checkpointing."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Node

from torchquilt.errors import QuiltError
from torchquilt.regions.program import Program
from torchquilt.regions.source import ModuleCall, modules_of
from torchquilt.transforms.toolkit.checkpoint import checkpoint
from torchquilt.transforms.toolkit.find import find_nodes
from torchquilt.transforms.toolkit.matching import PatternTransform
from torchquilt.transforms.toolkit.transform import Stage


@dataclass(frozen=True, init=False, repr=False)
class Recompute(PatternTransform):
    """Computes the chosen ops and modules again in the backward, instead of saving their values.

    An op is as for ``SplitAt``, and a module as for ``SplitByModule``; with neither, each
    numbered module, such as ``layers.0``. Each call of a module saves only its inputs and its
    dropout masks, so gradients and random numbers stay as they were.
    """

    stage = Stage.REWRITE
    ops_or_modules: tuple[Any, ...]

    def __init__(self, *ops_or_modules: Any) -> None:
        if len(ops_or_modules) == 1 and isinstance(ops_or_modules[0], list | tuple):
            ops_or_modules = tuple(ops_or_modules[0])
        if not all(map(_is_choice, ops_or_modules)):
            raise QuiltError(
                "Recompute takes ops, module classes, their names or paths, as in "
                "Recompute(F.gelu) or Recompute('layers.*'); not a module itself."
            )
        object.__setattr__(self, "ops_or_modules", ops_or_modules)

    def apply(self, program: Program) -> Program:
        # A name may be that of an op or of a module.
        modules = [e for e in self.ops_or_modules or ["[0-9]*"] if isinstance(e, str | type)]
        ops = [each for each in self.ops_or_modules if not isinstance(each, type)]
        groups: dict[ModuleCall | None, list[Node]] = {}
        inside = find_nodes(program, module=modules) if modules else []
        for node in inside:
            call = next(call for call in modules_of(node) if call.is_one_of(modules))
            groups.setdefault(call, []).append(node)
        if alone := set(find_nodes(program, *ops) if ops else ()).difference(inside):
            groups[None] = list(alone)
        for nodes in groups.values():
            checkpoint(program, nodes)
        self.report(program, len(groups), "No op or module has such a name.")
        return program


def _is_choice(value: Any) -> bool:
    return isinstance(value, str) or (callable(value) and not isinstance(value, nn.Module))
