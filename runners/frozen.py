"""Let a model replay the captures that it has, while it learns, records and counts nothing."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchquilt.runners.buffers.inputs import signature
from torchquilt.runners.cache import Slot
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.runners.policy.plan import OutputMode
from torchquilt.runners.uncaptured import Uncaptured


@contextlib.contextmanager
def attributes_kept(objects: Iterable[Any]) -> Iterator[None]:
    """Undo the block's assignments to the attributes of ``objects``."""
    before = [(vars(each), vars(each).copy()) for each in objects]
    try:
        yield
    finally:
        for members, kept in before:
            for name in members.keys() - kept.keys():
                del members[name]
            members.update(kept)


@contextlib.contextmanager
def frozen(model: ModelCaptures, missed: list[str], *, replays: bool) -> Iterator[None]:
    """A region that no capture serves runs plain, and its name is added to ``missed``.

    Without ``replays`` none is served.
    """
    slots, replayers = model.cache.slots, model.replayers.values()
    with attributes_kept([model, model.cache, *replayers, *slots, *(s.capture for s in slots)]):
        vars(model)["show"] = lambda *_: None
        for replayer in replayers:
            vars(replayer)["recorder"] = _NoRecorder(replayer.region.name, missed)
            if not replays:
                replayer.slots_by_key = {}
        yield


def returns_views(model: ModelCaptures) -> bool:
    """Whether a replay would overwrite results that the user may still hold."""
    return any(OutputMode.VIEW in each.plan.outputs for each in model.replayers.values())


class _NoRecorder:
    def __init__(self, name: str, missed: list[str]) -> None:
        self._name, self._missed = name, missed

    def record(self, args: Sequence[Any]) -> Uncaptured:
        self._missed.append(self._name)
        return Uncaptured(None)

    def still_needs_copies(self, slot: Slot, args: Sequence[Any]) -> bool:
        return signature(slot.pick(args)) == slot.layouts
