"""One call and its backward, made again and again from the same state."""

import contextlib
import dataclasses
import logging
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt._compat import core
from torchquilt.artifact.state import State, random_state_kept, state_kept
from torchquilt.errors import QuiltError
from torchquilt.measuring.timeline import Timeline

#: The rows that have the time of a call, and of its backward, while no other row does.
FORWARD, BACKWARD = "overhead", "backward overhead"
_NOT_DATA = (torch.nn.Module, type, types.ModuleType, types.FunctionType, logging.Logger)


class Outcome(NamedTuple):
    """What a call gave."""

    result: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    #: One for each of ``Call.leaves``; empty if there was no backward.
    gradients: tuple[Tensor | None, ...]


class Call:
    """Arguments, and the state of all that they and a model lead to. ``repeatable`` makes one."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # An argument that has a history gets a new one, so that no backward runs into the user's.
        given = (each for each in core.pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each))
        self._cut = {id(each): each.detach().requires_grad_() for each in given if each.grad_fn}
        self._arguments = args, kwargs
        #: The arguments, with a leaf in place of each tensor that has a history.
        self.arguments = self._with(self._cut)
        try:
            self._between_calls = State(model, self.arguments, parameters=False)
        except ValueError as error:
            raise _lazy() from error
        tensors = [each for each in self._between_calls.objects if isinstance(each, Tensor)]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise _lazy()
        self.tensors = tensors
        self.leaves = [each for each in tensors if each.is_leaf and each.requires_grad]
        self._keeps_graph = any(each.grad_fn for each in tensors)
        self._tangents: dict[tuple[Any, ...], Tensor] = {}
        self._calls_without_change = 0
        gpus = (each.device for each in tensors if each.is_cuda)
        self.timeline = Timeline(next(gpus, torch.device("cpu")))

    def run(self, function: Callable[..., Any], *, backward: bool = True) -> Outcome:
        """Make the call, and differentiate its result. No ``.grad`` is touched."""
        args, kwargs = self._with({key: _with_history(leaf) for key, leaf in self._cut.items()})
        self.timeline.give(FORWARD)
        result = function(*args, **kwargs)
        self.timeline.give(None)
        gradients = self._differentiate(result) if backward and torch.is_grad_enabled() else ()
        return Outcome(result, (args, kwargs), gradients)

    def timed(self, function: Callable[..., Any]) -> dict[str, float]:
        """The seconds of each row in one more call. What the call changes is put back."""
        self.timeline.take()
        self.run(function)
        seconds = self.timeline.take()
        self.undo()
        return seconds

    def undo(self) -> None:
        """Put back the arguments, and the model's buffers and counters."""
        # Looking for changes cools the caches, which would make a short call seem slower.
        if self._calls_without_change < 3:
            changed = self._between_calls.restore()
            self._calls_without_change = 0 if changed else self._calls_without_change + 1

    def _with(self, tensors: Mapping[int, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not tensors:
            return self._arguments
        args, kwargs = core.pytree.tree_map(lambda x: tensors.get(id(x), x), self._arguments)
        return args, kwargs

    def _differentiate(self, result: Any) -> tuple[Tensor | None, ...]:
        """As a user would: from the loss, if the result has one, or else from all its tensors."""
        values = (value for _, value in values_in("", result) if isinstance(value, Tensor))
        outputs = [each for each in values if each.grad_fn]
        outputs = [each for each in outputs if not each.dim()] or outputs
        if not outputs or not self.leaves:
            return ()
        tangents = [self._tangent(*each) for each in enumerate(outputs)]
        self.timeline.give(BACKWARD)
        gradients = torch.autograd.grad(
            outputs, self.leaves, tangents, retain_graph=self._keeps_graph, allow_unused=True
        )
        self.timeline.give(None)
        return gradients

    def _tangent(self, index: int, output: Tensor) -> Tensor:
        """Random, because the plain sum of a softmax or a norm has no gradient to get wrong."""
        key = index, output.shape, output.dtype, output.device
        if key not in self._tangents:
            generator = torch.Generator().manual_seed(index)
            values = torch.rand(output.shape, generator=generator, device="cpu")
            self._tangents[key] = values.to(output.device, output.dtype)
        return self._tangents[key]


@contextlib.contextmanager
def repeatable(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Call, State]]:
    """A call, and the whole state as it is now. That and the random state are put back after."""
    call = Call(model, args, kwargs)
    gradients = [each.grad for each in call.leaves]
    everything = model, call.arguments, gradients
    with random_state_kept(), state_kept(None, everything, parameters=True) as state:
        yield call, state


def values_in(path: str, value: Any, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in containers and objects, each with its path."""
    inner: list[tuple[str, Any]] = []
    if value is None or isinstance(value, Tensor | int | float | complex | str):
        yield path, value
    elif id(value) in outer or isinstance(value, _NOT_DATA):
        return
    elif isinstance(value, Mapping):
        inner = [(f"{path}[{key!r}]", each) for key, each in value.items()]
    elif isinstance(value, list | tuple):
        inner = [(f"{path}[{index}]", each) for index, each in enumerate(value)]
    elif dataclasses.is_dataclass(value):
        inner = [(f"{path}.{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    else:
        inner = [(f"{path}.{name}", each) for name, each in getattr(value, "__dict__", {}).items()]
    for name, each in inner:
        yield from values_in(name, each, (*outer, id(value)))


def _with_history(leaf: Tensor) -> Tensor:
    """A copy that the model may write to, as it may to the argument that this stands for."""
    with torch.inference_mode(False), torch.enable_grad():
        return leaf.clone()


def _lazy() -> QuiltError:
    return QuiltError("The model has lazy weights, which a call would make. Call it once first.")
