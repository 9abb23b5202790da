"""Find the first pass, and the first region, that changed a result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Interpreter

from torchquilt.plugins.testing.oracle import Compile, Trial
from torchquilt.regions.port import Port
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.regions.source import SourceLine, source_of
from torchquilt.transforms.toolkit.callables import wrap_steps
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True)
class Culprit:
    """The first pass that changes a result, and the first region to show it.

    ``transform`` is None if the model differs from eager with no pass at all. ``region`` is named
    as it is with the whole pipeline's cuts, and is None if no region's results differ.
    """

    transform: Transform | None
    region: str | None
    source: SourceLine | None
    difference: str

    def __str__(self) -> str:
        if self.transform is None:
            return f"It differs with no pass at all. {self.difference}"
        where = f", first in {self.region}" if self.region else ""
        line = f" ({self.source})" if self.source else ""
        return f"{self.transform.as_code()} changed the result{where}{line}. {self.difference}"


def find(compile: Compile, trial: Trial, pipeline: Pipeline) -> Culprit | None:
    """Add the passes one by one until a result differs. None if the whole pipeline is right."""
    passes, expected = list(pipeline), trial.eager()

    def difference(count: int) -> str | None:
        return trial.difference(trial.compiled(compile, passes[:count])[1], expected)

    if not (last := difference(len(passes))):
        return None
    found = ((count, difference(count)) for count in range(len(passes)))
    count, problem = next(((n, text) for n, text in found if text), (len(passes), last))
    if count == 0:
        return Culprit(None, None, None, problem)
    # Later passes only lend their cuts, so that the region has the name that the user sees.
    cuts = [_CutsOf(each) for each in passes[count:] if each.stage > Stage.REWRITE]
    good, bad = _Spy(trial, every_node=True), _Spy(trial, every_node=False)
    trial.compiled(compile, [*passes[: count - 1], good])
    trial.compiled(compile, [*sorted([*passes[:count], *cuts], key=lambda each: each.stage), bad])
    region, port = next(_strangers(trial, good, bad), (None, None))
    line = source_of(port.node) if port and port.node else None
    return Culprit(passes[count - 1], region, line, problem)


def _strangers(trial: Trial, good: "_Spy", bad: "_Spy") -> Iterator[tuple[str, Port]]:
    """The results of the bad run that no node of the good run had in the same call.

    Going by value needs no names in common, which a rewrite would not leave.
    """
    known: dict[Any, list[torch.Tensor]] = {}
    for *_, call, value in good.seen:
        known.setdefault((call, value.numel(), value.dtype), []).append(value)
    # A rewrite may rightly keep other values for the backward, so those come last.
    for name, port, call, value in sorted(bad.seen, key=lambda each: each[1] in bad.only_saved):
        alike = known.get((call, value.numel(), value.dtype), ())
        if port and all(trial.mismatch(value.flatten(), each.flatten()) for each in alike):
            yield name, port


class _CutsOf(Transform):
    """Cuts as another pass does, and does nothing else that the pass would."""

    stage = Stage.PARTITION

    def __init__(self, other: Transform) -> None:
        self.other = other

    def apply(self, program: Program) -> Program:
        if self.other.stage > Stage.PARTITION:
            self.other.cut(program)
            return program
        return self.other.apply(program)


class _Spy(Transform):
    """Keeps a copy of what each step returns, or of every node's value as ATen computes it."""

    stage = Stage.WRAP

    def __init__(self, trial: Trial, every_node: bool) -> None:
        self._running, self.every_node = trial, every_node
        self.seen: list[tuple[str, Port | None, int, torch.Tensor]] = []
        self.only_saved: set[Port] = set()

    def apply(self, program: Program) -> Program:
        returned = program.results[: len(program.results) - program.saved_outputs]
        for port in (port for step in program.steps for port in step.outputs):
            if port.node and port.node not in returned:
                users = [user.op for user in port.node.users]
                self.only_saved.update([port] if users == ["output"] else [])
        wrap_steps(program, self._watched)
        return program

    def _watched(self, step: Region, inner: RegionCallable) -> RegionCallable:
        def run(*args: Any) -> Sequence[Any]:
            if self.every_node:
                self._keep(step, [(None, value) for value in _every_value(step, args)])
            results = inner(*args)
            written = [pair for pair in zip(step.inputs, args, strict=True) if pair[0].mutated]
            self._keep(step, [*zip(step.outputs, results, strict=True), *written])
            return results

        return run

    def _keep(self, step: Region, values: Sequence[tuple[Port | None, Any]]) -> None:
        for port, value in values:
            if isinstance(value, torch.Tensor):
                node = port and port.node
                part = next((each for each in step.parts if node in each.nodes), step)
                self.seen.append((part.name, port, self._running.now, value.detach().clone()))


def _every_value(step: Region, args: Sequence[Any]) -> list[Any]:
    spare = [a.clone() if port.mutated else a for port, a in zip(step.inputs, args, strict=True)]
    interpreter = Interpreter(step.graph_module, garbage_collect_values=False)
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        interpreter.run(*spare)
    return list(interpreter.env.values())
