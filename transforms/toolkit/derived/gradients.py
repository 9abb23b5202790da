"""Take a derived tensor's gradient on to its weights, or make asking for it an error."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchquilt.transforms.toolkit.derived.derivation import Derivation, Derived


def is_continuous(value: Tensor) -> bool:
    """Whether ``value`` has a dtype that can carry a gradient."""
    return value.is_floating_point() or value.is_complex()


def tracked(
    derived: Sequence[Derived], values: Sequence[Tensor], inputs: Sequence[Any]
) -> list[Tensor]:
    """``values``, at the same addresses, as autograd's results of their weights."""
    with torch.enable_grad():  # the graph may turn gradients on by itself
        return [
            _untraced(_Track)(each, [value], *(inputs[i] for i in each.derivation.positions))
            if is_continuous(value)
            else value
            for each, value in zip(derived, values, strict=True)
        ]


def refusing(
    derived: Sequence[Derived],
    values: Sequence[Tensor],
    inputs: Sequence[Any],
    results: Sequence[Any],
    differentiable: Sequence[int],
) -> Sequence[Any]:
    """``results``, whose backward raises if it wants a weight that an integer tensor stands for.

    Autograd would otherwise leave that weight without its gradient, and say nothing.
    """
    lost = {
        position: derivation
        for (derivation, _), value in zip(derived, values, strict=True)
        if not is_continuous(value)
        for position in derivation.positions
        if inputs[position].requires_grad
    }
    if not lost:
        return results
    with torch.enable_grad():
        trap = _untraced(_Refuse)(
            next(iter(lost.values())), *(inputs[position] for position in lost)
        )
        tied = _untraced(_Tie)(trap, *(results[position] for position in differentiable))
    replaced = dict(zip(differentiable, tied, strict=True))
    return [replaced.get(position, result) for position, result in enumerate(results)]


class _Track(torch.autograd.Function):
    """The forward is the kept value. The backward computes it again, with autograd recording."""

    @staticmethod
    def forward(ctx: Any, derived: Derived, kept: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.derived = derived
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*weights)
        return kept[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        derivation, needs = ctx.derived.derivation, ctx.needs_input_grad[2:]
        if gradient is None:
            return (None,) * (2 + len(needs))
        with torch.enable_grad():  # autograd stops at these views, and so runs no weight's hooks
            weights = [weight.view_as(weight) for weight in ctx.saved_tensors]
        wanted = [weight for weight, needed in zip(weights, needs, strict=True) if needed]
        options = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
        try:
            with torch.enable_grad():
                value = ctx.derived.compute(dict(zip(derivation.positions, weights, strict=True)))
            found = iter(torch.autograd.grad(value, wanted, gradient, **options))
        except RuntimeError as error:
            raise derivation.no_gradient() from error
        return None, None, *(next(found) if needed else None for needed in needs)


class _Refuse(torch.autograd.Function):
    """Its backward runs only if a gradient of one of the weights is wanted."""

    @staticmethod
    def forward(ctx: Any, derivation: Derivation, *weights: Tensor) -> Tensor:
        ctx.derivation = derivation
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise ctx.derivation.no_gradient()


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trap: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients


@functools.cache
def _untraced(function: Any) -> Any:
    """``function.apply``. Its backward may run inside a compiled step, and must not be traced."""
    function.backward = staticmethod(torch.compiler.disable(function.backward))
    return function.apply
