"""Passes made from plain functions and from ``torch.fx`` passes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager

from torchquilt.errors import QuiltError
from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.naming import call_code, code_of
from torchquilt.transforms.toolkit.pickling import reduced
from torchquilt.transforms.toolkit.transform import Stage, Transform

Others = Sequence[type | str]


class FunctionPass(Transform):
    """What ``@tq.transform`` makes. Call it with keywords for a copy with those options."""

    def __init__(
        self,
        function: Callable[..., Program],
        stage: Stage = Stage.REWRITE,
        order: dict[str, Others] | None = None,
        keywords: dict[str, Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.order, self.keywords = function, order or {}, keywords or {}
        vars(self).update(self.order, stage=stage, name=getattr(function, "__name__", "function"))

    def __call__(self, **options: Any) -> FunctionPass:
        try:
            inspect.signature(self.function).bind_partial(None, **options)
        except TypeError as error:
            raise QuiltError(f"The pass {self.name} cannot take these options: {error}.") from None
        return FunctionPass(self.function, self.stage, self.order, {**self.keywords, **options})

    def apply(self, program: Program) -> Program:
        return self.function(program, **self.keywords)

    def as_code(self) -> str:
        return call_code(self.name, (), self.keywords) if self.keywords else self.name

    def author(self) -> Any:
        return self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self)


@overload
def transform(function: Callable[..., Program], /) -> FunctionPass: ...
@overload
def transform(
    stage: Stage = ...,
    *,
    runs_after: Others = ...,
    runs_before: Others = ...,
    requires: Others = ...,
) -> Callable[[Callable[..., Program]], FunctionPass]: ...
def transform(
    stage: Any = Stage.REWRITE,
    *,
    runs_after: Others = (),
    runs_before: Others = (),
    requires: Others = (),
) -> Any:
    """Make a pass of ``function(program, **options)``: ``@tq.transform(tq.Stage.PARTITION)``.

    Bare, as ``@tq.transform``, it makes a REWRITE pass.
    """
    if callable(stage):
        return FunctionPass(stage)
    order = {"runs_after": runs_after, "runs_before": runs_before, "requires": requires}
    return functools.partial(FunctionPass, stage=stage, order={k: v for k, v in order.items() if v})


@dataclass(frozen=True, repr=False)
class FxPass(Transform):
    """Runs an existing ``torch.fx`` pass: a function, a ``PassBase`` or a ``PassManager``.

    It may take a ``GraphModule`` or a ``Graph``, and edit it or return another.
    """

    function: Callable[..., Any]
    stage: Stage = Stage.REWRITE  # type: ignore[misc]

    @property
    def name(self) -> str:  # type: ignore[override]
        return code_of(self.author())

    def apply(self, program: Program) -> Program:
        module = program.graph_module
        result = self.function(module.graph if _takes(self.function) is Graph else module)
        if isinstance(result, PassResult):
            result = result.graph_module
        if isinstance(result, Graph) and result is not module.graph:
            result = GraphModule(module, result)
        if isinstance(result, GraphModule):
            program.graph_module = result
        return program

    def author(self) -> Any:
        return self.function if inspect.isroutine(self.function) else type(self.function)


def is_fx_pass(value: Any) -> bool:
    """Whether ``value`` shows by its type or its first parameter that it is a ``torch.fx`` pass."""
    return isinstance(value, PassBase | PassManager) or _takes(value) is not None


def _takes(function: Any) -> type | None:
    try:
        first = next(iter(inspect.signature(function).parameters.values()))
    except (TypeError, ValueError, StopIteration):
        return None
    hint = str(getattr(first.annotation, "__name__", first.annotation)).rpartition(".")[2]
    by_name = {"gm": GraphModule, "graph_module": GraphModule, "graph": Graph}
    return {"GraphModule": GraphModule, "Graph": Graph}.get(hint) or by_name.get(first.name)
