"""From a call that passed its guards in full, make a quick check for the calls that follow.

Guards on values that differ from call to call become one function. A watch covers the rest.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torchquilt._compat import dynamo
from torchquilt.guards.guard import FUNCTIONS, GENERATED, KINDS, Guard, TensorKind, demand
from torchquilt.guards.paths import (
    LOCALS,
    Locals,
    Path,
    Values,
    expression,
    getter,
    local_path,
    vocabulary,
)
from torchquilt.guards.watch import Watch

#: A plain subscript, a tensor's sizes or strides, or an attribute that is not called.
_STEP = re.compile(r"\[(?:\d+|'\w*')\]|\.(?:size|stride)\(\)|\.\w+\b(?!\()")
#: Such steps from the locals, at the start of an operand.
_READ = re.compile(rf"(?<![^\s(]){LOCALS}(?:{_STEP.pattern})+")


class Conditions(Protocol):
    """The fields of ``Guards``."""

    guards: Sequence[Guard]
    sizes: Sequence[str]
    distinct: Sequence[Path]
    roots: dict[str, Any]
    foreign_check: Callable[[Locals], bool] | None


class Quick(NamedTuple):
    """The guards hold if ``changing_hold`` is true and ``watch`` sees no change."""

    changing_hold: Callable[[Locals], bool]
    watch: Watch


def quick_check(
    conditions: Conditions, values: Values, anchors: Iterable[str], moving: Collection[Path]
) -> Quick:
    """The check for calls with the same objects in the locals named ``anchors``.

    The paths in ``moving`` are known to lead to new objects often. ``values`` is used up.
    """
    starts = set(map(local_path, anchors))
    lasts: dict[Path, bool] = {}
    for path in sorted(values, key=len):
        if len(path) == 1 or path in starts:
            lasts[path] = path != (LOCALS,)
        else:
            # Bound methods and the like are made afresh on each access.
            lasts[path] = (
                lasts[path[:-1]]
                and path not in moving
                and getter(path[-1])(values[path[:-1]]) is values[path]
            )
    watched: list[Guard] = []
    changing: dict[tuple[Any, ...], Guard] = {}
    classes: list[tuple[type, Guard]] = []
    for guard in conditions.guards:
        path = guard.path
        if guard.kind == "members":
            # A class lasts however it was reached: another guard holds each call to that class.
            classes.append((values[path], guard))
        elif lasts[path] and (guard.kind != "same" or lasts[guard.expected]):
            watched.append(guard)
        else:
            # The watch shows that many paths still meet in one object, such as a model's config.
            end = next((n for n in range(len(path), 0, -1) if lasts[path[:n]]), 0)
            start = id(values[path[:end]]) if end else None
            changing.setdefault((start, path[end:], demand(guard)), guard)
    steps = [p for p, lasting in lasts.items() if lasting and len(p) > 1 and p not in starts]
    check = _as_function(changing.values(), conditions, values, lasts)
    for path in [path for path in values if not lasts[path]]:
        del values[path]
    values.forget_roots()
    return Quick(check, Watch(watched, steps, values, classes))


def _as_function(
    guards: Iterable[Guard], conditions: Conditions, values: Values, lasts: dict[Path, bool]
) -> Callable[[Locals], bool]:
    namespace = {**vocabulary(), **FUNCTIONS, **conditions.roots}
    names: dict[Path, str] = {(LOCALS,): LOCALS}
    lines: list[str] = []

    def constant(value: Any) -> str:
        namespace[name := f"c{len(namespace)}"] = value
        return name

    def found(path: Path) -> str:
        if path not in names and len(path) == 1:
            names[path] = constant(values[path])
        elif path not in names:
            step = path[-1].format(found(path[:-1]))
            names[path] = f"v{len(names)}"
            lines.append(f"{names[path]} = {step}")
        return names[path]

    for path, kind, expected in guards:
        value, wanted = found(path), found(expected) if kind == "same" else constant(expected)
        test = KINDS[kind].format(value, wanted)
        # Two tests are slow, so something that implies them goes first.
        if kind == "keys" and all(type(key) is str for key in expected):
            test = f"type({value}) is dict and [*{value}] == {wanted} or {test}"
        elif kind == "tensor" and _is_dense(values[path]):
            test = f"{constant(_check_of_kind(values[path], expected))}({value}) or {test}"
        lines.append(f"if not ({test}): return False")
    if ids := [f"id({found(path)})" for path in conditions.distinct if not lasts[path]]:
        others = constant({id(values[path]) for path in conditions.distinct if lasts[path]})
        lines.append(f"ids = {{{', '.join(ids)}}}")
        lines.append(f"if len(ids) < {len(ids)} or not ids.isdisjoint({others}): return False")
    known = {expression(path): name for path, name in names.items() if conditions.sizes}

    def read_once(found: re.Match[str]) -> str:
        text, name = LOCALS, LOCALS
        for step in _STEP.findall(found[0], len(LOCALS)):
            if (text := text + step) not in known:
                known[text] = f"w{len(known)}"
                lines.append(f"{known[text]} = {name}{step}")
            name = known[text]
        return name

    # Each layer of a cache brings several conditions, all on the same few tensors.
    for condition in conditions.sizes:
        lines.append(f"if not ({_READ.sub(read_once, condition)}): return False")
    foreign = conditions.foreign_check
    lines.append(f"return {constant(foreign)}(L)" if foreign else "return True")
    exec(compile("\n    ".join(["def hold(L):", *lines]), GENERATED, "exec"), namespace)
    hold: Callable[[Locals], bool] = namespace.pop("hold")
    return hold


def _check_of_kind(tensor: torch.Tensor, kind: TensorKind) -> Callable[[torch.Tensor], bool]:
    """A native test that passes only tensors of ``kind``, of which ``tensor`` is one."""
    make: Any = dynamo.TensorGuards
    guards = make(
        tensor, dynamic_dims_sizes=[list(kind.shape)], dynamic_dims_strides=[list(kind.strides)]
    )
    check: Callable[[torch.Tensor], bool] = guards.check
    return check


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not tensor.is_nested
