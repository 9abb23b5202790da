"""The arithmetic of SGD, Adam and AdamW, with every number that a schedule may change in a tensor.

A rule's ``numbers`` are a float64 vector on the device. The last counts the steps taken so far.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt._compat import core


class Sgd(NamedTuple):
    """``torch.optim.SGD``, with the options that decide which ops it runs."""

    maximize: bool
    decays: bool
    has_momentum: bool
    nesterov: bool

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Sgd":
        """The rule of a parameter group."""
        decays, has_momentum = bool(group["weight_decay"]), bool(group["momentum"])
        return cls(group["maximize"], decays, has_momentum, group["nesterov"])

    @property
    def state(self) -> tuple[str, ...]:
        """The keys of the tensors that it keeps for each weight."""
        return ("momentum_buffer",) if self.has_momentum else ()

    @staticmethod
    def numbers(group: Mapping[str, Any], count: float) -> list[Any]:
        """The first momentum is the gradient itself, with no dampening."""
        share = 1 - group["dampening"] if count else 1
        return [group["lr"], group["weight_decay"], group["momentum"], share]

    @staticmethod
    def factors(numbers: Tensor) -> Tensor:
        """What ``apply`` takes, from the numbers of the step that is being taken."""
        return numbers[:-1]

    def apply(
        self, factors: Sequence[Tensor], weight: Tensor, gradient: Tensor, *state: Tensor
    ) -> Sequence[Tensor]:
        """The new weight and state."""
        lr, weight_decay, momentum, share = factors
        gradient = gradient + weight_decay * weight if self.decays else gradient
        if self.has_momentum:
            state = (state[0] * momentum + gradient * share,)
            gradient = gradient + momentum * state[0] if self.nesterov else state[0]
        return weight - lr * gradient, *state


class Adam(NamedTuple):
    """``torch.optim.Adam`` and ``AdamW``. Its methods are as those of ``Sgd``."""

    maximize: bool
    decays: bool
    decoupled: bool
    amsgrad: bool

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Adam":
        """The rule of a parameter group."""
        decays, decoupled = bool(group["weight_decay"]), group["decoupled_weight_decay"]
        return cls(group["maximize"], decays, decoupled, group["amsgrad"])

    @property
    def state(self) -> tuple[str, ...]:
        """The keys of the tensors that it keeps for each weight, beside the count of steps."""
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad]

    @staticmethod
    def numbers(group: Mapping[str, Any], count: float) -> list[Any]:
        """All but the count."""
        return [group["lr"], group["weight_decay"], *group["betas"], group["eps"]]

    def factors(self, numbers: Tensor) -> Tensor:
        """What ``apply`` takes, from the numbers of the step that is being taken."""
        lr, weight_decay, beta1, beta2, eps, count = numbers.unbind()
        decay = 1 - lr * weight_decay if self.decoupled else weight_decay
        size, correction = lr / (1 - beta1**count), (1 - beta2**count).sqrt()
        return torch.stack([decay, 1 - beta1, beta2, 1 - beta2, eps, size, correction])

    def apply(
        self, factors: Sequence[Tensor], weight: Tensor, gradient: Tensor, *state: Tensor
    ) -> Sequence[Tensor]:
        """The new weight and state."""
        decay, share1, beta2, share2, eps, size, correction = factors
        if self.decays and self.decoupled:
            weight = weight * decay
        elif self.decays:
            gradient = gradient + decay * weight
        mean = state[0] + share1 * (gradient - state[0])
        squares = [state[1] * beta2 + share2 * gradient * gradient]
        squares += [torch.maximum(state[2], squares[0])] if self.amsgrad else []
        return weight - size * mean / (squares[-1].sqrt() / correction + eps), mean, *squares


Rule = Sgd | Adam


def rule_for(optimizer: torch.optim.Optimizer) -> type[Rule] | None:
    """The kind of rule that does what ``optimizer`` does. A subclass may do anything."""
    optim = torch.optim
    rules: dict[type, type[Rule]] = {optim.SGD: Sgd, optim.Adam: Adam, optim.AdamW: Adam}
    return rules.get(type(optimizer))


class UpdateWeights:
    """The target of a node of a torch-level graph: one step of one rule, in place."""

    __name__ = "update_weights"

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def __call__(
        self, weights: Sequence[Tensor], gradients: Sequence[Tensor], given: Sequence[Tensor]
    ) -> None:
        """``given`` has the numbers, and then each weight's state."""
        if isinstance(weights[0], core.FakeTensor):
            return  # Only shapes are wanted, and there is no result.
        rule, (numbers, *state), size = self.rule, given, len(self.rule.state)
        with torch.no_grad():
            numbers[-1].add_(1)
            dtype = torch.promote_types(weights[0].dtype, torch.float32)
            # Inductor keeps this copy, and so does not repeat the powers for each element.
            factors = torch.ops.prims.clone(rule.factors(numbers).to(dtype)).unbind()
            for i, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
                kept = [weight, *state[i * size : (i + 1) * size]]
                weight, *old = (each.to(dtype) for each in kept)
                gradient = (-gradient if rule.maximize else gradient).to(dtype)
                new = rule.apply(factors, weight, gradient, *old)
                for tensor, value in zip(kept, new, strict=True):
                    tensor.copy_(value)
