"""The user's optimizer beside a graph that steps for it: its state goes in, and its counts go on.

The optimizer stays as torch would leave it, so eager steps, schedulers and checkpoints mix freely.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchquilt._compat import optim
from torchquilt.errors import GuardError
from torchquilt.front.steps.rules import Adam, Rule, rule_for


def why_beside(optimizer: Optimizer) -> str | None:
    """Why no graph can step for ``optimizer``; None if one can."""
    if rule_for(optimizer) is None:
        return f"only torch's SGD, Adam and AdamW join a graph, not {type(optimizer).__name__}"
    if optim.has_step_hooks(optimizer):
        return "the optimizer has hooks"
    if not optim.has_own_step(optimizer) or hasattr(optimizer, "found_inf"):
        return "the optimizer's step is wrapped"
    for group in optimizer.param_groups:
        if group["differentiable"]:
            return "the optimizer is differentiable"
        given = (group["lr"], group["weight_decay"], *group.get("betas", ()))
        if any(isinstance(each, Tensor) and not each.is_cpu for each in given):
            return "the learning rate, or another number of the optimizer, is on the device"
    return None


def is_step_for_dynamo(function: Any) -> bool:
    """Whether ``function`` is an optimizer's ``step`` that only Dynamo's own rules can trace."""
    if not optim.is_optimizers_code(getattr(function, "__code__", why_beside.__code__)):
        return False
    owner = getattr(function, "__self__", None)  # a scheduler's wrapper has none
    return not isinstance(owner, Optimizer) or why_beside(owner) is not None


class Groups:
    """The weights that an optimizer had when a trace used it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.proxy(optimizer)
        self._reference = weakref.ref(optimizer)
        self.weights: list[Tensor] = [p for g in optimizer.param_groups for p in g["params"]]
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]

    @property
    def change(self) -> str:
        """What makes the trace invalid now, or nothing. A guard reads this before each call."""
        if (optimizer := self._reference()) is None:
            return "another optimizer"
        lists = [group["params"] for group in optimizer.param_groups]
        weights = (weight for each in lists for weight in each)
        if list(map(len, lists)) != self._sizes or any(map(operator.is_not, weights, self.weights)):
            return "other parameters"
        return self._change_in(optimizer)

    def _change_in(self, optimizer: Optimizer) -> str:
        return "another zero_grad" if "zero_grad" in vars(optimizer) else ""


