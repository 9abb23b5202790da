"""The state of a saved model that its traces read, which a model given as ``model=`` must share.

The rule is that of ``guards/state.py``, with descriptions in place of identities. Numbers and
tensors that a guard checks on each call are left to that guard: a caller may yet set them.
"""

import functools
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt.front.tracer import Tracer
from torchquilt.guards import state
from torchquilt.guards.guard import describe
from torchquilt.guards.paths import attribute_of, is_item

_CONTAINERS = (dict, list, tuple, set, frozenset)
_READ_WHOLE = (*_CONTAINERS, types.FunctionType, types.MethodType, functools.partial)
#: A part that lists an object's attributes. Code that reads ``__dict__`` may find a new one.
_NAMES = ".<attributes>"


def state_data(tracer: Tracer, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON. ``earlier`` is this of the file that the model was loaded from, if any."""
    frames = [frame for versions in tracer.frames.values() for frame in versions]
    asked = {cls: set(names) for cls, names in earlier.get("asked", {}).items()}
    for cls, names in tracer.attributes_read.items():
        asked.setdefault(cls, set()).update(names)
    guarded, mentioned = set(earlier.get("guarded", ())), set(earlier.get("globals", ()))
    for path, _, expected in (guard for frame in frames for guard in frame.guards.guards):
        step = path[-1]
        guarded.add(attribute_of(step) or (step[5:-2] if is_item(step) else ""))
        guarded.update([expected] if isinstance(expected, str) else ())
    mentioned.update(name for f in frames for code in f.traced_code for name in code.co_names)
    sentinels = _sentinels(asked, mentioned)
    reader = _Reader(asked, guarded, sentinels)
    return {
        "asked": {cls: sorted(names) for cls, names in sorted(asked.items())},
        "guarded": sorted(guarded),
        "globals": sorted({name for names in sentinels.values() for name in names}),
        "places": state.record(tracer.model, reader)[0] if frames else [],
    }


def state_difference(saved: Mapping[str, Any], model: Any) -> str | None:
    """Where ``model`` first differs from the model that ``saved`` is of."""
    places = [state.Place(*each) for each in saved.get("places", ())]
    reader = _Reader({}, (), _sentinels(saved.get("asked", ()), set(saved.get("globals", ()))))
    for found in state.differences(places, model, reader, []):
        parent, step, _, fact = places[found.place]
        if step == _NAMES:
            if extra := set(found.value.split()) - set(fact.strip("'").split()):
                where = f"{state.path_of(places, parent)}.{min(extra)}".removeprefix(".")
                return f"its {where} is there, and absent in the file"
        elif step not in state.HOOK_STEPS:  # the number of a module's hooks is guarded
            return f"its {found.sentence} as in the file"
    return None


@dataclass
class _Reader:
    asked: Mapping[str, set[str]]
    guarded: Collection[str]
    sentinels: Mapping[int, list[str]]

    def parts(self, value: Any) -> dict[str, Any]:
        parts = state.parts_of(value, name_of_key=describe)
        if parts and not isinstance(value, _READ_WHOLE):
            parts[_NAMES] = " ".join(sorted(step[1:] for step in parts if step[1:].isidentifier()))
        return parts

    def steps(self, value: Any, parts: dict[str, Any]) -> Iterable[str] | None:
        names = self.asked.get(describe(type(value)), set())
        is_module = isinstance(value, torch.nn.Module)
        if isinstance(value, _READ_WHOLE) or (callable(value) and not names and not is_module):
            return None
        steps = {f".{name}" for name in names}
        if is_module:
            steps |= {*state.HOOK_STEPS, "._modules", ".forward"}
        if "__dict__" in names:
            steps |= parts.keys()
        kept = (s for s in steps if s[1:] not in self.guarded or not _is_data(parts.get(s, ...)))
        return sorted(kept)

    def fact(self, value: Any, keys: Collection[str] | None) -> str:
        if isinstance(value, torch.Tensor):
            return "a tensor"
        if id(value) in self.sentinels:
            return " and ".join(self.sentinels[id(value)])
        return state.outline_of(value, keys)


def _is_data(value: Any, depth: int = 8) -> bool:
    """Whether ``value`` is only numbers, text and tensors. Dynamo guards those that it uses."""
    if type(value) in _CONTAINERS:
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_data(each, depth - 1) for each in items)
    return value is not ... and (state.is_plain(value) or isinstance(value, torch.Tensor))


def _sentinels(classes: Iterable[str], names: set[str]) -> dict[int, list[str]]:
    """The bare objects among the globals beside ``classes``. Only names tell such apart."""
    found: dict[int, list[str]] = {}
    for module in sorted(classes):
        while module and module not in sys.modules:
            module = module.rpartition(".")[0]
        space = getattr(sys.modules.get(module), "__dict__", {})
        for name in sorted(names & space.keys()):
            if type(space[name]) is object and name not in found.get(id(space[name]), ()):
                found.setdefault(id(space[name]), []).append(name)
    return found
