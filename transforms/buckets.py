"""The pass that pads a dimension up to listed sizes, so that a few captures serve all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchquilt.errors import QuiltError
from torchquilt.regions.program import Program
from torchquilt.regions.scope import Scope
from torchquilt.runners.model_captures import refuse_unknown
from torchquilt.runners.padding import Padded, padding_plan
from torchquilt.transforms.toolkit.transform import Stage, Transform

_PLANS = "quilt_enclose"


@dataclass(frozen=True, init=False, repr=False)
class Buckets(Transform):
    """Pads arguments at the end of one dimension, and slices the results back.

    ``Buckets("x", dim=0, sizes=[8, 16, 32])`` runs a batch of 11 as one of 16. This is valid only
    where padding cannot reach the real rows: along a batch, or a causal or masked sequence.

    Args:
        inputs: an argument's name, several names, or a mapping of names to their dimensions.
        dim: the dimension to pad.
        sizes: the sizes to pad up to. Anything larger runs unpadded.
        value: what to pad with, or a mapping of names to that. Zero where not given.
    """

    stage = Stage.REWRITE

    inputs: tuple[tuple[str, int], ...]
    sizes: tuple[int, ...]
    value: tuple[tuple[str, float], ...]

    def __init__(
        self,
        inputs: str | Iterable[str] | Mapping[str, int] = (),
        dim: int = 0,
        sizes: Iterable[int] = (),
        value: float | Mapping[str, float] = 0,
    ) -> None:
        names = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else inputs
        dims = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, dim)
        listed = list(sizes) if isinstance(sizes, Iterable) else []
        values = dict(value) if isinstance(value, Mapping) else dict.fromkeys(dims, value)
        example = 'Write it as Buckets("x", dim=0, sizes=[8, 16, 32]).'
        if not dims or not all(isinstance(name, str) for name in dims):
            raise QuiltError(f"Buckets needs the name of the argument to pad. {example}")
        if not all(type(each) is int for each in dims.values()):
            raise QuiltError(f"The dimension for Buckets must be a whole number. {example}")
        if not listed or not all(type(size) is int and size > 0 for size in listed):
            raise QuiltError(f"Buckets needs sizes, all positive whole numbers. {example}")
        if not all(name in dims and isinstance(v, int | float) for name, v in values.items()):
            raise QuiltError(f"value= must be a number, or map some of {list(dims)} to numbers.")
        object.__setattr__(self, "inputs", tuple(dims.items()))
        object.__setattr__(self, "sizes", tuple(sorted(set(listed))))
        object.__setattr__(self, "value", tuple(values.items()))

    def options(self) -> dict[str, Any]:
        """The keyword arguments that build an equal pass."""
        return {"inputs": dict(self.inputs), "sizes": list(self.sizes), "value": dict(self.value)}

    def dynamic_dims(self) -> Mapping[str, Sequence[int]]:
        """The padded dimensions, so that one trace serves every size."""
        return {name: [dim] for name, dim in self.inputs}

    def apply(self, program: Program) -> Program:
        """Leave the graph as it is: padding goes around it, where autograd sees it."""
        return program

    def enclose(self, traced: Program, run: Callable[..., Any]) -> Callable[..., Any]:
        """``run``, between padding and slicing."""
        # A loaded graph has no traced sizes, so the plan is saved with it. There may be one for
        # each dimension that is bucketed.
        plans = traced.graph_module.meta.setdefault(_PLANS, {}).setdefault(self.name, {})
        key = ", ".join(f"{name}[{dim}]" for name, dim in self.inputs)
        if key not in plans:
            plans[key] = padding_plan(traced, dict(self.inputs), dict(self.value))
        plan = plans[key]
        traced.scope.state.setdefault(self, set()).update(plan["names"])
        if not plan["inputs"] and not plan["refusal"]:
            return run
        return Padded(run, plan, self.sizes, traced.name, traced.scope)

    def check_call(self, scope: Scope) -> None:
        """After a call that traced: refuse a name that no graph has as an input."""
        if self in scope.state:
            names = {*scope.state[self], *scope.parameters}
            refuse_unknown("Buckets", dict(self.inputs), names)
