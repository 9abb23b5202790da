"""Memory that captures share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from torchquilt.runners.buffers.layout import storage_id
from torchquilt.runners.buffers.loans import Ledger, Loan, ReplayLoan
from torchquilt.runners.buffers.memory import PoolMemory
from torchquilt.runners.driver import GraphDriver


class Pool:
    """A driver's pool. Its captures share their input, intermediate and output memory.

    A capture may write anywhere in it, except to the loans that were out when it was recorded.
    So it replays only while no other loan is out.
    """

    def __init__(self, driver: GraphDriver, device: torch.device) -> None:
        self.driver, self.device = driver, device
        self.handle = driver.new_pool(device)
        self.memory = self.handle if isinstance(self.handle, PoolMemory) else PoolMemory(device)
        self.loans = Ledger(driver, device)
        self._pinned: list[ReplayLoan] = []

    def can_record(self) -> bool:
        """Whether a recording that is made now would keep out of every loan that is out."""
        return all(loan.pinned for loan in self.loans.still_out())

    def make_way(self) -> frozenset[Loan]:
        """Get ready for new work. Returns the loans that it will keep out of."""
        self.loans.take_turn()
        spared = frozenset(self.loans.still_out())
        for loan in self._pinned:
            if loan not in spared:
                loan.unpin()
        self._pinned = [loan for loan in self._pinned if loan in spared]
        return spared

    def saved_in(self, args: Sequence[Any], static: Sequence[int]) -> dict[int, UntypedStorage]:
        """Give up to a recording the activations that it is lent from here, by their positions."""
        ids = {i: storage_id(args[i]) for i in static} if self.memory.reuses_inputs else {}
        blocks: dict[int, UntypedStorage] = {}
        for loan in self._pinned:
            if not (loan.is_result or set(ids.values()).isdisjoint(loan.storage_ids)):
                loan.pinned = False
                blocks.update(zip(loan.storage_ids, loan.blocks(), strict=True))
        return {i: blocks[storage] for i, storage in ids.items() if storage in blocks}

    def note_recorded(self, blocks: Sequence[UntypedStorage], loans: Sequence[ReplayLoan]) -> None:
        """A recording needs ``blocks`` only during a replay, and ``loans`` while they are out."""
        for block in blocks:
            self.memory.unpin(block)
        for loan in loans:
            loan.note_idle()
        self._pinned += loans

    def close(self) -> None:
        """Its last capture is gone. What is still on loan lives on until it is dropped."""
        self.loans, self._pinned = Ledger(self.driver, self.device), []
        self.memory.close()

    def borrow(
        self,
        work: Callable[[], Sequence[Any]],
        split: Callable[[Sequence[Any]], tuple[list[Any], list[Loan]]],
    ) -> tuple[Sequence[Any], bool]:
        """Run uncaptured ``work`` here. Also says whether the pool's captures are still valid.

        ``split`` takes its results, and says which of them stay here, on loan.
        """
        self.make_way()
        made, is_clean = self.memory.borrow(work)
        results, loans = split(made)
        for loan in loans:
            self.memory.note_readers(
                [results[i].untyped_storage() for i in loan.held()], loan.queues
            )
        self.loans.lend(loans)
        return results, is_clean
