"""The class of a compiled object: for a module, ours and the model's at once."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt._compat.lock import is_compiling_here
from torchquilt.front.bounds import bounded_members
from torchquilt.front.methods import method_members
from torchquilt.front.tracer import Tracer

#: What a compiled module has of ours that a model might have too.
SHARED_NAMES = (
    *("original", "pipeline", "regions", "stats", "explain", "save"),
    *("guard_check", "disable_guard_check", "source_info", "_dispatcher", "_scope"),
)
_set_class = vars(object)["__class__"].__set__


def is_asked_by_model(compiled: Any) -> bool:
    """For a descriptor's ``__get__``: whether it is a method of the model that wants to know."""
    asker = sys._getframe(2)
    code = asker.f_code
    return (
        "self" in (*code.co_varnames[:1], *code.co_cellvars, *code.co_freevars)
        and not asker.f_globals.get("__name__", "").startswith("torchquilt.")
        and asker.f_locals.get("self") is compiled
    )


class _SharedMethod:
    """One of our members. The model's own methods get the model's of that name."""

    def __init__(self, name: str, ours: Any) -> None:
        self._name, self._ours = name, ours

    def __get__(self, compiled: Any, owner: type) -> Any:
        if compiled is not None and is_asked_by_model(compiled):
            return getattr(compiled._quilt_dispatcher.tracer.model, self._name)
        return self._ours.__get__(compiled, owner)


class _SharedProperty(_SharedMethod):
    """Ours are read-only, so whoever sets one means the model's."""

    def __set__(self, compiled: Any, value: Any) -> None:
        setattr(compiled._quilt_dispatcher.tracer.model, self._name, value)

    def __delete__(self, compiled: Any) -> None:
        delattr(compiled._quilt_dispatcher.tracer.model, self._name)


def class_for(tracer: Tracer, base: type) -> Any:
    """The subclass of ``base``, which is ``Compiled``, for ``tracer``'s module."""
    cls = type(tracer.model)

    def follow(self: Any) -> type:
        """Parametrising a module gives it a new class. The two objects change together."""
        now = type(self._quilt_dispatcher.tracer.model)
        if now is not cls:
            _set_class(self, class_for(self._quilt_dispatcher.tracer, base))
        # Dynamo looks members up in this class, so it must be told the true one.
        return type(self) if is_compiling_here() else now

    def change(self: Any, new: type) -> None:
        if issubclass(new, base):
            _set_class(self, new)
        else:
            self._quilt_dispatcher.tracer.model.__class__ = new
            follow(self)

    def __getattr__(self: Any, name: str) -> Any:
        if name != "_quilt_dispatcher" and type(self._quilt_dispatcher.tracer.model) is not cls:
            return getattr(self._quilt_dispatcher.tracer.model, name)
        return cls.__getattr__(self, name)

    methods = method_members(tracer.model, tracer.methods)
    methods |= bounded_members(cls, tracer.backend.scope)
    members: dict[str, Any] = {
        **{name: method for name, method in methods.items() if name not in vars(base)},
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": base.__doc__,
        # Code such as ``type(self)(...)`` wants a new plain model.
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__class__": property(follow, change),
        "__getattr__": __getattr__,
        # Python lists the members of ``__class__``, so Tab would complete none of ours.
        "__dir__": lambda self: [*cls.__dir__(self), *SHARED_NAMES],  # type: ignore[call-arg]
    }
    for name in SHARED_NAMES:
        ours = vars(base)[name]
        members[name] = (_SharedProperty if type(ours) is property else _SharedMethod)(name, ours)
    # These count frames, so Dynamo must not put frames of its own between them.
    dynamo.skip_code(_SharedMethod.__get__.__code__)
    dynamo.skip_code(is_asked_by_model.__code__)
    bases = (base,) if cls is torch.nn.Module else (base, cls)
    return types.new_class(cls.__name__, bases, exec_body=lambda space: space.update(members))


def class_for_functions(base: type) -> Any:
    """The class of every compiled function. It has all that ``base`` has, but is not its subclass.

    A module files a module away as a child, where a method of the same name would hide it, and
    ``model.forward = tq.compile(model.forward)`` would do nothing. So a compiled function is a
    ``base`` to everyone except the module whose method it replaces.
    """

    def apparent_class(self: Any) -> type:
        asker = sys._getframe(1)
        if asker.f_code is torch.nn.Module.__setattr__.__code__:
            given = asker.f_locals
            if given["value"] is self and hasattr(type(given["self"]), given["name"]):
                return type(self)
        # Dynamo must be told the true class. Module's own code needs this one, for super().
        is_modules = asker.f_globals is vars(torch.nn.modules.module)
        return type(self) if not is_modules and is_compiling_here() else base

    def bind(self: Any, instance: Any, owner: type | None = None) -> Any:
        """As a function does, so that ``tq.compile`` can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    members = {**vars(torch.nn.Module), **vars(base)}
    slots = (*members["__slots__"], "__dict__", "__weakref__")
    members = {name: member for name, member in members.items() if name not in slots}
    own = {"__slots__": slots, "__class__": property(apparent_class), "__get__": bind}
    return type("CompiledFunction", (), members | own)
