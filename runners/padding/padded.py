"""A call at the size of a bucket: pad the inputs, run the graph, and slice its results."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchquilt._compat import capture as private
from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.regions.program import Program
from torchquilt.runners.padding import proof
from torchquilt.runners.padding.draws import real_sizes

#: Chosen sizes are multiples of this, with this many in each doubling.
_LEAST_STEP, _PER_DOUBLING = 8, 4


class Padding(NamedTuple):
    """What to pad and slice for one call's sizes."""

    #: The unpadded value of each padded symbol.
    real: Mapping[str, int]
    #: The most that any of them grows, as a share of its value.
    share: float
    numbers: Mapping[int, int]
    inputs: Sequence[tuple[int, Sequence[int], Sequence[int], float]]
    outputs: Sequence[tuple[int, Any, list[int] | None]]

    def call(self, run: Callable[..., Any], *args: Any) -> list[Any]:
        """Every call pads afresh, so no old row is left."""
        given: list[Any] = [self.numbers.get(i, value) for i, value in enumerate(args)]
        for i, shape, strides, fill in self.inputs:
            given[i] = args[i].new_empty_strided(shape, strides).fill_(fill)
            given[i][tuple(map(slice, args[i].shape))].copy_(args[i])
        with real_sizes(self.real):
            results = list(run(*given))
        for i, real, order in self.outputs:
            results[i] = real if order is None else _slice(results[i], real, order)
        return results


class Padded:
    """Calls a graph at one of ``sizes``. With none listed, it chooses them.

    Chosen sizes never pass the largest that a call has had, which the model is known to take.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        plan: Mapping[str, Any],
        sizes: Sequence[int],
        traced: Program,
        *,
        checks: bool,
        warns_of_draws: bool,
    ) -> None:
        self._run, self._plan, self._sizes, self._traced = run, plan, sizes, traced
        self._symbols = plan.get("symbols", {})
        self._refusal = plan["refusal"]
        self._largest = dict.fromkeys(() if sizes else plan.get("padded", ()), 0)
        self._checks = checks
        #: A larger share of padding than this is tried first: a small one may hide in rounding.
        self._trusted = math.inf if sizes else 0.0
        self._other_draws = plan.get("other_draws") if warns_of_draws else None
        self._padding = functools.lru_cache(maxsize=4096)(self._work_out)

    def __call__(self, *args: Any) -> Any:
        places = self._symbols.values()
        padding = self._padding(*(args[i] if d is None else args[i].shape[d] for i, d in places))
        if isinstance(padding, Padding) and (self._checks or padding.share > self._trusted):
            padding = self._proved(padding, args)
        if isinstance(padding, str):
            self._traced.scope.fall_back(self._traced.name, f"Buckets did not pad it: {padding}")
        if not isinstance(padding, Padding):
            return self._run(*args)
        if self._other_draws:
            self._warn_of_draws()
        return padding.call(self._run, *args)

    def _proved(self, padding: Padding, args: Sequence[Any]) -> Padding | str:
        name = self._traced.name
        if obstacle := proof.obstacle(self._traced):
            if self._checks:
                message = f"Checking mode cannot prove the padding of {name}: {obstacle}."
                warnings.warn(message, QuiltWarning, stacklevel=2)
            self._checks = False
        elif found := proof.difference(self._traced, padding.call, args):
            advice = "Pass a mask that hides the padding, or give Buckets another value to pad with"
            if self._checks:
                raise QuiltError(f"Padding changes what {name} computes: {found}. {advice}.")
            self._refusal = f"padding changes what it computes: {found}. {advice}"
            self._padding.cache_clear()
        self._trusted = max(self._trusted, 2 * padding.share)
        return self._refusal or padding

    def _warn_of_draws(self) -> None:
        reason, self._other_draws = self._other_draws, None
        warnings.warn(
            f"Padded, {self._traced.name} draws other random numbers than eager would from the "
            f"same seed: {reason}. Buckets(same_dropout=False) accepts that.",
            QuiltWarning,
            stacklevel=3,
        )

    def _work_out(self, *values: int) -> Padding | str | None:
        """What to pad and slice for these sizes; None if nothing; or why it cannot be done."""
        plan, real = self._plan, dict(zip(self._symbols, values, strict=True))
        if self._refusal:
            return str(self._refusal)
        if self._sizes and any(real[symbol] > self._sizes[-1] for symbol in plan["padded"]):
            return f"it is larger than the largest size, {self._sizes[-1]}"
        grown = {**real, **{s: self._bucket(s, real[s]) for s in plan["padded"]}}
        if grown == real:
            return None
        if not all(_evaluate(plan["guards"], grown)):
            return "the model takes another path, or fails, at the padded size"
        inputs = [
            (i, _evaluate(shape, grown), _evaluate(strides, grown), fill)
            for i, shape, strides, fill in plan["inputs"]
        ]
        if not all(_has_room(shape, strides) for _, shape, strides, _ in inputs):
            return "an input's strides leave no room for padding; make it contiguous"
        return Padding(
            {symbol: real[symbol] for symbol in plan["padded"]},
            max(grown[symbol] / real[symbol] for symbol in plan["padded"]) - 1,
            {int(i): _evaluate(text, grown) for i, text in plan["numbers"].items()},
            inputs,
            [(i, _evaluate(shape, real), order) for i, shape, order in plan["results"]],
        )

    def _bucket(self, symbol: str, size: int) -> int:
        if self._sizes:
            return min(each for each in self._sizes if each >= size)
        if size > self._largest[symbol]:
            self._largest[symbol] = size
            self._padding.cache_clear()  # some sizes were cut short at the last largest
        step = max(_LEAST_STEP, 2 ** (size - 1).bit_length() // (2 * _PER_DOUBLING))
        return min(size + -size % step, self._largest[symbol])


def _evaluate(expression: Any, symbols: Mapping[str, int]) -> Any:
    """The value of a traced size, condition, or list of them. They hold no text of the user's."""
    if isinstance(expression, list):
        return [_evaluate(item, symbols) for item in expression]
    return eval(expression, {**private.SIZE_FUNCTIONS, **symbols})


def _has_room(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += (size - 1) * stride
    return True


def _slice(result: Tensor, shape: Sequence[int], order: list[int]) -> Tensor:
    """The real part of ``result``, as dense as it would have been without padding."""
    part = result[tuple(map(slice, shape))].permute(order).contiguous()
    return part.permute([order.index(dim) for dim in range(len(order))])
