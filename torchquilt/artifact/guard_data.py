"""A frame's guards as JSON, and back. An identity becomes a name, or a check of the value."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from torchquilt.artifact.model import named_tensors
from torchquilt.artifact.script import module_named
from torchquilt.artifact.values import Decoder, Encoder, Table, Unstorable
from torchquilt.guards.check import Ambient, Guards
from torchquilt.guards.guard import Guard, Identity, describe
from torchquilt.guards.paths import Path, expression
from torchquilt.regions.canonical import _PROCESS, canonical, digest

_NAMELESS = "one particular "
#: Settings that do not change what traced code computes.
_INCIDENTAL = ("num_threads",)


class Likeness(Identity):
    """Any object of one type whose contents have this ``digest``."""

    def __init__(self, description: str, contents: str) -> None:
        super().__init__(description=description)
        self.contents = contents

    def matches(self, value: Any) -> bool:
        if value is self.value:
            return True
        alike = describe(value) == repr(self) and digest(canonical(value)) == self.contents
        return alike and super().matches(value)


def guards_data(guards: Guards, encode: Encoder) -> tuple[dict[str, Any], list[str]]:
    """The guards, and what could not be stored of them, in Dynamo's names."""
    paths, steps, expectations = Table(), Table(), Table()
    lost = list(guards.foreign)

    def path_at(path: Path) -> int:
        def entry() -> list[int]:
            step = steps.position(path[-1], lambda: path[-1])
            return [path_at(path[:-1]) if len(path) > 1 else -1, step]

        return paths.position(path, entry)

    def expectation(guard: Guard) -> list[Any]:
        if guard.kind == "same":
            return [guard.kind, path_at(guard.expected)]
        if contents := guard.kind == "is" and _contents(guard.expected):
            return ["like", [repr(guard.expected), contents]]
        return [guard.kind, encode(guard.expected)]

    rows: list[int] = []
    nameless: dict[int, Path] = {}
    for guard in _portable(guards, nameless, lost):
        # One entry per object, so that a class is recognised once and not once per instance.
        held = guard.expected.value if isinstance(guard.expected, Identity) else None
        key = (guard.kind, type(guard.expected), repr(guard.expected) if held is None else id(held))
        if type(held) is object:
            key = (*key[:2], id(guard.expected))
        try:
            position = expectations.position(key, functools.partial(expectation, guard))
        except Unstorable as error:
            lost.append(f"{expression(guard.path)} ({error})")
        else:
            rows += [path_at(guard.path), position]
    settings = {k: v for k, v in guards.ambient.expected.items() if k not in _INCIDENTAL}
    distinct = [*guards.distinct, *nameless.values()]
    return {
        "guards": rows,
        "distinct": list(map(path_at, dict.fromkeys(distinct))),
        "paths": paths.entries,
        "steps": steps.entries,
        "expected": expectations.entries,
        "settings": settings,
        "sizes": list(guards.sizes),
    }, lost


def _portable(guards: Guards, nameless: dict[int, Path], lost: list[str]) -> Iterator[Guard]:
    """The guards, with those that tie one nameless object's paths together."""
    ties = []
    for guard in guards.guards:
        path, kind, expected = guard
        yield guard
        if kind == "keys" and any(isinstance(k, Identity) and _is_nameless(k) for k in expected):
            lost.append(f"{expression(path)} (only the types of its keys are checked)")
        if kind != "is" or not _is_nameless(expected) or isinstance(expected.value, torch.Tensor):
            continue
        if expected._description is None:
            first = nameless.setdefault(id(expected.value), path)
            ties += [Guard(path, "same", first)] * (first != path)
        if type(expected.value) is not object and not _contents(expected):
            lost.append(f"{expression(path)} (only its type is checked)")
    yield from ties


def _is_nameless(identity: Identity) -> bool:
    return repr(identity).startswith(_NAMELESS)


def _contents(identity: Identity) -> str | None:
    """A hash of a nameless object's value, if it has one. Weights are not part of a guard."""
    if isinstance(identity, Likeness):
        return identity.contents
    value = identity.value
    has_weights = isinstance(value, torch.Tensor) or (
        isinstance(value, torch.nn.Module) and named_tensors(value)
    )
    if not _is_nameless(identity) or has_weights:
        return None
    text = canonical(value)
    return None if _PROCESS in text else digest(text)


def guards_from(data: dict[str, Any], decode: Decoder, roots: dict[str, Any]) -> Guards:
    """The guards again, over these ``roots``."""
    paths: list[Path] = []
    steps = data["steps"]
    for parent, step in data["paths"]:
        paths.append((*paths[parent], steps[step]) if parent >= 0 else (steps[step],))

    def expectation(kind: str, expected: Any) -> tuple[str, Any]:
        if kind == "like":
            return "is", Likeness(*expected)
        return kind, paths[expected] if kind == "same" else decode(expected)

    module = functools.partial(module_named, script=decode.script)
    expected = [expectation(*entry) for entry in data["expected"]]
    rows = zip(data["guards"][::2], data["guards"][1::2], strict=True)
    return Guards(
        [Guard(paths[path], *expected[position]) for path, position in rows],
        Ambient(data["settings"]),
        data["sizes"],
        [paths[path] for path in data["distinct"]],
        {**roots, "module": module},
    )
