"""What a pass is."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, SupportsIndex

from torchquilt.regions.display import Displayed
from torchquilt.regions.program import Program
from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit.naming import call_code, code_of
from torchquilt.transforms.toolkit.pickling import holds_ops, reduced


class Stage(enum.IntEnum):
    """When a pass runs. Within a stage, passes run in the order listed."""

    #: On the torch-level graph, before autograd, so a replaced op gets its own gradient.
    REWRITE = 1
    #: On each ATen graph, to cut it into regions.
    PARTITION = 2
    #: To give regions their callables.
    COMPILE = 3
    #: To put something around the callables: capture, timing, checks.
    WRAP = 4

    def as_code(self) -> str:
        """The stage as a user would write it."""
        return f"Stage.{self.name}"


class _ClassName:
    """Reads as the class's name. Unlike a property, it lets a pass have an option ``name``."""

    def __get__(self, instance: object, owner: type) -> str:
        if instance is None:
            raise AttributeError("name")  # or a dataclass would take it for a default
        return owner.__name__


class Transform(Displayed, ABC):
    """A pass. Subclass it as a frozen dataclass whose fields are its options.

    Attributes:
        stage: when it runs.
        runs_after, runs_before: passes, as classes or names, that it must follow or precede
            if they are listed too.
        requires: passes that must be listed, and before it.
        name: what reports and errors call it.
    """

    stage: ClassVar[Stage]
    runs_after: ClassVar[Sequence[type | str]] = ()
    runs_before: ClassVar[Sequence[type | str]] = ()
    requires: ClassVar[Sequence[type | str]] = ()
    name = _ClassName()

    @abstractmethod
    def apply(self, program: Program) -> Program:
        """Change ``program``, and return it."""

    def cut(self, program: Program) -> None:
        """Make the cuts that a COMPILE or WRAP pass will need. Runs before any compiler."""

    def dynamic_dims(self) -> Mapping[str, Sequence[int]]:
        """Dimensions that ``tq.compile`` should trace as dynamic, by the argument's name."""
        return {}

    def enclose(self, traced: Program, run: Callable[..., Any]) -> Callable[..., Any]:
        """Put something around a whole graph, outside autograd.

        ``run`` takes a value for each of ``traced.placeholders`` and returns its results.
        """
        return run

    def check_call(self, scope: Scope) -> None:
        """Look over all the graphs so far, after a call that traced something. Does nothing here.

        One call may trace many graphs, so this is where a pass can tell that it never applied.
        """

    def options(self) -> dict[str, Any]:
        """The values from which ``from_options`` builds an equal pass.

        They are a dataclass's fields, or the attributes named like the constructor's parameters.
        """
        if _is_dataclass(type(self)):
            fields = dataclasses.fields(self)  # type: ignore[arg-type]
            return {field.name: getattr(self, field.name) for field in fields if field.init}
        options = {}
        for name, parameter in inspect.signature(type(self)).parameters.items():
            kept = [each for each in (name, f"_{name}") if _holds(self, each)]
            if kept and parameter.kind is parameter.VAR_KEYWORD:
                options.update(getattr(self, kept[0]))
            elif kept:
                options[name] = getattr(self, kept[0])
        return options

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """The pass that has these ``options()``."""
        args, kwargs = _arguments(cls, options)
        return cls(*args, **kwargs)

    def as_code(self) -> str:
        """The call that builds this pass, without the options that have their defaults."""
        args, kwargs = _arguments(type(self), options_of(self))
        defaults = {
            name: _setting(parameter.default)
            for name, parameter in inspect.signature(type(self)).parameters.items()
        }
        for field in getattr(self, "__dataclass_fields__", {}).values():
            if field.default_factory is not dataclasses.MISSING:
                defaults[field.name] = _setting(field.default_factory())
        given = {k: v for k, v in kwargs.items() if _setting(v) != defaults.get(k)}
        return call_code(type(self).__name__, args, given)

    def author(self) -> Any:
        """The class or function that holds this pass's code, which errors point at."""
        return type(self)

    def __repr__(self) -> str:
        return self.as_code()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        is_plain = _is_dataclass(type(self)) and callable(self.options)
        if is_plain and holds_ops(self.options()):
            return reduced(self)
        return super().__reduce_ex__(protocol)


def options_of(transform: Transform) -> dict[str, Any]:
    """``transform.options()``, even if one of its options is called ``options``."""
    return transform.options() if callable(transform.options) else Transform.options(transform)


def _holds(transform: Transform, name: str) -> bool:
    return name in vars(transform) or isinstance(getattr(type(transform), name, None), property)


def lost_options(transform: Transform) -> list[str]:
    """The constructor's parameters whose values ``options()`` could not find again."""
    cls, found = type(transform), options_of(transform)
    if cls.options is not Transform.options or _is_dataclass(cls):
        return []
    parameters = inspect.signature(cls).parameters
    return [
        name
        for name, each in parameters.items()
        if name not in found
        and not (
            each.kind is each.VAR_KEYWORD
            and (_holds(transform, name) or _holds(transform, f"_{name}"))
        )
    ]


def _setting(value: Any) -> str:
    return code_of(list(value) if type(value) is tuple else value)


def _is_dataclass(cls: type) -> bool:
    """Whether the class that defines the constructor is one, so that its fields say it all."""
    maker = next(base for base in cls.__mro__ if "__init__" in vars(base))
    return "__dataclass_fields__" in vars(maker)


def _arguments(cls: type, options: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Spread the option that stands for ``*args``, if there is one."""
    kwargs = dict(options)
    before: list[str] = []
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL and name in kwargs:
            spread = kwargs.pop(name)
            spread = spread if isinstance(spread, tuple | list) else [spread]
            return (*(kwargs.pop(each) for each in before if each in kwargs), *spread), kwargs
        before.append(name)
    return (), kwargs
