"""The class of a compiled module: ours and the model's at once, and the model's to its own code."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt._compat.lock import is_compiling_here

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


def class_for(cls: type, base: type) -> Any:
    """The subclass of ``base``, which is ``Compiled``, for a model of class ``cls``."""

    def follow(self: Any) -> type:
        """Parametrising a module gives it a new class. The two objects change together."""
        now = type(self._quilt_dispatcher.tracer.model)
        if now is not cls:
            _set_class(self, class_for(now, base))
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
        return cls.__getattr__(self, name)  # type: ignore[attr-defined]

    members: dict[str, Any] = {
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
