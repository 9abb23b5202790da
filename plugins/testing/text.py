"""Graphs as text, before and after a pipeline, for tests that compare strings."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from torchquilt.plugins.testing.oracle import Compile, Trial
from torchquilt.regions.port import NAME
from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.spelling import node_name, spelling_of
from torchquilt.transforms.toolkit.transform import Stage, Transform


class GraphText(NamedTuple):
    """The graphs that a pipeline's passes were given, and what they left."""

    before: str
    after: str

    @property
    def diff(self) -> str:
        """Every line of the two, marked ``-`` or ``+`` where they differ."""
        lines = difflib.ndiff(self.before.splitlines(), self.after.splitlines())
        return "\n".join(line for line in lines if not line.startswith("?"))


def program_text(program: Program) -> str:
    """A line per op, under its region's name. It does not depend on how the ops were spelled."""
    names = {node: _Bare(node.meta.get(NAME, node.name)) for node in program.placeholders}

    def lines(nodes: Sequence[Node]) -> list[str]:
        found = []
        for node in nodes:
            names[node] = _Bare(f"%{len(names) - len(program.placeholders)}")
            found.append(f"  {names[node]} = {_call_text(node, names)}")
        return found

    text = [f"{program.name}:"]
    if program.direction == "traced":
        nodes = program.graph_module.graph.nodes
        text += lines([node for node in nodes if node.op not in ("placeholder", "output")])
    for region in program.regions.values():
        text += [f" {region.name}:", *lines(region.nodes)]
    results = torch.fx.map_arg(program.results, names.__getitem__)
    return "\n".join([*text, f"  return {', '.join(map(repr, results))}"])


def around(compile: Compile, trial: Trial, pipeline: Pipeline) -> GraphText:
    """The torch-level graphs if a pass rewrites those, and the ATen graphs if one is later."""
    rewrites = [each for each in pipeline if each.stage is Stage.REWRITE]
    later = [each for each in pipeline if each.stage is not Stage.REWRITE]
    before: list[str] = []
    after: list[str] = []
    if rewrites or not later:
        rewrites = [_Printer(Stage.REWRITE, before), *rewrites, _Printer(Stage.REWRITE, after)]
    if later:
        later = [_Printer(Stage.PARTITION, before), *later, _Printer(Stage.WRAP, after)]
    trial.compiled(compile, [*rewrites, *later])
    return GraphText("\n".join(before), "\n".join(after))


class _Bare(str):
    def __repr__(self) -> str:
        return str(self)


def _call_text(node: Node, names: dict[Node, _Bare]) -> str:
    if not node_name(node):
        return f"{node.op}({node.target})"
    call = spelling_of(node)
    given = torch.fx.map_arg(call.given(), names.__getitem__)
    texts = [f"{k}={v!r}" if k in call.defaults else repr(v) for k, v in given.items()]
    return f"{call.name}({', '.join(texts)})"


class _Printer(Transform):
    def __init__(self, stage: Stage, texts: list[str]) -> None:
        vars(self).update(stage=stage)
        self._into = texts

    def apply(self, program: Program) -> Program:
        self._into.append(program_text(program))
        return program
