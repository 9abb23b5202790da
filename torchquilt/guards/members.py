"""What a class and its bases define under a name."""

import functools
import types
from typing import Any

import torch

#: The flag of a class that is not built into the interpreter.
HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


def is_changeable(cls: type) -> bool:
    """Whether attributes can be set on ``cls``."""
    return cls.__flags__ & (HEAP_TYPE | _IMMUTABLE_TYPE) == HEAP_TYPE


def changeable_classes(cls: type) -> list[type]:
    """``cls`` and its bases, but for ``nn.Module``, which torch patches whenever it traces."""
    return [each for each in cls.__mro__ if is_changeable(each) and each is not torch.nn.Module]


def code_of(member: Any) -> types.CodeType | None:
    """The code that runs for a method or a property; None for any other member."""
    kind = type(member)
    if kind in (staticmethod, classmethod):
        member = member.__func__
    elif issubclass(kind, property):
        member = member.fget
    elif kind is functools.cached_property:
        member = member.func
    return member.__code__ if type(member) is types.FunctionType else None


def definitions(cls: type, name: str) -> list[types.CodeType | None]:
    """The code of each definition of ``name``, in the order in which ``super()`` finds them."""
    return [code_of(vars(each)[name]) for each in changeable_classes(cls) if name in vars(each)]


def changed_member(cls: type, expected: list[tuple[str, list[Any]]]) -> str | None:
    """The first name that is defined otherwise. An expected None stands for any definition."""
    members = list(map(vars, changeable_classes(cls)))
    for name, wanted in expected:
        found = [each[name] for each in members if name in each]
        if len(found) != len(wanted) or not all(
            code is None or code.matches(code_of(member))
            for member, code in zip(found, wanted, strict=True)
        ):
            return name
    return None
