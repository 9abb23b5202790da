"""Guards on how Python finds a name: in the instance, in its classes, or among global hooks.

Dynamo guards the values that it read, and takes the way to them for granted. A method that is
overridden later, or a submodule that is shadowed later, would go unnoticed.
"""

import functools
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from torchquilt._compat.fields import GLOBAL_HOOKS
from torchquilt.guards.guard import Guard, Identity, keys_of
from torchquilt.guards.members import changeable_classes, code_of, definitions, is_changeable
from torchquilt.guards.paths import Path, Values, is_item

#: What Python calls on an object without the code naming it.
_PROTOCOLS = (
    *("__call__", "__getattr__", "__getattribute__", "__setattr__", "__bool__", "__len__"),
    *("__iter__", "__getitem__", "__contains__", "__eq__", "__torch_function__"),
)
#: The same for ``nn.Module`` itself, where torch patches other methods for good when it traces.
_MODULE_PROTOCOLS = ("__call__", "_call_impl", "__getattr__", "__setattr__")
_REGISTRIES = ("{0}._modules", "{0}._parameters", "{0}._buffers")
_HOME = "module('torch.nn.modules.module')"


def lookup_guards(
    guards: Collection[Guard],
    values: Values,
    traced_code: Iterable[types.CodeType],
    tensor_methods: Collection[str],
) -> list[Guard]:
    """What ``guards`` leave out, for a trace of ``traced_code`` that calls ``tensor_methods``."""
    read = _registered_names(guards)
    found = _unshadowed(read, values)
    names: dict[type, set[str]] = defaultdict(set)
    for path, registered in read.items():
        if isinstance(module := values[path], torch.nn.Module):
            names[type(module)] |= registered
    traced = set(traced_code)

    @functools.cache
    def ran(cls: type) -> list[str]:
        return [name for name, member in list(vars(cls).items()) if code_of(member) in traced]

    classes = _classes(guards)
    of_classes = {name for g in guards if (name := _name_in(g.path, ("class_dict({0})",)))}
    for cls, path in classes.items():
        called = tensor_methods if issubclass(cls, torch.Tensor) else ()
        looked_up = {*_PROTOCOLS, *names[cls], *called}
        for each in changeable_classes(cls):
            looked_up.update(ran(each), of_classes.intersection(vars(each)))
        expected = [
            (name, [_pinned(c, name in called or c in traced) for c in definitions(cls, name)])
            for name in sorted(looked_up)
        ]
        found.append(Guard(path, "members", expected))
    if any(issubclass(cls, torch.nn.Module) for cls in classes):
        for name in GLOBAL_HOOKS:
            hooks = getattr(torch.nn.modules.module, name)
            found.append(Guard((_HOME, f"{{0}}.{name}"), "length", len(keys_of(hooks))))
        for name in _MODULE_PROTOCOLS:
            if code := code_of(vars(torch.nn.Module)[name]):
                method = (_HOME, "{0}.Module", "class_dict({0})", f"{{0}}[{name!r}]")
                found.append(Guard((*method, "{0}.__code__"), "is", Identity(code)))
    return found


def shadow_guards(guards: Iterable[Guard], values: Values) -> list[Guard]:
    """That no attribute hides a submodule, a parameter or a buffer which ``guards`` read."""
    return _unshadowed(_registered_names(guards), values)


def _unshadowed(read: dict[Path, set[str]], values: Values) -> list[Guard]:
    return [
        Guard((*path, "{0}.__dict__"), "lacks all", unshadowed)
        for path, registered in read.items()
        if isinstance(values[path], torch.nn.Module)
        and (unshadowed := frozenset(registered.difference(vars(values[path]))))
    ]


def _pinned(code: types.CodeType | None, matters: bool) -> Identity | None:
    return Identity(code) if matters and code is not None else None


def _registered_names(guards: Iterable[Guard]) -> dict[Path, set[str]]:
    """For each module, the submodules, parameters and buffers that were read from it by name."""
    names: dict[Path, set[str]] = defaultdict(set)
    for path, _, _ in guards:
        if name := _name_in(path, _REGISTRIES):
            names[path[:-2]].add(name)
    return names


def _name_in(path: Path, dictionaries: tuple[str, ...]) -> str | None:
    """The attribute's name, if ``path`` ends by taking one from one of ``dictionaries``."""
    if len(path) > 2 and path[-2] in dictionaries and is_item(path[-1]):
        return name if (name := path[-1][5:-2]).isidentifier() else None
    return None


def _classes(guards: Iterable[Guard]) -> dict[type, Path]:
    """Each class that is guarded and can change, and the first path to it."""

    def each() -> Iterator[tuple[Any, Path]]:
        for path, kind, expected in guards:
            if kind == "type":
                yield expected.value, (*path, "type({0})")
            elif kind == "is" and isinstance(expected.value, type):
                yield expected.value, path

    classes: dict[type, Path] = {}
    for cls, path in each():
        if cls not in classes and is_changeable(cls):
            classes[cls] = path
    return classes
