"""Tell cheaply that guards on long-lived objects, which held once, still hold.

A model's guards number in the thousands, and nearly all read a dictionary that has not changed
since the last call. So the watch remembers the objects on their paths, and compares the version
that CPython keeps for each dictionary. It looks closer only where a version has moved. On a
Python whose versions miss some changes, it reads every entry instead.
"""

import functools
import itertools
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt.guards.guard import Guard, demand, tester
from torchquilt.guards.members import HEAP_TYPE, is_changeable
from torchquilt.guards.paths import Path, Values, attribute_of, class_dict, getter, is_item
from torchquilt.runners import stamps

_IMMUTABLE = (types.NoneType, bool, int, float, str, bytes, frozenset, torch.dtype, torch.device)
#: What these lead to from one object never changes.
_FIXED_STEPS = ("{0}.__closure__", "class_dict({0})")

#: A test, and its two arguments.
_Recheck = tuple[Callable[[Any, Any], bool], Any, Any]


class Watch:
    """What to read to see that ``guards`` still hold for ``values``, which it keeps alive.

    They do while both stamps pass, each of ``getters`` leads from its parent to its child, and
    ``rechecks`` pass.
    """

    def __init__(
        self,
        guards: Iterable[Guard],
        paths: Sequence[Path],
        values: Values,
        classes: Iterable[tuple[type, Guard]],
    ) -> None:
        self._values, self._paths = values, paths
        self._behind: dict[int, list[_Recheck]] = {}
        #: By id: dictionaries, and the objects that have some of them as their ``__dict__``.
        self._versioned: dict[int, dict[Any, Any]] = {}
        self._owned: dict[int, Any] = {}
        self._empty: dict[int, dict[Any, Any]] = {}
        self.rechecks: list[_Recheck] = []
        #: Many paths run through one object, such as a class. What is read of it is read once.
        self._seen: set[tuple[Any, ...]] = set()
        self._steps: list[Path] = []
        typed: dict[int, Any] = {}
        tensors: dict[int, torch.Tensor] = {}
        for path in paths:
            self._watch_step(path, typed)
        for guard in guards:
            value = values[guard.path]
            if guard.kind == "tensor" and value.layout is torch.strided and not value.is_nested:
                tensors[id(value)] = value
            elif guard.kind == "type":
                # Only an instance of a class written in Python can be given another class.
                if type(value).__flags__ & HEAP_TYPE:
                    typed[id(value)] = value
            else:
                self._watch_value(guard, value)
        for cls, guard in classes:
            self._behind_class(cls, (tester(guard.kind), cls, guard.expected))
        self._seen.clear()
        self.objects = objects = stamps.Objects(
            typed=tuple(value for key, value in typed.items() if key not in tensors),
            owners=tuple(self._owned.values()),
            dicts=tuple(each for key, each in self._versioned.items() if key not in self._owned),
            sized=tuple(self._empty.values()),
        )
        self._types = list(map(type, objects.typed))
        self._groups = [self._behind[key] for key in (*self._owned, *map(id, objects.dicts))]
        self._versions = _versions(objects)
        self.getters = [getter(path[-1]) for path in self._steps]
        self.parents = [values[path[:-1]] for path in self._steps]
        self.children = [values[path] for path in self._steps]
        self.tensors = tuple(tensors.values())
        self._tensor_check = tensor_check(*self.tensors)
        self.object_stamp, self.tensor_stamp = stamps.of_objects(), stamps.of_tensors()

    def replaced(self, now: Values) -> list[Path]:
        """The paths that lead to another object now, though their parents do not."""
        was = self._values
        return [
            path
            for path in self._paths
            if was[path] is not now[path] and was[path[:-1]] is now[path[:-1]]
        ]

    def objects_hold(self) -> bool:
        """Whether the objects are as the guards want them, though their stamp may differ."""
        return self.object_stamp.passes(self._check_objects, self.objects)

    def tensors_hold(self) -> bool:
        """The same for the tensors."""
        return self.tensor_stamp.passes(lambda tensors: self._tensor_check(*tensors), self.tensors)

    def _check_objects(self, objects: stamps.Objects) -> bool:
        versions = _versions(objects)
        if versions != self._versions:
            moved = map(operator.ne, versions, self._versions)
            if not all(map(_all_pass, itertools.compress(self._groups, moved))):
                return False
            self._versions = versions
        return not any(objects.sized) and list(map(type, objects.typed)) == self._types

    def _watch_step(self, path: Path, typed: dict[int, Any]) -> None:
        step, parent, child = path[-1], self._values[path[:-1]], self._values[path]
        if type(parent) is tuple or step in _FIXED_STEPS or not self._is_new(id(parent), step):
            return
        if step == "type({0})" and not isinstance(parent, torch.Tensor):
            typed[id(parent)] = parent
            return
        recheck, sound = (_leads_to, (getter(step), parent), child), versions_are_sound()
        if sound and is_item(step) and type(parent) in (dict, OrderedDict):
            self._behind_version(parent, recheck)
        elif sound and (name := attribute_of(step)) and _is_own_attribute(parent, name, child):
            self._owned[id(vars(parent))] = typed[id(parent)] = parent
            self._behind_version(vars(parent), recheck)
            if name != "__dict__" and self._is_new(id(cls := type(parent)), name, "in its class"):
                self._behind_class(cls, (_leaves_to_instance, cls, name))
        else:
            self._steps.append(path)

    def _watch_value(self, guard: Guard, value: Any) -> None:
        if guard.kind in ("is", "same", "not None") or _is_immutable(value):
            return
        if guard.kind == "length" and type(value) is tuple:
            return
        if not self._is_new(id(value), *demand(guard)):
            return
        recheck = (tester(guard.kind), value, guard.expected)
        on_keys = type(value) in (dict, OrderedDict) and "attribute" not in guard.kind
        if on_keys and not value and guard.kind != "lacks":
            self._empty[id(value)] = value
        # An OrderedDict can be reordered with no change to its version.
        elif on_keys and versions_are_sound() and (type(value) is dict or guard.kind != "keys"):
            self._behind_version(value, recheck)
        else:
            self.rechecks.append(recheck)

    def _is_new(self, *reading: Any) -> bool:
        new = reading not in self._seen
        self._seen.add(reading)
        return new

    def _behind_class(self, cls: type, recheck: _Recheck) -> None:
        if not versions_are_sound():
            self.rechecks.append(recheck)
            return
        for each in filter(is_changeable, cls.__mro__):
            self._behind_version(class_dict(each), recheck)

    def _behind_version(self, members: dict[Any, Any], recheck: _Recheck) -> None:
        self._versioned[id(members)] = members
        self._behind.setdefault(id(members), []).append(recheck)


