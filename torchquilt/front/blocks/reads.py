"""What a block's trace read of the block, and so what another block must have in common with it."""

import inspect
import types
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core, dynamo
from torchquilt.front.blocks.uses import Uses, is_tensor
from torchquilt.guards import state
from torchquilt.guards.extract import Extraction, Foreign
from torchquilt.guards.guard import TensorKind, tensor_facts
from torchquilt.guards.paths import LOCALS, Path

_CONTAINERS = (dict, list, tuple, set, frozenset, types.MappingProxyType)


class Reads:
    """The state of a traced block, without the parts that its trace provably never read.

    Args:
        place: where the trace found the block.
        seen: the objects that Dynamo treated as instances of classes written in Python.
    """

    def __init__(
        self,
        block: Any,
        place: Path,
        uses: Uses,
        seen: Iterable[Any],
        extraction: Extraction,
        nodes: Iterable[Node],
    ) -> None:
        self._extraction, self._place = extraction, place
        self._codes, self._cells = uses.codes, uses.cells
        self._of_all: set[str] = set()
        self._of_tensors: set[str] = set()
        #: By an object's id: the names asked of it, or the keys looked up in it.
        self._names: dict[int, set[str]] = {id(each): set() for each in seen}
        self._keys: dict[int, set[str]] = defaultdict(set)
        #: The attributes that another block must have too, whatever they hold.
        self._fetched: dict[int, set[str]] = defaultdict(set)
        compared = {id(each) for pair in uses.compared for each in pair}
        for position, (variable, name) in enumerate(uses.asked):
            answer = uses.answers.get(position)
            if id(answer) not in compared and self._only_passed_on(variable, name, answer):
                continue
            if variable is None or not variable.is_realized():
                self._of_all.add(name)
            elif is_tensor(variable):
                self._of_tensors.add(name)
            elif (names := self._names.get(id(self._real(variable)))) is not None:
                names.add(name)
        for variable, key in uses.indexed:
            self._note_key(self._real(variable), key)
        for value in map(self._real, {id(each): each for each in uses.opened}.values()):
            self._keys.pop(id(value), None)
        #: The objects that only they themselves can stand in for.
        self._pinned: dict[int, Any] = {}
        self._pin([*map(self._real, uses.exposed), *_held_by(nodes)], tensors=False)
        self._pin(map(self._real, uses.hashed), tensors=True)
        for pair in uses.aliases:
            # Dynamo has no guard for a global that is also one of the block's attributes.
            paths = [path for source in pair if (path := self._path(source))]
            if len({path[0] == LOCALS for path in paths}) > 1:
                self._pinned[id(extraction.values[paths[0]])] = extraction.values[paths[0]]
        self.places, values = state.record(block, self)
        if outside := list(self._compared_with_others(uses, set(map(id, values)))):
            self._pinned.update({id(each): each for each in outside})
            self.places, values = state.record(block, self)
        self._needed = [
            (place, name)
            for place, value in enumerate(values)
            for name in sorted(self._fetched.get(id(value), ()))
        ]
        touched = (*(v for v, _ in (*uses.asked, *uses.indexed) if v is not None), *uses.opened)
        sources = {each.source for each in touched} | {each for each, _ in uses.aliases}
        paths = [path for source in sources if (path := self._path(source)) and path[0] != LOCALS]
        #: What it read by way of a global.
        self.globals = [self._at(path) for path in paths]
        del self._extraction

    def is_unread(self, owner: Any, name: str) -> bool:
        """Whether the code fetched this attribute, and only passed it on."""
        is_fetched = name in self._fetched.get(id(owner), ())
        steps = self.steps(owner, {}) if is_fetched else None
        return steps is not None and id(owner) not in self._pinned and f".{name}" not in steps

    def difference(self, block: Any, values: list[Any]) -> str | None:
        """How ``block`` differs from the traced one. ``values`` gets all that was compared."""
        if found := next(state.differences(self.places, block, self, values), None):
            return found.sentence
        for place, name in self._needed:
            if not hasattr(values[place], name):
                return f"{state.path_of(self.places, place)}.{name} is absent".removeprefix(".")
        return None

    def parts(self, value: Any) -> dict[str, Any]:
        """What ``value`` holds."""
        return state.parts_of(value)

    def steps(self, value: Any, parts: dict[str, Any]) -> Iterable[str] | None:
        """The steps that the trace may have taken from ``value``; None if any."""
        if id(value) in self._pinned:
            return ()
        if isinstance(value, types.FunctionType) and value.__code__ in self._codes:
            unread = {f".<closure>.{n}" for n in value.__code__.co_freevars if n not in self._cells}
            return [step for step in parts if step not in unread] if unread else None
        if isinstance(value, _CONTAINERS):
            is_builtin = type(value) in (dict, list, tuple) and id(value) in self._keys
            return sorted(self._keys[id(value)]) if is_builtin else None
        names = self._of_tensors if isinstance(value, torch.Tensor) else self._names.get(id(value))
        if names is None or "__dict__" in names or "__dict__" in self._of_all:
            return None
        steps = {f".{name}" for name in (*names, *self._of_all)}
        if isinstance(value, torch.nn.Module):
            steps |= {*state.HOOK_STEPS, ".forward", "._call_impl", "._compiled_call_impl"}
        return sorted(steps)

    def fact(self, value: Any, keys: Collection[str] | None) -> Any:
        """What a stand-in for ``value`` must be, apart from its parts."""
        if id(value) in self._pinned or not (state.is_open(value) or state.is_plain(value)):
            return state.outline_of(value, None), state.Itself(value)
        if isinstance(value, torch.Tensor):
            dense = not value.is_nested and not torch.nn.parameter.is_lazy(value)
            return TensorKind(*tensor_facts(value)) if dense else "a tensor", type(value)
        space = state.Itself(value.__globals__) if inspect.isfunction(value) else None
        return state.outline_of(value, keys), type(value), space

    def _only_passed_on(self, owner: Any, name: str, answer: Any) -> bool:
        """Whether the code fetched a constant attribute, but nothing ever looked at its value."""
        if answer is None or answer.is_realized() or not state.is_plain(answer.peek_value()):
            return False
        members = getattr(value := self._real(owner), "__dict__", {})
        is_stored = members.get(name, state.ABSENT) is answer.peek_value()
        if is_stored and id(value) in self._names:
            self._fetched[id(value)].add(name)
            return True
        return False

    def _note_key(self, container: Any, key: Any) -> None:
        if isinstance(container, list | tuple) and isinstance(key, int):
            self._keys[id(container)].add(f"[{key + len(container) * (key < 0):d}]")
        elif isinstance(container, list | tuple):
            self._keys[id(container)].update(f"[{i}]" for i in range(len(container)))
        elif isinstance(container, dict):
            # 1, 1.0 and True are one key.
            keys = [key, *(each for each in container if state.is_plain(each) and each == key)]
            self._keys[id(container)].update(f"[{state.key_text(each)}]" for each in keys)

    def _pin(self, values: Iterable[Any], *, tensors: bool) -> None:
        for value in values:
            is_bundle = isinstance(value, _CONTAINERS) or hasattr(type(value), "keywords")
            is_data = isinstance(value, torch.Tensor) and not tensors
            if state.has_identity(value) and not is_bundle and not is_data:
                self._pinned[id(value)] = value

    def _compared_with_others(self, uses: Uses, own: set[int]) -> Iterable[Any]:
        """What ``is`` compared with an object outside the block. Aliases within are recorded."""
        for pair in uses.compared:
            values = [self._real(each) for each in pair]
            if type(values[0]) is type(values[1]) and state.is_open(values[0]):
                paths = [self._path(each.source) for each in pair]
                inside = all(p and self._is_inside(p) for p in paths)
                inherited = any(self._is_of_class(path) for path in paths if path)
                if not inside or inherited or not own.issuperset(map(id, values)):
                    yield from values

    def _path(self, source: Any) -> Path | None:
        try:
            return self._extraction.path(source) if source else None
        except Foreign:
            return None

    def _real(self, variable: Any) -> Any:
        """The object that ``variable`` stands for, if it existed before the trace."""
        variable = variable.unwrap()
        if not variable.is_realized():
            return variable.peek_value()
        if isinstance(variable, dynamo.variables.UserDefinedObjectVariable):
            return variable.value
        if type(variable) is dynamo.variables.ConstantVariable or not (
            path := self._path(variable.source)
        ):
            return state.ABSENT
        return self._at(path)

    def _at(self, path: Path) -> Any:
        try:
            return self._extraction.values[path]
        except (AttributeError, LookupError):  # Dynamo also names what the trace itself has set
            return state.ABSENT

    def _is_inside(self, path: Path) -> bool:
        depth = len(self._place)
        return path[:depth] == self._place and not any("__" in step for step in path[depth:])

    def _is_of_class(self, path: Path) -> bool:
        """Whether ``path`` takes an attribute from a class, where no instance can differ."""
        values = self._extraction.values
        owners = ((values[path[:end]], path[end]) for end in range(len(self._place), len(path)))
        return any(
            isinstance(owner, type) or hasattr(type(owner), step.removeprefix("{0}."))
            for owner, step in owners
        )


def instances_in(output: Any) -> list[Any]:
    """The objects that Dynamo has so far treated as instances of classes written in Python."""
    tracked = output.side_effects.id_to_variable.values()
    kind = dynamo.variables.UserDefinedObjectVariable
    return [each.value for each in tracked if issubclass(type(each), kind)]


def _held_by(nodes: Iterable[Node]) -> Iterable[Any]:
    """The functions and constants that the nodes call or pass on as they are."""
    for node in nodes:
        yield from core.pytree.tree_leaves((node.target, node.args, node.kwargs))
