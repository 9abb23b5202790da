"""Memory that captures share, and the order in which they may use it."""

from typing import Any

import torch

from torchquilt.runners.driver import GraphDriver
from torchquilt.runners.outputs import Loan


class Pool:
    """A driver's pool, with the loans that are out on it.

    A recording never writes to the outputs of an older one, which were allocated when it was
    made. It may write to those of a younger one, if the driver keeps outputs in the pool.
    """

    def __init__(self, driver: GraphDriver, device: torch.device) -> None:
        self.driver, self.device = driver, device
        self.handle = driver.new_pool(device)
        self._recordings = 0
        self._queue: Any = None
        #: Loans that may still be open: the age of the recording, and the queue of the borrower.
        self._loans: dict[Loan, tuple[int, Any]] = {}

    def next_place(self) -> int:
        """A new recording's place in the order of recording."""
        self._loans = {loan: lent for loan, lent in self._loans.items() if not self._repaid(loan)}
        self._recordings += 1
        return self._recordings

    def take_turn(self) -> None:
        """Queue the caller's next work behind the last use of this pool."""
        self._queue = self.driver.follow(self.device, self._queue)

    def lend(self, loan: Loan, place: int) -> None:
        """Note that the recording at ``place`` has just lent its outputs."""
        self._loans[loan] = place, self._queue

    def is_out(self, loan: Loan) -> bool:
        """Whether someone still holds what ``loan`` lent."""
        if loan in self._loans and self._repaid(loan):
            del self._loans[loan]
        return loan in self._loans

    def would_destroy(self, place: int) -> bool:
        """Whether replaying the recording at ``place`` might overwrite another's open loan."""
        if not (self._loans and self.driver.outputs_in_pool):
            return False
        younger = [loan for loan, (other, _) in self._loans.items() if other > place]
        return any(map(self.is_out, younger))

    def _repaid(self, loan: Loan) -> bool:
        if loan.is_open():
            return False
        # The borrower has let go, but what it queued may not have run yet.
        self.driver.follow(self.device, self._loans[loan][1])
        return True