def tensor_check(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A native test that other tensors are like these in all but their values and addresses."""
    guards = dynamo.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


@functools.cache
def versions_are_sound() -> bool:
    """Whether changing an attribute moves the version of ``__dict__``. Python 3.13.0's does not."""

    class Probe:
        def __init__(self) -> None:
            self.value = 0

    probe = Probe()
    members = vars(probe)
    versions = [dynamo.dict_version(members)]
    for count in range(1, 100):  # enough for the interpreter to specialise these stores
        probe.value = count
        versions.append(dynamo.dict_version(members))
        del probe.value
        versions.append(dynamo.dict_version(members))
        probe.value = -count
        versions.append(dynamo.dict_version(members))
    return len(set(versions)) == len(versions)


def _versions(objects: stamps.Objects) -> list[int]:
    # Through its owner, so that a ``__dict__`` that was replaced whole shows too.
    version = dynamo.dict_version
    return [*map(version, map(vars, objects.owners)), *map(version, objects.dicts)]


def _all_pass(rechecks: list[_Recheck]) -> bool:
    return all(itertools.starmap(operator.call, rechecks))


def _leads_to(start: tuple[Callable[[Any], Any], Any], child: Any) -> bool:
    return start[0](start[1]) is child


def _is_own_attribute(owner: Any, name: str, value: Any) -> bool:
    """Whether ``owner.name`` comes straight from the instance's dictionary."""
    if not _leaves_to_instance(type(owner), name):
        return False
    members = getattr(owner, "__dict__", None)
    if type(members) is not dict:
        return False
    if name == "__dict__":
        return True
    return name in members and members[name] is value


def _leaves_to_instance(cls: Any, name: str) -> bool:
    plain = cls.__getattribute__ in (object.__getattribute__, types.ModuleType.__getattribute__)
    return plain and (name == "__dict__" or not hasattr(cls, name))


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))
