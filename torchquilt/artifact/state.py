"""Run a model, and then put its tensors, its arguments and the random state back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import random
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from torchquilt._compat.fields import version_of
from torchquilt.artifact.pickles import global_names

_MAX_DEPTH = 64


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Undo the block's draws from the generators of torch, NumPy and Python."""
    import numpy

    python, arrays = random.getstate(), numpy.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        numpy.random.set_state(arrays)


class State:
    """All that is in ``arguments``, and the tensors and numbers of ``model``, as they are now.

    The model's other attributes are left out, since those are what a first call sets up.
    Parameters are copied only if ``parameters`` says that they may be written to.
    """

    def __init__(self, model: Any, arguments: Any, *, parameters: bool) -> None:
        own = list(_reachable(model))
        given = list(_reachable(arguments, set(map(id, own))))
        #: Everything that the two lead to, the nearest first.
        self.objects = [*own, *given]
        self._containers = [(each, each.copy()) for each in given if isinstance(each, dict | list)]
        self._bindings = [
            (each, key, value)
            for each in own
            if isinstance(each, dict)
            for key, value in each.items()
            if isinstance(value, torch.Tensor) or type(value) in (int, float)
        ]
        self._generators = [
            (each, each.get_state()) for each in self.objects if isinstance(each, torch.Generator)
        ]
        tensors = [
            each
            for each in self.objects
            if isinstance(each, torch.Tensor)
            and (parameters or not isinstance(each, torch.nn.Parameter))
        ]
        self._gradients = [(each, each.grad) for each in tensors if each.is_leaf]
        self._values = [_Values(each) for each in tensors if _has_values(each)]

    def written(self) -> list[torch.Tensor]:
        """The tensors whose values have changed."""
        return [each.tensor for each in self._values if each.differ()]

    def restore(self) -> bool:
        """Put back what has changed. Returns whether anything had, generators aside."""
        changed = False
        for container, contents in self._containers:
            if _ids(container) != _ids(contents):
                changed = True
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(contents)
        for members, key, value in self._bindings:
            if members.get(key) is not value:
                changed, members[key] = True, value
        for generator, state in self._generators:
            generator.set_state(state)
        for tensor, gradient in self._gradients:
            if tensor.is_leaf and tensor.grad is not gradient:
                changed, tensor.grad = True, gradient
        for each in self._values:
            if each.differ():
                changed = True
                each.put_back()
        return changed


@contextlib.contextmanager
def state_kept(model: Any, arguments: Any, *, parameters: bool) -> Iterator[State]:
    """Undo what the block does to that ``State``."""
    state = State(model, arguments, parameters=parameters)
    try:
        yield state
    finally:
        state.restore()


class _Values:
    """A copy of a tensor. A weight's is kept on the host, since a GPU may have no room for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        is_weight = type(tensor) is torch.nn.Parameter
        self._copy = tensor.detach().to("cpu", copy=True) if is_weight else tensor.detach().clone()
        # A subclass, such as a quantised weight, may have no way to compare its values.
        self._is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        self._version = _version_of(tensor)

    def differ(self) -> bool:
        if not self._is_plain:
            return _version_of(self.tensor) != self._version
        return not torch.equal(self.tensor.detach(), self._copy.to(self.tensor.device))

    def put_back(self) -> None:
        with torch.inference_mode(self.tensor.is_inference()), torch.no_grad():
            if self.tensor.shape == self._copy.shape:
                self.tensor.data.copy_(self._copy)
            else:  # an observer of quantisation resizes its buffers
                self.tensor.data = self._copy.to(self.tensor.device, copy=True)
        # Whoever has seen the write must see this one. Others, such as a backward, need not.
        if _version_of(self.tensor) != self._version:
            torch.autograd.graph.increment_version(self.tensor)
            self._version = _version_of(self.tensor)


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _has_values(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested


def _ids(container: dict[Any, Any] | list[Any]) -> list[int]:
    items = [*container, *container.values()] if isinstance(container, dict) else container
    return list(map(id, items))


def _reachable(root: Any, outside: Container[int] = ()) -> Iterator[Any]:
    """``root``, and what its attributes, items, closure and globals lead to."""
    level, seen = [root], {id(root)}
    for _ in range(_MAX_DEPTH):
        yield from level
        inner = {id(each): each for value in level for each in _inside(value)}
        level = [each for key, each in inner.items() if key not in seen and key not in outside]
        seen.update(inner)


def _inside(value: Any) -> Iterable[Any]:
    match value:
        case torch.Tensor() | types.ModuleType() | type() | logging.Logger():
            return ()
        case dict():
            return [*value.values(), getattr(value, "__dict__", None)]
        case list() | tuple() | set():
            return value
        case types.MethodType():
            return value.__self__, value.__func__
        case functools.partial():
            return value.func, value.args, value.keywords
        case types.FunctionType():
            cells = [c.cell_contents for c in value.__closure__ or () if c != types.CellType()]
            read = map(value.__globals__.get, global_names(value.__code__))
            # Other libraries' functions lead to everything in the process.
            own = [
                v for v in read if getattr(v, "__globals__", value.__globals__) is value.__globals__
            ]
            return [*cells, *own, value.__defaults__, value.__kwdefaults__]
        case torch.nn.Module():
            return vars(value), inspect.getattr_static(type(value), "forward", None)
    return [getattr(value, "__dict__", None)]