class Stepper(Groups):
    """Those, and what the trace took for granted when it stepped."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.cohorts: list[Cohort] = []
        self._is_checked = False

    def plan(self, stepped: Sequence[int]) -> str | None:
        """Sort the weights that have gradients, by position, into cohorts; or say what hinders."""
        optimizer, kind = self.optimizer, rule_for(self._reference())  # type: ignore[arg-type]
        assert kind is not None
        numbers = [number for number, size in enumerate(self._sizes) for _ in range(size)]
        cohorts: dict[Any, Cohort] = {}
        for position in stepped:
            weight, number = self.weights[position], numbers[position]
            plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.layout is torch.strided
            if not (plain and weight.is_floating_point() and (weight.is_cpu or weight.is_cuda)):
                return "a parameter is not a plain tensor of floats"
            rule = kind.of(optimizer.param_groups[number])
            count = _count(rule, optimizer.state.get(weight, {}))
            key = number, weight.device, weight.dtype, count
            cohorts.setdefault(key, Cohort(number, rule)).add(position, weight)
        self.cohorts = list(cohorts.values())
        if len(set(map(id, self.weights))) < len(self.weights):
            return "the optimizer has a parameter twice"
        return self.change and f"the optimizer has {self.change}"

    def _change_in(self, optimizer: Optimizer) -> str:
        changes = (cohort.change_in(optimizer) for cohort in self.cohorts)
        change = why_beside(optimizer) or next(filter(None, changes), "")
        self._is_checked = not change
        return change

    def inputs(self) -> list[Tensor]:
        """The last inputs of the graph, for the step that it is about to take."""
        if not self._is_checked and (change := self.change):
            raise GuardError(f"The step cannot run with its guards off: it has found {change}.")
        self._is_checked = False
        optim.note_step(self.optimizer)
        return [each for cohort in self.cohorts for each in cohort.inputs(self.optimizer)]

    def count_step(self) -> None:
        """The graph has taken it."""
        for cohort in self.cohorts:
            cohort.count_step()


class Cohort:
    """Weights of one group, device and dtype that have taken the same number of steps."""

    def __init__(self, group: int, rule: Rule) -> None:
        self.group, self.rule = group, rule
        self.positions: list[int] = []
        self.weights: list[Tensor] = []
        self._keys = ("step",) * isinstance(rule, Adam) + rule.state
        #: The state as it was last seen to fit, by key and then by weight.
        self._seen: list[Any] = []
        self._count = 0.0
        self._versions: list[int] = []
        self._numbers: Tensor | None = None
        #: What ``_numbers`` holds, so that only what changes is written.
        self._held: list[float | None] = []
        self._wanted: list[float] = []

    def add(self, position: int, weight: Tensor) -> None:
        """Take in one more weight."""
        self.positions.append(position)
        self.weights.append(weight)

    def stand_ins(self, optimizer: Optimizer) -> list[Tensor]:
        """Empty tensors like those that ``inputs`` gives. Call it in a fake mode."""
        size = len(self.rule.numbers(optimizer.param_groups[self.group], 0)) + 1
        numbers = torch.empty(size, dtype=torch.float64, device=self.weights[0].device)
        return [numbers, *(_like(weight) for weight in self.weights for _ in self.rule.state)]

    def change_in(self, optimizer: Optimizer) -> str:
        """What keeps the graph from stepping these weights now, or nothing."""
        if self.rule.of(optimizer.param_groups[self.group]) != self.rule:
            return "other options"
        found = self._state(optimizer)
        steps = found[: len(self.weights)] if "step" in self._keys else []
        unmoved = len(found) == len(self._seen) and not any(map(operator.is_not, found, self._seen))
        if unmoved and self._count and optim.versions(steps) == self._versions:
            return ""
        states = [optimizer.state.get(weight, {}) for weight in self.weights]
        for weight, state in zip(self.weights, states, strict=True):
            kept = [state.get(key) for key in self._keys]
            if any(each is not None for each in kept) and not self._suits(weight, state):
                return "state of another kind or layout than its parameter"
        if len(counts := {_count(self.rule, state) for state in states}) > 1:
            return "parameters whose counts of steps have come apart"
        self._seen, self._count = found, counts.pop()
        self._versions = optim.versions(steps) if self._count else []
        return ""

    def inputs(self, optimizer: Optimizer) -> list[Tensor]:
        """The numbers, and then each weight's state. ``change_in`` has just accepted it."""
        group, size = optimizer.param_groups[self.group], len(self.weights)
        if not self._count:
            self._start(optimizer, group)
        wanted = [*map(float, self.rule.numbers(group, self._count)), self._count]
        if self._numbers is None:
            device = self.weights[0].device
            self._numbers = torch.empty(len(wanted), dtype=torch.float64, device=device)
        held, self._held = self._held or [None] * len(wanted), []
        for i, number in enumerate(wanted):
            if number != held[i]:
                self._numbers[i].fill_(number)  # Unlike a copy, this never waits for the device.
        self._wanted = wanted
        state = self._seen[size:] if "step" in self._keys else self._seen
        return [self._numbers, *(each for i in range(size) for each in state[i::size])]

    def count_step(self) -> None:
        """Add one to each count, as the graph has to its own."""
        self._count += 1
        self._held = [*self._wanted[:-1], self._count]
        if "step" in self._keys:
            steps = self._seen[: len(self.weights)]
            optim.add_one(steps)
            self._versions = optim.versions(steps)

    def _state(self, optimizer: Optimizer) -> list[Any]:
        states = [optimizer.state.get(weight, _EMPTY) for weight in self.weights]
        return [state.get(key) for key in self._keys for state in states]

    def _suits(self, weight: Tensor, state: dict[str, Any]) -> bool:
        counted = "step" not in self._keys or torch.is_tensor(state.get("step"))
        return counted and all(
            type(each) is Tensor
            and (each.shape, each.stride()) == (weight.shape, weight.stride())
            and (each.dtype, each.device) == (weight.dtype, weight.device)
            for each in map(state.get, self.rule.state)
        )

    def _start(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """Make the state that torch makes in a first step."""
        for weight in self.weights if self._keys else ():
            state = optimizer.state[weight]
            if "step" in self._keys and "step" not in state:
                state["step"] = optim.first_count(weight, group)
            for key in self.rule.state:
                if state.get(key) is None:
                    state[key] = _like(weight).zero_()
        self._seen = self._state(optimizer)


_EMPTY: dict[str, Any] = {}


def _count(rule: Rule, state: dict[str, Any]) -> float:
    """SGD keeps no count. It asks only whether it has a momentum yet."""
    if isinstance(rule, Adam):
        return float(state.get("step", 0))
    return float(not rule.state or state.get("momentum_buffer") is not None)


def _like(weight: Tensor) -> Tensor:
    shape, strides = weight.shape, weight.stride()
    return torch.empty_strided(shape, strides, dtype=weight.dtype, device=weight.device)
