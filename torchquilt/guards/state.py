"""The rule of equality: whether one object can stand in for another that was traced.

Dynamo's guards cannot say, since it reads much with no guard. So everything that the traced object
leads to is compared, aliases included. Only what the trace is known not to have read is left out.
"""

import collections
import contextlib
import enum
import functools
import numbers
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torchquilt.guards.guard import describe
from torchquilt.guards.members import HEAP_TYPE

_PLAIN = (
    *(types.NoneType, types.EllipsisType, str, bytes, range, numbers.Number),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_SEQUENCES = (list, tuple, collections.deque)
#: The classes written in C whose whole state ``parts_of`` shows.
_OPEN = {
    *(object, dict, collections.OrderedDict, collections.defaultdict, set, frozenset, slice),
    *(*_SEQUENCES, torch.Size, types.SimpleNamespace, types.MappingProxyType, weakref.ref),
    *(types.FunctionType, types.MethodType, functools.partial),
}
_FIELDS: dict[Any, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__name__"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    collections.defaultdict: ("default_factory",),
}
_REGISTRIES = ("_modules", "_buffers", "_parameters")
#: A module's hooks, and the tables that hold their options.
_HOOKS = {
    "_forward_pre_hooks": ("_forward_pre_hooks_with_kwargs",),
    "_forward_hooks": ("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    "_backward_pre_hooks": (),
    "_backward_hooks": (),
}
HOOK_STEPS = frozenset(f".{name}" for name in _HOOKS)
#: Stands for an attribute or a key that is not there.
ABSENT: Any = type("Absent", (), {})()


class Itself:
    """A fact that only one object satisfies."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return describe(self.value)


class Place(NamedTuple):
    """One value in a state: the step to it from the place ``parent``, and what was found there."""

    parent: int
    step: str
    #: Whether it was read in full, so that its keys and their order are part of ``fact``.
    whole: bool
    fact: Any


class Reader(Protocol):
    """What is known of a trace's reading."""

    def parts(self, value: Any) -> dict[str, Any]:
        """``parts_of(value)``, with keys named as this reader needs them."""

    def steps(self, value: Any, parts: dict[str, Any]) -> Iterable[str] | None:
        """The steps that may have been taken from ``value``; None if any may have."""

    def fact(self, value: Any, keys: Collection[str] | None) -> Any:
        """What must be true of a value that stands in for ``value``, apart from its parts."""


def record(root: Any, reader: Reader) -> tuple[list[Place], list[Any]]:
    """The state of ``root`` as far as it may have been read, and the value at each place."""
    places: list[Place] = []
    queue: list[tuple[int, str, Any]] = [(-1, "", root)]
    first: dict[int, int] = {}
    for index, (parent, step, value) in enumerate(queue):
        if has_identity(value) and first.setdefault(id(value), index) != index:
            places.append(Place(parent, step, False, first[id(value)]))
            continue
        parts = reader.parts(value)
        steps = reader.steps(value, parts)
        fact = reader.fact(value, parts if steps is None else None)
        places.append(Place(parent, step, steps is None, fact))
        queue += [
            (index, each, parts.get(each, ABSENT)) for each in (parts if steps is None else steps)
        ]
    return places, [value for _, _, value in queue]


class Difference(NamedTuple):
    """Where a value differs from a recorded state."""

    place: int
    value: Any
    sentence: str


def differences(
    places: Sequence[Place], root: Any, reader: Reader, values: list[Any]
) -> Iterator[Difference]:
    """The places where ``root`` differs, but none below them. ``values`` gets what is at each."""
    parts: dict[int, dict[str, Any]] = {-1: {"": root}}
    first: dict[int, int] = {}
    for index, (parent, step, whole, expected) in enumerate(places):
        values.append(value := parts.get(parent, {}).get(step, ABSENT))
        if parent not in parts:
            continue
        found: Any = first.setdefault(id(value), index) if has_identity(value) else index
        if found == index:
            parts[index] = reader.parts(value)
            found = reader.fact(value, parts[index] if whole else None)
        if found != expected:
            parts.pop(index, None)
            now, was = _told(found, places), _told(expected, places)
            told = f"is another {now.removeprefix('a ')}" if now == was else f"is {now}, not {was}"
            yield Difference(index, value, f"{path_of(places, index) or 'own state'} {told}")


def path_of(places: Sequence[Place], index: int) -> str:
    """The way to a place, as a user would write it."""
    steps = []
    while index >= 0:
        steps.append(places[index].step)
        index = places[index].parent
    return "".join(reversed(steps)).removeprefix(".")


def _told(fact: Any, places: Sequence[Place]) -> str:
    if isinstance(fact, int):
        return f"the same object as {path_of(places, fact) or 'itself'}"
    text = str(fact[0] if isinstance(fact, tuple) else fact)
    return text if len(text) <= 200 else f"{text[:197]}..."


def is_plain(value: Any) -> bool:
    """Whether ``value`` is a constant that its type and ``repr`` say all about."""
    cls: Any = type(value)
    return _is_plain_class(cls)


@functools.lru_cache(maxsize=1024)
def _is_plain_class(cls: Any) -> bool:
    return issubclass(cls, _PLAIN) and not issubclass(cls, enum.Enum)


def has_identity(value: Any) -> bool:
    """Whether it matters that two places hold this one object, and not equal ones."""
    return is_open(value) and not isinstance(value, tuple | frozenset | slice | types.MethodType)


def is_open(value: Any) -> bool:
    """Whether all of the state of ``value`` is in its parts."""
    cls: Any = type(value)
    return value is not ABSENT and not _is_plain_class(cls) and _is_open_class(cls)


@functools.lru_cache(maxsize=1024)
def _is_open_class(cls: Any) -> bool:
    def is_python(base: type) -> bool:
        native = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        return bool(base.__flags__ & HEAP_TYPE) and not native

    if issubclass(cls, torch.Tensor):
        return True
    return not issubclass(cls, enum.Enum) and all(b in _OPEN or is_python(b) for b in cls.__mro__)


def outline_of(value: Any, keys: Collection[str] | None) -> str:
    """A line about ``value`` that leaves out what its parts hold."""
    if value is ABSENT:
        return "absent"
    if is_plain(value):
        return repr(value)
    if not is_open(value):
        return describe(value)
    text = f"a {type(value).__name__}"
    if isinstance(value, _SEQUENCES):
        return f"{text} of {len(value)}"
    return text if keys is None else f"{text} with {', '.join(keys) or 'nothing'}"


def _by_address(key: Any) -> str:
    return f"<{describe(key)} at {id(key):#x}>"


def parts_of(value: Any, name_of_key: Callable[[Any], str] = _by_address) -> dict[str, Any]:
    """What ``value`` holds, by the step to each: ``.name``, ``[key]`` or ``{member}``."""
    if not is_open(value):
        return {}
    parts = {f".{name}": each for name, each in _attributes(value).items()}
    if isinstance(value, dict | types.MappingProxyType):
        bases: Any = collections.OrderedDict, dict, types.MappingProxyType
        items = next(base for base in bases if isinstance(value, base)).items(value)
        parts.update({f"[{key_text(key, name_of_key)}]": each for key, each in items})
    elif isinstance(value, _SEQUENCES):
        parts.update({f"[{index}]": each for index, each in enumerate(value)})
    elif isinstance(value, set | frozenset):
        parts.update(dict.fromkeys(sorted(f"{{{key_text(each, name_of_key)}}}" for each in value)))
    elif isinstance(value, weakref.ref):
        parts["()"] = value()
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a cell that is still empty
                parts[f".<closure>.{name}"] = cell.cell_contents
    return parts


def key_text(key: Any, name_of_key: Callable[[Any], str] = _by_address) -> str:
    """Equal for keys that are one key. ``name_of_key`` gives the text of an object."""
    if type(key) is tuple:
        return f"({', '.join(key_text(each, name_of_key) for each in key)},)"
    return repr(key) if is_plain(key) else name_of_key(key)


def _attributes(value: Any) -> dict[str, Any]:
    found = {}
    for base in type(value).__mro__:
        for name in _FIELDS.get(base, ()):
            found[name] = getattr(value, name)
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # a slot that is not set
                    found[name] = slot.__get__(value)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    if isinstance(value, torch.nn.Module):
        # A hook's key is a serial number, which differs between equal modules.
        for name, tables in _HOOKS.items():
            options = [found.pop(table, ()) for table in tables]
            hooks = found.get(name, {}).items()
            found[name] = tuple((hook, *(key in each for each in options)) for key, hook in hooks)
        for registry in _REGISTRIES:
            members = found.get(registry, {})
            found.update({name: each for name, each in members.items() if name not in found})
    return found
