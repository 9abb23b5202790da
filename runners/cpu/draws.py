"""Run a random op while recording, and leave the process's generator alone.

Drawing from it and rewinding it would make another thread draw the same numbers twice.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from torchquilt._compat.fields import schema_of

aten = torch.ops.aten


def privately(op: Any, generator: torch.Generator) -> Callable[..., Any] | None:
    """``op`` as a function that draws from ``generator``. None if it has no such form."""
    if op is aten.native_dropout.default:
        return partial(_dropout, generator)
    if "attention" in op.name():  # tagged as random, though the CPU's kernels refuse dropout
        return op  # type: ignore[no-any-return]
    twin = _with_generator(op)
    return twin and partial(_call_with, twin, generator)


def _call_with(op: Any, generator: torch.Generator, /, *args: Any, **kwargs: Any) -> Any:
    named: Mapping[str, Any] = dict(zip(_names(op), args, strict=False)) | kwargs
    return op(**{**named, "generator": generator})


def _dropout(generator: torch.Generator, x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or not x.numel():
        return aten.native_dropout.default(x, p, train)
    mask = torch.empty(x.shape, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return x.mul(mask), mask


def _names(op: Any) -> Sequence[str]:
    return [argument.name for argument in schema_of(op).arguments]


@lru_cache(maxsize=256)
def _with_generator(op: Any) -> Any:
    """The overload that differs from ``op`` at most in taking a generator."""

    def others(overload: Any) -> list[tuple[str, str]]:
        return [
            (a.name, str(a.type)) for a in schema_of(overload).arguments if a.name != "generator"
        ]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(
        (o for o in overloads if "generator" in _names(o) and others(o) == others(op)), None
    )
