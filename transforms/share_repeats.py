"""The pass that gives repeated blocks equal regions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torchquilt.errors import QuiltError
from torchquilt.regions.canonical import dotted_name
from torchquilt.regions.partition import partition
from torchquilt.regions.program import Program
from torchquilt.regions.repeats import Block, label_repeats, open_seams
from torchquilt.regions.repeats.modules import Call, call_tree, outermost, repeated
from torchquilt.regions.source import ModuleCall, modules_of
from torchquilt.transforms.toolkit.matching import PatternTransform, nearest
from torchquilt.transforms.toolkit.transform import Stage

BlockType = type | str


@dataclass(frozen=True, init=False, repr=False)
class ShareRepeats(PatternTransform):
    """Cuts around each repeated block, so that a compiler meets it once.

    With no arguments it finds repeated modules and unrolled loops by itself. Given module classes
    or their names, it cuts around those alone, and exactly at their edges.
    """

    stage = Stage.PARTITION
    blocks: tuple[BlockType, ...]

    def __init__(
        self,
        *types: BlockType | Iterable[BlockType],
        blocks: BlockType | Iterable[BlockType] | None = (),
    ) -> None:
        given = [each for group in (*types, blocks or ()) for each in _listed(group)]
        for each in given:
            is_class = isinstance(each, type) and issubclass(each, torch.nn.Module)
            if not is_class and not isinstance(each, str):
                raise QuiltError(
                    f"ShareRepeats takes module classes or their names, and got {_told(each)}. "
                    "Give the block's class, or nothing, to have repeats found."
                )
        vars(self).update(blocks=tuple(given))

    def apply(self, program: Program) -> Program:
        """Give each block a region of its own, and name the block in the region's ``data``."""
        nodes = [node for region in program.regions.values() for node in region.nodes]
        calls = self._calls(program, call_tree(nodes))
        labels = label_repeats(nodes, calls, find_loops=not self.blocks)
        if not self.blocks:
            returned = program.results[: len(program.results) - program.saved_outputs]
            open_seams(labels, (each for each in returned if isinstance(each, Node)))
        found = {label for label in labels.values() if isinstance(label, Block)}
        if self.blocks:
            wanted = [getattr(each, "__name__", str(each)) for each in self.blocks]
            present = (call.type_name for node in nodes for call in modules_of(node))
            self.report(program, len(found), lambda: nearest("module class", wanted, present))
        if found:
            for region in partition(program, labels.__getitem__, _why):
                label = labels[next(node for node in region.nodes if node.op != "get_attr")]
                if isinstance(label, Block):
                    region.data["block"] = {"path": label.path, "type": label.type}
        return program

    def _calls(self, program: Program, root: Call) -> list[Call]:
        if self.blocks:
            return list(outermost(root, self._is_named))
        # A backward is cut where its forward was: its first and last blocks often match no other.
        key = ShareRepeats, program.name.rpartition(".")[0]
        if program.direction == "bwd" and key in program.scope.state:
            return list(outermost(root, program.scope.state[key].__contains__))
        calls = repeated(root, len(root.nodes))
        if program.direction == "fwd":
            program.scope.state[key] = {call.module for call in calls}
        return calls

    def _is_named(self, call: ModuleCall) -> bool:
        kind = call.type
        names = (
            [kind, call.type_name]
            if isinstance(kind, str)
            else [name for base in kind.__mro__ for name in (base.__name__, dotted_name(base))]
        )
        return any((b if isinstance(b, str) else dotted_name(b)) in names for b in self.blocks)


def _listed(value: Any) -> list[Any]:
    is_one = isinstance(value, str | torch.nn.Module) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def _told(value: Any) -> str:
    is_module = isinstance(value, torch.nn.Module)
    return f"an instance of {type(value).__name__}" if is_module else repr(value)


def _why(label: Any) -> str:
    if isinstance(label, Block):
        return f"{label.path} is a repeat of {label.type}"
    return "it lies outside the repeated blocks"
