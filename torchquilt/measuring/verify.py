"""Whether a compiled model gives eager's result, and if not, where it first goes wrong."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torchquilt.compiled import Compiled
from torchquilt.errors import QuiltWarning
from torchquilt.measuring import stand_ins
from torchquilt.measuring.call import repeatable
from torchquilt.measuring.observation import (
    Difference,
    Observation,
    Observer,
    differences,
    without_gradients,
)
from torchquilt.plugins.testing import culprit
from torchquilt.plugins.testing.strangers import Spy, Stranger, first_stranger
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.regions.source import modules_of, source_of
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.transforms.toolkit.transform import Stage, Transform
from torchquilt.views.gather import source_data
from torchquilt.views.listing import op_name
from torchquilt.views.verification import Verification

#: A warm-up, a capture, and a replay of what was captured earlier.
_CALLS = 3
_STALE = (
    "Compiled again with the same passes, it is right. So something that this one has kept is "
    "out of date: a pass has frozen a value that changed since. Compile it again."
)


def verify(fast: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Compare ``fast(*args, **kwargs)`` with eager, and find the first op that differs.

    It compares the result, what the call writes to, the random state and, with gradients
    enabled, the gradients. To find the pass at fault it compiles the model again with fewer of
    them. Neither ``fast``, the model, the arguments nor the random state is changed.

    Args:
        fast: a compiled model, or a method of one such as ``fast.generate``.
    """
    compiled = stand_ins.compiled_in(fast, "tq.verify")
    with repeatable((compiled.original, fast), args, kwargs) as (call, state):
        trial = _Trial(compiled, fast, Observer(call, state))
        difference, is_whole = trial.as_it_is()
        if not (difference or is_whole):
            difference = trial.through(stand_ins.copy_of(compiled), _CALLS)
        error = trial.error
        if difference is None:
            return Verification(True, error, trial.tolerance, compared=len(trial.expected))
        with warnings.catch_warnings(action="ignore", category=QuiltWarning):
            return trial.blame(difference, error)


class _Trial:
    """One call, eager's observation of it, and the ways to make it compiled."""

    def __init__(self, compiled: Compiled, function: Callable[..., Any], observer: Observer):
        self._compiled, self._function, self._observer = compiled, function, observer
        with stand_ins.in_place_of(compiled, stand_ins.uncompiled(compiled)):
            self.expected = observer.observe(function)
        self.tolerance = observer.tolerance(self.expected)
        #: The largest error so far.
        self.error = 0.0
        #: The number of the call that is running.
        self.now = 1
        #: The regions that the model as it is has run for this call, in order.
        self._ran: list[Region] = []

    def as_it_is(self, spy: Spy | None = None, replays: bool = True) -> tuple[str | None, bool]:
        """How the model itself differs, and whether that call was all that a steady one does."""
        compiled, scope = self._compiled, self._compiled._scope
        if not scope.programs:
            return None, False

        def watch(step: Region, function: RegionCallable, args: Sequence[Any]) -> Any:
            self._ran.append(step)
            program = scope.programs[step.name.rpartition(".")[0]]
            return spy.run(program, step, function, *args) if spy else function(*args)

        self.now, backward = 1, not stand_ins.awaits_backward(scope)
        replays = replays and not stand_ins.would_overwrite(compiled)
        with stand_ins.frozen(compiled, replays=replays) as missed:
            scope.watcher = watch
            found = self._observer.observe(self._function, backward=backward)
        expected = self.expected if backward else without_gradients(self.expected)
        return self._difference(found, expected), not missed and len(expected) == len(self.expected)

    def through(self, stand_in: Compiled, calls: int) -> str | None:
        """How the first of these calls that differs does, with ``stand_in`` as the model."""
        with stand_ins.in_place_of(self._compiled, stand_in):
            for self.now in range(1, calls + 1):
                found = self._observer.observe(self._function)
                if difference := self._difference(found, self.expected):
                    return difference
        return None

    def blame(self, difference: str, error: float) -> Verification:
        """Find the pass and the op."""
        found = culprit.search(self._attempt, list(self._compiled.pipeline), lambda: self.now)
        if found is not None:
            transform, stranger, note = found.transform, found.stranger, ""
            if transform is None:
                note = "It differs with no pass at all: in tracing, or from one call to the next."
        else:
            good, bad, note = Spy(lambda: self.now), Spy(lambda: self.now), _STALE
            self._attempt([good], 1)
            self.as_it_is(bad)
            stranger = first_stranger(good, bad)
            captures = self._compiled._scope.state.get(ModelCaptures)
            is_replay = captures and not self.as_it_is(replays=False)[0]
            transform = captures.runner if captures and is_replay else None
        node = stranger.node if stranger else None
        modules = modules_of(node) if node else ()
        return Verification(
            *(False, error, self.tolerance),
            difference=difference,
            transform=None if transform is None else str(transform.name),
            region=stranger and (self._renamed(stranger) if found else stranger.region),
            op=op_name(node) if node else None,
            module=modules[-1].path if modules else None,
            line=source_data(source_of(node)) if node else None,
            note=note,
        )

    def _attempt(self, passes: Sequence[Transform], calls: int | None = None) -> str | None:
        # Only a pass that wraps can make a later call differ from the first.
        wraps = any(each.stage is Stage.WRAP and not isinstance(each, Spy) for each in passes)
        options = {"dynamic": True} if any(each.is_dynamic for each in self._ran) else {}
        stand_in = stand_ins.compiled_again(self._compiled, passes, **options)
        return self.through(stand_in, calls or (_CALLS if wraps else 1))

    def _renamed(self, stranger: Stranger) -> str:
        """A stand-in numbers its graphs from 0. The model may have traced others before these."""
        graph, _, rest = stranger.region.partition(".")
        own = list(dict.fromkeys(each.name.partition(".")[0] for each in self._ran))
        index = int(graph.removeprefix("g"))
        return f"{own[index]}.{rest}" if index < len(own) else stranger.region

    def _difference(self, found: Observation, expected: Observation) -> str | None:
        every: list[Difference] = list(differences(found, expected))
        self.error = max(self.error, *(each.error for each in every))
        return next((str(each) for each in every if each.error > self.tolerance), None)
