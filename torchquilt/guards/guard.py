"""One guard: a path, a kind of test, and what the test expects."""

import enum
import functools
import math
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from torchquilt._compat import dynamo
from torchquilt.guards.members import changed_member
from torchquilt.guards.paths import Path, expression
from torchquilt.regions.canonical import code_digest, dotted_name

_ABSENT = object()


class Guard(NamedTuple):
    """The value at ``path`` must pass the test that ``KINDS`` gives for ``kind``.

    The kind ``"same"`` expects another path, and is tested against the value there.
    """

    path: Path
    kind: str
    expected: Any


class Identity:
    """One particular object; or, from a file, any object with its description."""

    def __init__(self, value: Any = _ABSENT, description: str | None = None) -> None:
        self.value = value
        self._description = description

    def matches(self, value: Any) -> bool:
        """Whether ``value`` is the object."""
        if value is self.value:
            return True
        if self._description is None or describe(value) != self._description:
            return False
        self.value = value
        return True

    def __repr__(self) -> str:
        return self._description or describe(self.value)


def describe(value: Any) -> str:
    """What stands for an object's identity in another process: its name, and its code."""
    match value:
        case types.ModuleType():
            text = f"module {value.__name__}"
        case types.CodeType():
            text = f"the code of {value.co_qualname} #{code_digest(value)[:16]}"
        case types.FunctionType():
            text = f"{dotted_name(value)} #{code_digest(value.__code__)[:16]}"
        case types.MethodType():
            text = describe(value.__func__)
        case enum.Enum():
            text = f"{dotted_name(type(value))}.{value.name}"
        case torch.Tensor():
            text = "one particular tensor"
        case _ if isinstance(getattr(value, "__qualname__", None), str):
            text = dotted_name(value)
        case _ if isinstance(getattr(value, "__name__", None), str):
            text = f"{dotted_name(type(value))} {value.__name__}"
        case _:
            text = f"one particular {dotted_name(type(value))}"
    return text.replace("__mp_main__", "__main__")


