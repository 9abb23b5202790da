"""Run a model, and then put its tensors, its arguments and the random state back."""

from __future__ import annotations

import contextlib
import functools
import logging
import random
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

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


@contextlib.contextmanager
def state_kept(model: Any, arguments: Any, *, parameters: bool) -> Iterator[None]:
    """Undo what the block does to ``arguments``, and to the tensors and numbers of ``model``.

    The model's other attributes stay as the block leaves them, since those are what a first call
    sets up. Parameters are copied only if ``parameters`` says that they may be written to.
    """
    own = list(_reachable(model))
    given = list(_reachable(arguments, set(map(id, own))))
    containers = [(each, each.copy()) for each in given if isinstance(each, dict | list)]
    bindings = [
        (each, key, value)
        for each in own
        if isinstance(each, dict)
        for key, value in each.items()
        if isinstance(value, torch.Tensor) or type(value) in (int, float)
    ]
    generators = [(g, g.get_state()) for g in (*own, *given) if isinstance(g, torch.Generator)]
    tensors = [
        (each, each.grad if each.is_leaf else None, each.detach().clone())
        for each in (*own, *given)
        if isinstance(each, torch.Tensor)
        and (parameters or not isinstance(each, torch.nn.Parameter))
    ]
    try:
        yield
    finally:
        for container, contents in containers:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(
                contents
            )
        for members, key, value in bindings:
            members[key] = value
        for generator, state in generators:
            generator.set_state(state)
        for tensor, gradient, values in tensors:
            _put_back(tensor, gradient, values)


def _put_back(tensor: torch.Tensor, gradient: torch.Tensor | None, values: torch.Tensor) -> None:
    if tensor.is_leaf and tensor.grad is not gradient:
        tensor.grad = gradient
    if tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)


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
            return vars(value), type(value).forward
    return [getattr(value, "__dict__", None)]
