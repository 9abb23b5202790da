"""Learn which results the caller keeps. The others can leave a capture without a copy.

A wrong guess costs a new capture and never a value: a pool does not replay over a loan.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from torchquilt.runners.buffers.loans import Loan, PlainLoan
from torchquilt.runners.buffers.outputs import Storages, by_storage, moved_out
from torchquilt.runners.policy.plan import OutputMode, Plan


class Lending:
    """What the caller has been seen to do with one region's results."""

    def __init__(self, region: str, plan: Plan) -> None:
        self._region, self._plan = region, plan
        self._results = {i for i, mode in enumerate(plan.outputs) if mode is not OutputMode.LEND}
        #: The positions of the results that are copied out.
        self.copied: set[int] = set()
        #: Whether a gradient is still in ``.grad`` at the next backward, as it is when they
        #: accumulate. Autograd must then add a lent one to its own copy.
        self.shields_gradients = False
        self._watched: PlainLoan | None = None

    def watch(self, results: Sequence[Any], given: Storages) -> None:
        """Follow the results of an uncaptured run."""
        if self._plan.device.type != "cpu" and not self.shields_gradients:
            groups = [each for each in by_storage(results, given) if self._has_result(each)]
            self._watched = self._loan(True, groups)

    def look(self) -> None:
        """The region is called again: what is still held of the watched run is kept."""
        watched, self._watched = self._watched, None
        if watched and (held := watched.held()):
            self._note_kept(held)

    def held_bytes(self) -> int:
        """The memory of the watched run's results that are in use."""
        return self._watched.held_bytes() if self._watched else 0

    def note_surprise(self, loan: Loan) -> None:
        """``loan`` is in the way of a replay. A second surprise ends all lending of results."""
        self._note_kept(self._results if self.copied else loan.held())

    def _note_kept(self, positions: Collection[int]) -> None:
        if self._plan.is_backward and not self.shields_gradients:
            self.shields_gradients = True
        else:
            modes = self._plan.outputs
            self.copied.update(i for i in positions if modes[i] is not OutputMode.VIEW)

    def split(self, results: Sequence[Any], given: Storages) -> tuple[list[Any], list[Loan]]:
        """The results of a run in a pool, with the kept ones copied out, and the others' loans."""
        results = list(results)
        lent: dict[bool, list[dict[int, Tensor]]] = {}
        for group in by_storage(results, given):
            is_result = self._has_result(group)
            if is_result and (self.shields_gradients or not self.copied.isdisjoint(group)):
                for i, copy in zip(group, moved_out(group.values()), strict=True):
                    results[i] = copy
            else:
                lent.setdefault(is_result, []).append(group)
        return results, [self._loan(is_result, groups) for is_result, groups in lent.items()]

    def _has_result(self, positions: Collection[int]) -> bool:
        return not self._results.isdisjoint(positions)

    def _loan(self, is_result: bool, groups: Sequence[dict[int, Tensor]]) -> PlainLoan:
        return PlainLoan(self._region, is_result, {i: t for g in groups for i, t in g.items()})
