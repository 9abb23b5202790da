"""A compiled module's other methods: compile those that were named, and notice those that were not.

A method that calls submodules directly never reaches the compiled ``forward``.
"""

import functools
import inspect
import itertools
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.front.dispatch import Dispatcher

#: A method that has called no submodule after this many calls and returns is left alone.
_PATIENCE = 20_000


def checked_names(model: Any, methods: Iterable[str] | str, ours: Collection[str]) -> list[str]:
    """The names in the user's ``methods=``, but for ``forward``, which is compiled anyway."""
    given = (
        list(methods) if isinstance(methods, Iterable) and type(methods) is not str else [methods]
    )
    if given and not isinstance(model, torch.nn.Module):
        raise QuiltError("methods= needs a torch.nn.Module. Give tq.compile the method itself.")
    names, cls = [], type(model)
    for name in given:
        if not isinstance(name, str):
            raise QuiltError(f'methods= takes names, such as ["encode"], not {name!r:.80}.')
        if name in ("forward", "__call__") or name in names:
            continue
        is_method = inspect.isfunction(inspect.getattr_static(cls, name, None))
        if not is_method and not hasattr(model, name):
            raise QuiltError(f"methods= names {name!r}, but {cls.__name__} has no such method.")
        if not is_method or name in vars(model) or name in ours or name.startswith("__"):
            raise QuiltError(
                f"methods= cannot compile {name!r}: it takes ordinary methods of {cls.__name__}, "
                f"with names that a compiled model leaves free. Use tq.compile(model.{name})."
            )
        names.append(name)
    return names


def method_members(model: torch.nn.Module, compiled: Collection[str]) -> dict[str, Any]:
    """What the class of a compiled ``model`` has in place of its methods."""
    cls, children = type(model), {name for name, _ in model.named_children()}
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    watched = {
        name: _watched(cls, name)
        for name, member in members.items()
        if inspect.isfunction(member)
        and not (name.startswith("__") or hasattr(torch.nn.Module, name))
        and not children.isdisjoint(_names_in(getattr(inspect.unwrap(member), "__code__", None)))
    }
    return watched | {name: _compiled(cls, name) for name in compiled if hasattr(cls, name)}


def _names_in(code: object) -> Iterator[str]:
    if isinstance(code, types.CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)


def _compiled(cls: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._quilt_dispatcher
        # A forward that was set on the compiled object is unknown to the original.
        owner = dispatcher.tracer.model if self._quilt_forward is None else self
        if torch.compiler.is_dynamo_compiling():
            return getattr(cls, name)(owner, *args, **kwargs)
        return dispatcher.method(name, types.MethodType(getattr(cls, name), owner), args, kwargs)

    return method


def _watched(cls: type, name: str) -> Callable[..., Any]:
    """The method, which on its first call sees whether it runs layers and nothing compiled."""

    @functools.wraps(getattr(cls, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _can_watch(self, name, method):
            return getattr(cls, name)(self, *args, **kwargs)
        delattr(type(self), name)
        tracer = self._quilt_dispatcher.tracer
        history = tracer.backend.scope.history
        calls, layers = history.call, _watch_for_a_layer(tracer.model)
        try:
            result = getattr(cls, name)(self, *args, **kwargs)
        finally:
            if getattr(sys.getprofile(), "__globals__", None) is globals():
                sys.setprofile(None)
        if layers and history.call == calls:
            warnings.warn(
                f"{cls.__name__}.{name} runs {layers[0]} without going through forward, so none of "
                f"its work is compiled. Pass methods=[{name!r}] to tq.compile.",
                QuiltWarning,
                stacklevel=2,
            )
        return result

    return method


def _can_watch(compiled: Any, name: str, method: Callable[..., Any]) -> bool:
    return vars(type(compiled)).get(name) is method and sys.getprofile() is None


def _watch_for_a_layer(model: torch.nn.Module) -> list[str]:
    """A list that gets the path of the first layer with weights that this thread runs eagerly.

    A hook on the layers would change what the guards read, so Python's profiler looks instead.
    """
    paths = {
        id(module): path
        for path, module in model.named_modules()
        if path and next(module.parameters(recurse=False), None) is not None
    }
    found: list[str] = []
    events = itertools.count()

    def look(frame: types.FrameType, event: str, _: object) -> None:
        code = frame.f_code
        is_forward = event == "call" and code.co_name == "forward"
        if is_forward and (path := paths.get(id(frame.f_locals.get("self")))):
            found.append(path)
        if found or code is Dispatcher.__call__.__code__ or next(events) > _PATIENCE:
            sys.setprofile(None)

    dynamo.skip_code(look.__code__)
    sys.setprofile(look)
    return found
