"""A sequence of passes, which is itself a pass."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from torchquilt.errors import QuiltError, TransformError
from torchquilt.regions.program import PassRecord, Program
from torchquilt.regions.source import source_of
from torchquilt.transforms.transform import Stage, Transform
from torchquilt.transforms.verify import InvalidGraph, Snapshot, verify


class Pipeline(Transform):
    """Runs passes in order, and verifies the graph after each."""

    def __init__(self, transforms: Iterable[Transform] = ()) -> None:
        self.transforms = tuple(transforms)
        passes = list(self)
        if passes != (ordered := sorted(passes, key=lambda each: each.stage)):
            raise QuiltError(
                "These passes are out of stage order. List them as: "
                + ", ".join(f"{each.name} ({each.stage.name})" for each in ordered)
            )

    def __iter__(self) -> Iterator[Transform]:
        """The passes, with nested pipelines opened."""
        for each in self.transforms:
            yield from each if isinstance(each, Pipeline) else [each]

    def apply(self, program: Program) -> Program:
        """Run the REWRITE passes on a torch-level graph, or the others on an ATen graph."""
        if program.direction == "traced":
            return self.run_stages(program, Stage.REWRITE)
        program = self.run_stages(program, Stage.PARTITION)
        for each in self:
            if each.stage > Stage.PARTITION:
                each.cut(program)
        return self.run_stages(program, Stage.COMPILE, Stage.WRAP)

    def run_stages(self, program: Program, *stages: Stage) -> Program:
        """Run the passes of these stages alone."""
        for each in self:
            if each.stage in stages:
                program = _run(each, program)
        return program


def _run(transform: Transform, program: Program) -> Program:
    for observer in program.scope.observers:
        observer.before_transform(transform, program)
    record = PassRecord(transform.name, regions_before=len(program.regions))
    program.history.append(record)
    before, start = Snapshot(program), time.perf_counter()
    result = transform.apply(program)
    if not isinstance(result, Program):
        raise TransformError(f"{transform.name} returned {result!r}. End it with `return program`.")
    try:
        if verify(result, before):
            record.diff = before.diff(result)
    except InvalidGraph as fault:
        line = fault.node and source_of(fault.node)
        raise TransformError(
            f"{transform.name} left {program.name} invalid: {fault}"
            + (f" ({line})" if line else "")
        ) from fault.__cause__
    record.seconds, record.regions_after = time.perf_counter() - start, len(result.regions)
    for observer in program.scope.observers:
        observer.after_transform(transform, result)
    return result
