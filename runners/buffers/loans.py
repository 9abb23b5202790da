"""Outputs that lie in a pool while someone else uses them."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from operator import call
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat.fields import identity_of
from torchquilt.runners.buffers.layout import related
from torchquilt.runners.buffers.memory import Lendable, PoolMemory
from torchquilt.runners.driver import GraphDriver


class Loan:
    """Some outputs of one region. Nothing may overwrite them until they are back."""

    def __init__(self, region: str, is_result: bool) -> None:
        #: The name of the region that made them.
        self.region = region
        #: Whether the caller has them. Otherwise a later region or the backward does.
        self.is_result = is_result
        #: Whether a recording that is made now would keep out of their memory.
        self.pinned = True
        #: The streams on which the borrower may have queued work on them.
        self.queues: set[Any] = set()

    def held(self) -> list[int]:
        """The positions of the outputs that have not come back."""
        raise NotImplementedError

    def is_open(self) -> bool:
        """Whether any of them has not come back."""
        return bool(self.held())


class PlainLoan(Loan):
    """The outputs of one uncaptured run. They come back by being freed."""

    def __init__(self, region: str, is_result: bool, outputs: Mapping[int, Tensor]) -> None:
        super().__init__(region, is_result)
        self._storages = {i: weakref.ref(each.untyped_storage()) for i, each in outputs.items()}

    def held(self) -> list[int]:
        return [i for i, storage in self._storages.items() if storage() is not None]

    def held_bytes(self) -> int:
        """The memory of the outputs that have not come back."""
        storages = {storage() for storage in self._storages.values()}
        return sum(storage.nbytes() for storage in storages if storage is not None)


class ReplayLoan(Loan):
    """Outputs that each replay of one capture lends."""

    def __init__(
        self,
        region: str,
        is_result: bool,
        groups: Sequence[tuple[Lendable, dict[int, Tensor]]],
        memory: PoolMemory,
    ) -> None:
        super().__init__(region, is_result)
        # The recording's own tensors are kept, so that its release changes no count of uses.
        self._groups, self._memory = groups, memory
        self.positions = [i for _, outputs in groups for i in outputs]
        self.tensors = [
            t for (front, _), outputs in groups for t in related(front, outputs.values())
        ]
        self.storage_ids = [identity_of(lendable.front) for lendable, _ in groups]
        #: Tensors that are kept until the next look, so that autograd copies them into ``.grad``.
        self.shielded: list[Tensor] = []
        self._probes_by_group = [memory.probes(lendable.front, is_result) for lendable, _ in groups]
        self._probes = [probe for each in self._probes_by_group for probe in each]
        memory.note_readers([lendable.front for lendable, _ in groups], self.queues)
        self._idle: list[object] = []

    def note_idle(self) -> None:
        """Take the present state for that of a loan which is back."""
        self._idle = list(map(call, self._probes))

    def is_open(self) -> bool:
        self.shielded = []
        return list(map(call, self._probes)) != self._idle

    def held(self) -> list[int]:
        idle = iter(self._idle)
        groups = zip(self._groups, self._probes_by_group, strict=True)
        changed = (
            (outputs, [p() != next(idle) for p in probes]) for (_, outputs), probes in groups
        )
        return [i for outputs, changes in changed if any(changes) for i in outputs]

    def blocks(self) -> list[torch.UntypedStorage]:
        """What was allocated for them, in the order of ``storage_ids``."""
        return [lendable.block for lendable, _ in self._groups]

    def unpin(self) -> None:
        """Let later recordings use the memory. The loan must be back."""
        unpinned = [self._memory.unpin(block) for block in self.blocks()]
        self.pinned = not any(unpinned)


class Ledger:
    """The loans that are out on one pool, and the stream that used it last."""

    def __init__(self, driver: GraphDriver, device: torch.device) -> None:
        self._driver, self._device = driver, device
        self._has_queues = type(driver).follow is not GraphDriver.follow
        self._queue: Any = None
        self._out: set[Loan] = set()

    def take_turn(self) -> None:
        """Queue the caller's next work behind the last use of the pool."""
        if self._has_queues:
            self._queue = self._driver.follow(self._device, self._queue)

    def lend(self, loans: Sequence[Loan]) -> None:
        """Note that the latest work has filled these."""
        for loan in loans:
            loan.queues.add(self._queue)
            self._out.add(loan)

    def still_out(self, besides: Collection[Loan] = ()) -> set[Loan]:
        """The loans that have not come back, of those not among ``besides``."""
        found = self._out.difference(besides)
        for loan in [loan for loan in found if not loan.is_open()]:
            found.remove(loan)
            self._out.remove(loan)
            # The borrower has let go, but what it queued may not have run yet.
            while self._has_queues and loan.queues:
                self._driver.follow(self._device, loan.queues.pop())
        return found
