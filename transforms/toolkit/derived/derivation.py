"""How a derived tensor is computed from a graph's inputs."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt._compat import passes
from torchquilt.errors import TransformError
from torchquilt.transforms.toolkit.derived.absent import memory_of
from torchquilt.transforms.toolkit.naming import name_of

#: A graph's inputs, or some of them, by position.
Inputs = Sequence[Any] | Mapping[int, Any]
_PLAIN = (types.NoneType, bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True, eq=False)
class Derivation:
    """One call of ``tq.derive``."""

    function: Callable[..., Any]
    #: The function's arguments: the position of a graph's input, or an earlier result.
    sources: tuple[int | Derived, ...]
    #: The call, in the model's names: ``prune(fc.weight)``.
    name: str
    #: The pass that asked for it.
    transform: str

    @functools.cached_property
    def positions(self) -> list[int]:
        """The inputs that it follows."""
        each = ([s] if isinstance(s, int) else s.derivation.positions for s in self.sources)
        return sorted({position for positions in each for position in positions})

    def compute(self, inputs: Inputs) -> tuple[Tensor, ...]:
        """The function's results, always as a tuple."""
        return as_tuple(self.call(inputs))

    def call(self, inputs: Inputs) -> Any:
        """What the function returns."""
        given = [inputs[s] if isinstance(s, int) else s.compute(inputs) for s in self.sources]
        return without_autocast(self.function, *given)

    def key(self, inputs: Inputs) -> Hashable:
        """Equal for two derivations that have the same results for as long as both are valid."""
        return self.function_key, *(
            place(inputs[s]) if isinstance(s, int) else (s.derivation.key(inputs), s.item)
            for s in self.sources
        )

    @functools.cached_property
    def function_key(self) -> Hashable:
        """Equal for two functions that are known to compute the same."""
        return _key(self.function, ())

    def error(self, problem: str) -> TransformError:
        """An error that names the pass."""
        return TransformError(f"{self.transform} derived {self.name}, {problem}")

    def no_gradient(self) -> TransformError:
        """The error for a gradient that cannot pass through the function."""
        return self.error(
            "which has no gradient, and one was asked of its weight. Freeze the weight with "
            "requires_grad_(False), or derive a floating-point tensor by differentiable torch ops."
        )


class Derived(NamedTuple):
    """One of a derivation's results."""

    derivation: Derivation
    item: int

    def compute(self, inputs: Inputs) -> Tensor:
        """The result. Where autograd is recording, it is an error for the trail to end here."""
        result = self.derivation.compute(inputs)[self.item]
        wanted = any(inputs[position].requires_grad for position in self.derivation.positions)
        if wanted and torch.is_grad_enabled() and not result.requires_grad:
            raise self.derivation.no_gradient()
        return result


def without_autocast(function: Callable[..., Any], /, *weights: Tensor) -> Any:
    """A result is kept across calls, so it must not depend on the modes of one."""
    with passes.DisableAutocast():
        return function(*weights)


def as_tuple(returned: Any) -> tuple[Any, ...]:
    """Several results, or one, as a tuple."""
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def place(weight: Tensor) -> Hashable:
    """Which elements of which memory ``weight`` is."""
    layout = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    return id(memory_of(weight)), *layout


def as_it_is_now(function: Any, copies: dict[int, Any] | None = None) -> Any:
    """``function`` and its helpers, with their own copies of the variables around them.

    It is called again long after the pass's loop has moved on and changed them.
    """
    copies = {} if copies is None else copies
    now = functools.partial(as_it_is_now, copies=copies)
    if type(function) is functools.partial:
        keywords = {name: now(value) for name, value in function.keywords.items()}
        return functools.partial(now(function.func), *map(now, function.args), **keywords)
    if not isinstance(function, types.FunctionType) or id(function) in copies or name_of(function):
        return copies.get(id(function), function)
    code, closure = function.__code__, function.__closure__ or ()
    written = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
    cells = tuple(
        cell if name in written or cell == types.CellType() else types.CellType()
        for name, cell in zip(code.co_freevars, closure, strict=True)
    )
    copy = copies[id(function)] = types.FunctionType(code, function.__globals__, closure=cells)
    for new, old in zip(cells, closure, strict=True):
        if new is not old:
            new.cell_contents = now(old.cell_contents)
    copy.__defaults__ = function.__defaults__ and tuple(map(now, function.__defaults__))
    copy.__kwdefaults__ = {k: now(v) for k, v in (function.__kwdefaults__ or {}).items()} or None
    vars(copy).update(vars(function))
    return copy


def _key(value: Any, within: tuple[int, ...]) -> Hashable:
    """A pass makes its lambda anew for each graph. Those compare by code and by what they hold."""
    if type(value) in _PLAIN:
        return repr(value)
    parts: Sequence[Any]
    if id(value) in within:
        return _Same(value)
    if type(value) is tuple:
        parts = value
    elif type(value) is functools.partial:
        parts = value.func, value.args, *value.keywords.items()
    elif type(value) is types.MethodType:
        parts = value.__func__, value.__self__
    elif type(value) is types.FunctionType:
        cells = (c if c == types.CellType() else c.cell_contents for c in value.__closure__ or ())
        defaults = value.__defaults__, *(value.__kwdefaults__ or {}).items()
        parts = value.__code__, value.__globals__, defaults, *cells
    else:
        return value if type(value) is types.CodeType else _Same(value)
    return type(value), *(_key(part, (*within, id(value))) for part in parts)


class _Same:
    """Compares by identity, and keeps the object so that no other gets its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)