class TensorKind(NamedTuple):
    """All that traced code assumes of a tensor. None stands for a dynamic size or stride."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    layout: torch.layout
    conjugate: bool
    negative: bool
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]

    def __repr__(self) -> str:
        def listed(sizes: tuple[int | None, ...]) -> str:
            return f"[{', '.join('*' if size is None else str(size) for size in sizes)}]"

        flags = [name for name in ("requires_grad", "conjugate", "negative") if getattr(self, name)]
        place = f"strides {listed(self.strides)}" if self.layout is torch.strided else self.layout
        head = f"{str(self.dtype).removeprefix('torch.')}{listed(self.shape)} on {self.device}"
        return ", ".join([head, str(place), *flags])


def tensor_facts(t: torch.Tensor) -> tuple[Any, ...]:
    """The fields of ``TensorKind`` for ``t``."""
    if type(t) is not torch.Tensor and torch.overrides.has_torch_function_unary(t):
        with dynamo.disable_torch_function():
            return tensor_facts(t)
    layout = t.layout
    strides = t.stride() if layout is torch.strided else ()
    return t.dtype, t.device, t.requires_grad, layout, t.is_conj(), t.is_neg(), t.shape, strides


def is_tensor_like(value: torch.Tensor, expected: TensorKind) -> bool:
    """Whether ``value`` is of the kind ``expected``."""
    facts = tensor_facts(value)
    if facts == expected:
        return True
    wanted, found = expected.shape + expected.strides, (*facts[6], *facts[7])
    return (
        facts[:6] == expected[:6]
        and len(wanted) == len(found)
        and all(size is None or size == got for size, got in zip(wanted, found, strict=True))
    )


def equal(value: Any, expected: Any) -> bool:
    """Equal in type and value. NaN equals NaN, and 0.0 does not equal -0.0."""
    if isinstance(expected, Identity):
        return expected.matches(value)
    if type(value) is not type(expected):
        return False
    if isinstance(value, tuple | list):
        return len(value) == len(expected) and all(map(equal, value, expected))
    if isinstance(value, float) and (value == 0 or math.isnan(value)):
        return repr(value) == repr(expected)
    return bool(value == expected)


def keys_of(mapping: Any) -> list[Any]:
    """The stored keys in order, whatever a subclass of ``dict`` shows."""
    base = next((cls for cls in (OrderedDict, dict) if isinstance(mapping, cls)), type(mapping))
    return list(base.keys(mapping))


def contains(collection: Any, key: Any) -> bool:
    """Whether ``key`` is stored, whatever a subclass of ``dict`` says."""
    return dict.__contains__(collection, key) if isinstance(collection, dict) else key in collection


#: Each kind's test, as an expression of the value ``{0}`` and what is expected ``{1}``. The full
#: check, the quick one and the watch all run this text.
KINDS = {
    "type": "type({0}) is {1}.value or {1}.matches(type({0}))",
    "is": "{0} is {1}.value or {1}.matches({0})",
    "same": "{0} is {1}",
    "equals": "{0} is {1} or equal({0}, {1})",
    "tensor": "is_tensor_like({0}, {1})",
    "length": "len({0}) == {1}",
    "keys": "equal(keys_of({0}), {1})",
    "keys in any order": "dict.keys({0}) == {1}",
    "contains": "{1} in {0} if type({0}) is dict else contains({0}, {1})",
    "lacks": "{1} not in {0} if type({0}) is dict else not contains({0}, {1})",
    "lacks all": "{1}.isdisjoint({0})",
    "members": "changed_member({0}, {1}) is None",
    "has attribute": "hasattr({0}, {1})",
    "lacks attribute": "not hasattr({0}, {1})",
    "not None": "{0} is not None",
}
#: The functions that those expressions call.
FUNCTIONS = {f.__name__: f for f in (equal, is_tensor_like, keys_of, contains, changed_member)}
#: The file name of code that is made from them.
GENERATED = "<quilt guards>"


@functools.cache
def tester(kind: str) -> Callable[[Any, Any], bool]:
    """The test of ``kind``, as a function of the value and what is expected."""
    source = f"lambda value, expected: {KINDS[kind].format('value', 'expected')}"
    test: Callable[[Any, Any], bool] = eval(compile(source, GENERATED, "eval"), dict(FUNCTIONS))
    return test


def demand(guard: Guard) -> tuple[str, Hashable]:
    """Two guards that both hold for one value, and have one demand, are the same test."""
    if guard.kind in ("type", "is", "equals", "length", "keys", "keys in any order"):
        return guard.kind, None
    by_value = guard.kind == "same" or type(guard.expected) is str
    return guard.kind, guard.expected if by_value else id(guard.expected)


def complaint(guard: Guard, value: Any) -> tuple[str, str]:
    """What a failed guard expected, and what came."""
    kind, expected = guard.kind, guard.expected
    match kind:
        case "type":
            return f"a {expected!r}", f"a {describe(type(value))}"
        case "is":
            same = describe(value) == repr(expected)
            return repr(expected), "another one" if same else describe(value)
        case "same":
            return expression(expected), "another object"
        case "equals":
            return _brief(expected), _brief(value)
        case "tensor":
            return repr(expected), repr(TensorKind(*tensor_facts(value)))
        case "length":
            return f"{expected} items", str(len(value))
        case "keys":
            return f"the keys {_brief(expected)}", _brief(list(value.keys()))
        case "keys in any order":
            return f"the keys {_brief(sorted(expected))}", _brief(list(value.keys()))
        case "contains" | "has attribute":
            return f"it to have {expected!r}", "none"
        case "lacks" | "lacks attribute":
            return f"it to have no {expected!r}", "one"
        case "lacks all":
            return f"it to have no {min(expected.intersection(value))!r}", "one"
        case "members":
            return f"{value.__name__}.{changed_member(value, expected)} as traced", "another"
    return "a value", "None"


def _brief(value: Any) -> str:
    text = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
    return text if len(text) <= 200 else text[:197] + "..."
