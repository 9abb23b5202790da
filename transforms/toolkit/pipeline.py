"""A sequence of passes, which is itself a pass."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torchquilt._compat import core
from torchquilt.errors import QuiltError, TransformError
from torchquilt.regions.program import PassRecord, Program
from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit import selections
from torchquilt.transforms.toolkit.blame import blamed, defined_at, describe
from torchquilt.transforms.toolkit.naming import code_of
from torchquilt.transforms.toolkit.pass_list import (
    Named,
    check_order,
    check_stages,
    is_named_pair,
    read_entry,
)
from torchquilt.transforms.toolkit.transform import Stage, Transform
from torchquilt.transforms.toolkit.verify import Snapshot, adopt, check_reachable, verify


class Pipeline(Transform):
    """Runs passes in order, and verifies the graph after each.

    Takes a list, or the entries one by one. An entry is a pass, another pipeline, a ``torch.fx``
    pass, a registered name, or ``(name, options)``.
    """

    def __init__(self, *transforms: Any) -> None:
        if len(transforms) == 1 and _is_list(transforms[0]):
            transforms = tuple(transforms[0])
        self.transforms: tuple[Transform | Named, ...] = tuple(
            Pipeline(each) if _is_list(each) else read_entry(each) for each in transforms
        )
        known = [each for each in self._entries() if isinstance(each, Transform)]
        check_stages(known)
        check_order(known, whole=False)

    def _entries(self) -> Iterator[Transform | Named]:
        for each in self.transforms:
            yield from each._entries() if isinstance(each, Pipeline) else [each]

    def __iter__(self) -> Iterator[Transform]:
        """The passes, with nested pipelines opened."""
        for each in self._entries():
            if isinstance(each, Named):
                raise QuiltError(
                    f"{each.name!r} is only a name until a model is compiled with this pipeline. "
                    "To look it up now, call torchquilt.plugins.registry.pipeline_of."
                )
            yield each

    def __len__(self) -> int:
        return sum(1 for _ in self._entries())

    def __getitem__(self, index: int) -> Transform:
        return list(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and self.transforms == other.transforms

    def __hash__(self) -> int:
        return hash(tuple(map(type, self.transforms)))

    def options(self) -> dict[str, Any]:
        return {"transforms": list(self.transforms)}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Pipeline:
        return cls(list(options["transforms"]))

    def as_code(self) -> str:
        return f"Pipeline({code_of(list(self.transforms))})"

    def apply(self, program: Program) -> Program:
        """Run the REWRITE passes on a torch-level graph, or the others on an ATen graph."""
        if program.direction == "traced":
            return self.run_stages(program, Stage.REWRITE)
        return self.run_stages(program, *(stage for stage in Stage if stage > Stage.REWRITE))

    def run_stages(self, program: Program, *stages: Stage) -> Program:
        """Run the passes of these stages alone. Returns ``program`` itself."""
        for stage in stages:
            for each in self:
                if each.stage is stage:
                    _run(each, program)
            if stage is Stage.PARTITION:
                self.cut(program)
        return program

    def cut(self, program: Program) -> None:
        for each in self:
            if each.stage > Stage.PARTITION:
                with blamed(each, program):
                    # On the class, since a pass may have an option called `cut`.
                    if callable(cut := getattr(type(each), "cut", None)):
                        cut(each, program)

    def dynamic_dims(self) -> Mapping[str, Sequence[int]]:
        dims: dict[str, list[int]] = {}
        for each in self:
            for name, more in each.dynamic_dims().items():
                dims[name] = list(dict.fromkeys([*dims.get(name, ()), *more]))
        return dims

    def enclose(self, traced: Program, run: Callable[..., Any]) -> Callable[..., Any]:
        for each in self:
            with blamed(each, traced):
                run = each.enclose(traced, run)
        return run

    def check_call(self, scope: Scope) -> None:
        for each in self:
            each.check_call(scope)
        selections.warn_of_empty(scope)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | Iterator) and not is_named_pair(value)


def _run(transform: Transform, program: Program) -> None:
    for observer in program.scope.observers:
        observer.before_transform(transform, program)
    record = PassRecord(str(transform.name), regions_before=len(program.regions))
    program.history.append(record)
    start, before = time.perf_counter(), Snapshot(program)
    with (
        blamed(transform, program),
        selections.made_by(transform, program.scope),
        core.unset_fake_temporarily(),  # a tensor that a pass makes is real, in every stage
    ):
        result = transform.apply(program)
    if not isinstance(result, Program):
        returned = "None" if result is None else f"a {type(result).__name__}"
        raise TransformError(
            f"{describe(transform)} returned {returned} for {program.name}, not a Program "
            f"({defined_at(transform)}). End it with `return program`."
        )
    with blamed(transform, program):
        adopt(program, result, before)
        if verify(program, before):
            record.diff = before.diff(program)
    record.seconds, record.regions_after = time.perf_counter() - start, len(program.regions)
    for observer in program.scope.observers:
        observer.after_transform(transform, program)
    with blamed(transform, program):
        check_reachable(program, before)  # only now, since a runner may have parted its runs
