"""Spell a call the way that a signature was traced: by position or by keyword, and in its order."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch

from torchquilt.guards.check import Guards
from torchquilt.guards.guard import equal
from torchquilt.guards.paths import local_path

ARGS, KWARGS = local_path("args"), local_path("kwargs")
_PLAIN = (type(None), bool, int, float, str)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Spelling(NamedTuple):
    """How many arguments came by position, and the keywords of the others."""

    positional: int
    keywords: tuple[str, ...]

    @classmethod
    def of(cls, guards: Guards) -> Spelling | None:
        """The spelling that an outermost frame's guards insist on."""
        count, keywords = None, ()
        for path, kind, expected in guards.guards:
            if path == ARGS and kind in ("length", "equals"):
                count = expected if kind == "length" else len(expected)
            elif path == KWARGS and kind.startswith("keys"):
                keywords = tuple(expected if kind == "keys" else sorted(expected))
        return None if count is None else cls(count, keywords)


def signature_of(model: Any) -> inspect.Signature | None:
    """The signature that ``model`` is called with, if it has one."""
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except (TypeError, ValueError):
        return None


def respell(signature: inspect.Signature, given: Arguments, spelling: Spelling) -> Arguments | None:
    """The same call in ``spelling``; None if it cannot be spelled so."""
    args, kwargs = given
    parameters = signature.parameters
    positional = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    by_position = dict(zip(positional, args, strict=False))
    if max(len(args), spelling.positional) > len(positional) and len(args) != spelling.positional:
        return None
    if any(name in by_position or _is_positional_only(parameters.get(name)) for name in kwargs):
        return None
    values = {**by_position, **kwargs}
    wanted = [*positional[: spelling.positional], *spelling.keywords]
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    for name in values.keys() - wanted:
        default = defaults.get(name, inspect.Parameter.empty)
        is_default = type(default) in _PLAIN and equal(values[name], default)
        if not is_default and values[name] is not default:
            return None
    values = {**defaults, **values}
    if any(name not in values for name in wanted):
        return None
    # What ``**kwargs`` collects keeps the caller's order, which the function can see.
    extras = iter([name for name in kwargs if name not in parameters])
    order = [name if name in parameters else next(extras) for name in spelling.keywords]
    first = tuple(values[name] for name in positional[: spelling.positional])
    return (*first, *args[len(positional) :]), {name: values[name] for name in order}


def _is_positional_only(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and parameter.kind is parameter.POSITIONAL_ONLY
