"""On each call, add to a graph's inputs the tensors that its passes own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchquilt._compat.fields import version_of
from torchquilt.regions.scope import Scope
from torchquilt.runners import stamps
from torchquilt.transforms.toolkit.derived import writes
from torchquilt.transforms.toolkit.derived.derivation import Derivation, Derived, place
from torchquilt.transforms.toolkit.derived.gradients import refusing, tracked
from torchquilt.transforms.toolkit.derived.store import Kept, Store, check_kinds, has_values

#: After this many calls in a row that derived the same tensor again, the user is told.
_PATIENCE = 3
_COMPARED = (
    "a weight is compared with a copy on every call, because its memory is shared or is not "
    "torch's own; replace it with a clone"
)
_IN_VAIN = (
    "a tensor is derived again on every call, because other code takes its weight's address each "
    "time; torch.no_grad() avoids that within one graph"
)


@dataclass
class Owned:
    """The inputs that come after a graph's own: ``tensors``, then ``derived``."""

    #: The buffers and parameters that passes added.
    tensors: list[Tensor] = field(default_factory=list)
    derived: list[Derived] = field(default_factory=list)
    #: The dtypes, shapes and devices that each derivation's results were traced with.
    kinds: dict[Derivation, str] = field(default_factory=dict)
    #: The positions of the followed weights that the graph also reads, and returns no view of.
    also_read: list[int] = field(default_factory=list)
    #: The positions of the results that the model gives a gradient.
    differentiable: list[int] = field(default_factory=list)

    def around(self, run: Callable[..., Any], scope: Scope, *, trains: bool) -> Callable[..., Any]:
        """``run``, taking the graph's own inputs alone. ``trains``: it has a backward."""
        if self.derived:
            return _Supply(self, run, scope, trains)
        return (lambda *inputs: run(*inputs, *self.tensors)) if self.tensors else run


class _Found(NamedTuple):
    """What one call found out, which serves the next while no weight has changed."""

    #: For each derived input, where its value is.
    results: list[tuple[Kept, int]]
    unmarked: dict[int, Tensor]
    places: list[Any]
    stamp: stamps.Stamp[Sequence[Tensor]]
    latest: int
    versions: list[int]

    def are_as_found(self, weights: Sequence[Tensor]) -> bool:
        return all(map(writes.is_marked, weights)) and self.places == list(map(place, weights))


class _Supply:
    def __init__(self, owned: Owned, run: Callable[..., Any], scope: Scope, trains: bool) -> None:
        self._owned, self._run, self._scope, self._trains = owned, run, scope, trains
        self._store = Store.of(scope)
        self._positions = sorted({i for each in owned.kinds for i in each.positions})
        self._found: _Found | None = None
        self._made_in_vain = self._calls_in_vain = 0

    def __call__(self, *inputs: Any) -> Any:
        owned, found = self._owned, self._found
        weights = tuple([inputs[position] for position in self._positions])
        if found is None or not _is_valid(found, weights):
            found = self._found = self._find(inputs, weights)
            self._tell_if_slow(found, inputs)
        else:
            self._calls_in_vain = 0
        given = [*inputs, *owned.tensors]
        for position, weight in found.unmarked.items():
            given[position] = weight
        values = [kept.values[item] for kept, item in found.results]
        if self._trains:
            values = tracked(owned.derived, values, inputs)
        results = self._run(*given, *values)
        if owned.differentiable:
            return refusing(owned.derived, values, inputs, results, owned.differentiable)
        return results

    def _find(self, inputs: Sequence[Any], weights: Sequence[Tensor]) -> _Found:
        owned, kept = self._owned, {}
        with writes.LOCK:
            for derivation, kinds in owned.kinds.items():
                each = kept[derivation] = self._store.current(derivation, inputs)
                each.is_read = True
                check_kinds(derivation, each.values, kinds)
            results = [(kept[derivation], item) for derivation, item in owned.derived]
            # A backward could outlive the memory of a tensor that owns none.
            read = [] if self._trains else owned.also_read
            unmarked = {position: writes.unmarked(inputs[position]) for position in read}
            places, versions = list(map(place, weights)), _versions(weights, results)
            stamp = stamps.of_tensors()
            return _Found(results, unmarked, places, stamp, writes.latest(), versions)

    def _tell_if_slow(self, found: _Found, inputs: Sequence[Any]) -> None:
        before, self._made_in_vain = (
            self._made_in_vain,
            sum(k.made_in_vain for k, _ in found.results),
        )
        self._calls_in_vain = self._calls_in_vain + 1 if self._made_in_vain > before else 0
        for (derivation, _), (kept, _) in zip(self._owned.derived, found.results, strict=True):
            weights = [inputs[position] for position in derivation.positions]
            if not all(map(writes.is_marked, filter(has_values, weights))):
                return self._scope.fall_back(derivation.transform, _COMPARED)
            if kept.made_in_vain and self._calls_in_vain >= _PATIENCE:
                return self._scope.fall_back(derivation.transform, _IN_VAIN)


def _is_valid(found: _Found, weights: Sequence[Tensor]) -> bool:
    return (
        found.latest == writes.latest()
        and found.stamp.passes(found.are_as_found, weights)
        and found.versions == _versions(weights, found.results)
    )


def _versions(weights: Sequence[Tensor], results: Sequence[tuple[Kept, int]]) -> list[int]:
    made = [version_of(kept.values[item]) if kept.values else -1 for kept, item in results]
    return [*map(writes.version, weights), *made]
