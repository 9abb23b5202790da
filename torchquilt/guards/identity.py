"""Guards on which paths lead to one object, and which to two.

Dynamo keeps one variable for each object. A trace therefore holds the answer to ``a is b``, and
knows whether a write to ``a`` shows in ``b``. It does not guard that two objects stay two.
"""

import collections
import enum
import functools
import inspect
import numbers
import types
from collections.abc import Collection

import torch

from torchquilt.guards.guard import Guard
from torchquilt.guards.paths import Path, Values

#: They compare by their contents, so which is which matters only to ``is`` and to a write.
_CONTAINERS = frozenset(
    (list, set, dict, collections.OrderedDict, collections.defaultdict, collections.deque)
)
_VALUES = (
    *(numbers.Number, str, bytes, tuple, frozenset, range, slice, enum.Enum, type, types.NoneType),
    *(torch.dtype, torch.device, types.MethodType, types.MappingProxyType),
)
_CLASS_STEPS = frozenset(("type({0})", "class_dict({0})", "{0}.__class__"))


def identity_guards(
    guards: Collection[Guard], values: Values, containers: Collection[type]
) -> tuple[list[Guard], list[Path]]:
    """Further guards, and the paths that must lead to different objects.

    ``containers`` are the types that the trace wrote to, or compared with ``is``.
    """

    @functools.cache
    def matters(cls: type) -> bool:
        return cls in containers if cls in _CONTAINERS else not issubclass(cls, _VALUES)

    tied = {end for path, kind, other in guards if kind == "same" for end in (path, other)}
    first: dict[int, Path] = {}
    ties: list[Guard] = []
    for path, kind, expected in guards:
        if kind == "type":
            cls = expected.value
        elif kind == "equals" and type(expected) in containers:
            cls = type(expected)
        elif kind == "is" and path[-1] == "{0}.__code__" and _may_have_twins(path, expected.value):
            path, cls = path[:-1], types.FunctionType
        else:
            continue
        if matters(cls) and "___" not in path[-1]:
            earlier = first.setdefault(id(values[path]), path)
            if earlier != path and not tied.issuperset((earlier, path)):
                ties.append(Guard(path, "same", earlier))
    return ties, list(first.values())


def _may_have_twins(path: Path, code: types.CodeType) -> bool:
    """Whether other functions may be made from ``code``, and stand at ``path``."""
    is_made_again = code.co_flags & inspect.CO_NESTED or code.co_name == "<lambda>"
    return bool(is_made_again) and _CLASS_STEPS.isdisjoint(path)
