"""Match a call to the signatures of a model that was loaded or compiled ahead of time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torchquilt._compat.fields import has_forward_hooks
from torchquilt.guards.check import Guarded, Guards
from torchquilt.guards.paths import Locals
from torchquilt.guards.spelling import ARGS, KWARGS, Spelling, respell, signature_of


class SignatureMatcher:
    """Says which signature fits a call, and gives the call's locals as that one spells them.

    It only answers: neither the call nor the signatures are changed.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._signature = model, signature_of(model)
        self._spellings: dict[Guards, Spelling | None] = {}
        self._telling_apart: dict[Guards, Guards] = {}

    def respelled(self, guards: Guards, local: Locals) -> Locals:
        """The call in the spelling that ``guards`` insist on; ``local`` itself if there is none."""
        if guards not in self._spellings:
            self._spellings[guards] = Spelling.of(guards)
        spelling, args, kwargs = self._spellings[guards], local["args"], local["kwargs"]
        if spelling is None or self._signature is None or spelling == (len(args), tuple(kwargs)):
            return local
        # A hook can tell the spellings apart.
        if len(args) != spelling.positional and has_forward_hooks(self._model):
            return local
        again = respell(self._signature, (args, kwargs), spelling)
        return local if again is None else {**local, "args": again[0], "kwargs": again[1]}

    def in_other_spelling(
        self, frames: Sequence[Guarded], local: Locals
    ) -> tuple[Guarded | None, Locals]:
        """The first of ``frames`` that accepts the call once it is spelled another way."""
        for frame in frames:
            again = self.respelled(frame.guards, local)
            if again is not local and frame.guards.holds(again):
                return frame, again
        return None, local

    def unchecked(self, frames: Sequence[Guarded], local: Locals) -> tuple[Guarded | None, Locals]:
        """The only one of ``frames``; or, of several, the one whose arguments and modes fit."""
        for frame in frames:
            again = self.respelled(frame.guards, local)
            if len(frames) == 1 or self._own_guards(frame.guards, frames).holds(again):
                return frame, again
        return None, local

    def _own_guards(self, guards: Guards, frames: Sequence[Guarded]) -> Guards:
        """Whatever tells two signatures apart must still be read."""
        if guards not in self._telling_apart:
            common = set.intersection(*(set(map(repr, each.guards.guards)) for each in frames))
            own = [
                g for g in guards.guards if g.path[:2] in (ARGS, KWARGS) or repr(g) not in common
            ]
            self._telling_apart[guards] = dataclasses.replace(guards, guards=own, distinct=())
        return self._telling_apart[guards]
