"""The pass that pads a dimension up to a few sizes, so that a few captures serve all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from torchquilt.errors import QuiltError
from torchquilt.regions.program import Program
from torchquilt.regions.scope import Scope
from torchquilt.regions.symbols import symbols_of
from torchquilt.runners.model_captures import refuse_unknown
from torchquilt.runners.padding.draws import masks_op
from torchquilt.runners.padding.padded import Padded
from torchquilt.runners.padding.plan import CONSTANT, named_sizes, padding_plan
from torchquilt.transforms.runner import CUDAGraphRunner
from torchquilt.transforms.toolkit.transform import Stage, Transform

Parting = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, Any]]
_PLANS = "quilt_enclose"
#: The arguments of a transformers model that have an entry for each token.
_PER_TOKEN = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "token_type_ids",
    "position_ids",
    "labels",
)


@dataclass(frozen=True, init=False, repr=False)
class Buckets(Transform):
    """Pads arguments at the end of one dimension, and slices the results back.

    ``Buckets("x", dim=0, sizes=[8, 16, 32])`` runs a batch of 11 as one of 16. This is valid only
    where padding cannot reach the real rows: along a batch, or a causal or masked sequence.

    Args:
        inputs: an argument's name, several names, or a mapping of names to their dimensions.
        dim: the dimension to pad.
        sizes: the sizes to pad up to. Anything larger runs unpadded. ``"auto"`` chooses four in
            each doubling, up to the largest seen, and tries a few padded calls in eager: if
            padding changes their results, nothing more is padded.
        value: what to pad with, or a mapping of names to that. Zero where not given.
        same_dropout: whether dropout gets the masks that eager draws at the unpadded size. By
            default it does with ``"auto"``. Other random numbers than eager's cause one warning,
            unless this is False.
        optional: pass over a name that is no argument, or lacks the dimension.
    """

    stage = Stage.REWRITE

    inputs: tuple[tuple[str, int], ...]
    sizes: tuple[int, ...]
    value: tuple[tuple[str, float], ...]
    same_dropout: bool | None = None
    optional: bool = False

    def __init__(
        self,
        inputs: str | Iterable[str] | Mapping[str, int] = (),
        dim: int = 0,
        sizes: Iterable[int] | Literal["auto"] = (),
        value: float | Mapping[str, float] = 0,
        same_dropout: bool | None = None,
        optional: bool = False,
    ) -> None:
        names = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else inputs
        dims = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, dim)
        is_auto = isinstance(sizes, str) and sizes == "auto"
        listed: list[Any] = list(sizes) if isinstance(sizes, Iterable) and not is_auto else []
        values = dict(value) if isinstance(value, Mapping) else dict.fromkeys(dims, value)
        example = 'Write it as Buckets("x", dim=0, sizes=[8, 16, 32]).'
        if not dims or not all(isinstance(name, str) for name in dims):
            raise QuiltError(f"Buckets needs the name of the argument to pad. {example}")
        if not all(type(each) is int for each in dims.values()):
            raise QuiltError(f"The dimension for Buckets must be a whole number. {example}")
        if not (listed or is_auto) or not all(type(size) is int and size > 0 for size in listed):
            raise QuiltError(
                f'Buckets needs sizes, all positive whole numbers, or "auto". {example}'
            )
        if not all(name in dims and isinstance(v, int | float) for name, v in values.items()):
            raise QuiltError(f"value= must be a number, or map some of {list(dims)} to numbers.")
        if not isinstance(same_dropout, bool | None) or not isinstance(optional, bool):
            raise QuiltError("same_dropout= and optional= must be True or False.")
        object.__setattr__(self, "inputs", tuple(dims.items()))
        object.__setattr__(self, "sizes", tuple(sorted(set(listed))))
        object.__setattr__(self, "value", tuple(values.items()))
        object.__setattr__(self, "same_dropout", same_dropout)
        object.__setattr__(self, "optional", optional)
        if keeps_dropout(self):
            masks_op()  # A graph that is about to be loaded may call it.

    @classmethod
    def for_tokens(
        cls,
        pad_token_id: int = 0,
        sizes: Iterable[int] | Literal["auto"] = "auto",
        same_dropout: bool = True,
    ) -> Buckets:
        """Pads the sequences that a transformers model is given, with their mask and labels.

        Args:
            pad_token_id: what ``input_ids`` is padded with. It matters only to a model that looks
                for it, as a decoder does to classify a sequence.
            sizes: the lengths to pad up to.
            same_dropout: False draws for the padded shape, within the replay, and does not warn.
        """
        value = {"input_ids": pad_token_id, "labels": -100}
        return cls(_PER_TOKEN, 1, sizes, value, same_dropout, optional=True)

    def options(self) -> dict[str, Any]:
        """The keyword arguments that build an equal pass."""
        sizes = list(self.sizes) or "auto"
        options: Any = {"inputs": dict(self.inputs), "sizes": sizes, "value": dict(self.value)}
        if self.same_dropout is not None:
            options["same_dropout"] = self.same_dropout
        return {**options, "optional": True} if self.optional else {**options}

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
            sizes = named_sizes(traced, dict(self.inputs), self.optional)
            plans[key] = padding_plan(traced, sizes, dict(self.value))
        plan = plans[key]
        traced.scope.state.setdefault(self, set()).update(plan["names"])
        # After a graph break the first trace has fixed sizes, which are the largest that it sees.
        is_fixed = plan["refusal"] == CONSTANT and not self.sizes
        if is_fixed or not (plan["inputs"] or plan["refusal"]):
            return run
        passes = traced.scope.state.get("pipeline", ())
        checks = any(isinstance(each, CUDAGraphRunner) and each.check for each in passes)
        warns = self.same_dropout is not False
        return Padded(run, plan, self.sizes, traced, checks=checks, warns_of_draws=warns)

    def check_call(self, scope: Scope) -> None:
        """After a call that traced: refuse a name that no graph has as an input."""
        if self in scope.state:
            names = {*scope.state[self], *scope.parameters}
            if not self.optional or names.isdisjoint(dict(self.inputs)):
                refuse_unknown("Buckets", dict(self.inputs), names)


def parting(passes: Iterable[Transform], positional: Sequence[str]) -> Parting | None:
    """What gives a tensor that is passed under two names, with two values to pad with, an alias.

    A trace would take ``model(input_ids=tokens, labels=tokens)`` to have one input.
    """
    fills: dict[str, tuple[float, ...]] = {}
    for buckets in (each for each in passes if isinstance(each, Buckets)):
        for name, _ in buckets.inputs:
            fills[name] = (*fills.get(name, ()), dict(buckets.value).get(name, 0))

    def part(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        seen: dict[int, Any] = {}

        def own(name: str, value: Any) -> Any:
            if name not in fills or not isinstance(value, Tensor):
                return value
            if seen.setdefault(id(value), fills[name]) == fills[name]:
                return value
            return value.view_as(value) if value.requires_grad else value.detach()

        args = (*map(own, positional, args), *args[len(positional) :])
        return args, {name: own(name, value) for name, value in kwargs.items()}

    return part if len(set(fills.values())) > 1 else None


def keeps_dropout(buckets: Buckets) -> bool:
    """Whether dropout is to get the masks of the unpadded size."""
    return not buckets.sizes if buckets.same_dropout is None else buckets.same_dropout


def padded_symbols(buckets: Buckets, traced: Program) -> set[Any]:
    """The symbols of ``traced`` that ``buckets`` may raise."""
    sizes = named_sizes(traced, dict(buckets.inputs), buckets.optional)
    return {symbol for size in sizes for symbol in symbols_of(size)}
