"""Read a large member on several threads, straight into its tensors, and check it in stripes.

One SHA-256 of the weights takes several times as long as reading them, and cannot be shared out.
So the manifest also has a quick hash of each stripe.
"""

import contextlib
import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import xxhash

STRIPE = 16 << 20
_MAX_THREADS = 8
#: What is hashed right after it is read, while the CPU's cache has it.
_STEP = 256 << 10

#: Fills a view with the member's bytes from a position.
ReadAt = Callable[[memoryview, int], None]
#: Bytes of one stripe, and the position that they are still to be read from, if they are.
_Piece = tuple[memoryview, int | None]


class StripeHashes:
    """Hashes the stripes of a member as it is written."""

    def __init__(self) -> None:
        self._hashes: list[Any] = []
        self._position = 0

    def update(self, data: Any) -> None:
        """Add the next bytes."""
        for position, part in _cut(memoryview(data), self._position):
            if position % STRIPE == 0:
                self._hashes.append(xxhash.xxh3_64())
            self._hashes[-1].update(part)
            self._position += len(part)

    def fields(self) -> dict[str, list[str]]:
        """What the member's entry in the manifest gains."""
        return {"xxh3": [each.hexdigest() for each in self._hashes]} if self._hashes[1:] else {}


def describes(hashes: Any, size: int) -> bool:
    """Whether ``hashes``, from a manifest, has one entry for each stripe of ``size`` bytes."""
    return isinstance(hashes, list) and len(hashes) == -(-size // STRIPE)


class StripedMember:
    """A member that is being read. What ``read_into`` is given is full only after ``matches``."""

    def __init__(
        self,
        read_at: ReadAt,
        hashes: Sequence[str],
        pool: ThreadPoolExecutor,
        memory: memoryview | None,
    ) -> None:
        self._memory = memory
        self._read_at, self._expected, self._pool = read_at, hashes, pool
        self._pieces: list[_Piece] = []
        self._hashes: list[Future[str]] = []
        #: The stripes that may hold copies, which must not pile up.
        self._holding: deque[Future[str]] = deque()
        self.position = 0

    def read(self, count: int) -> bytes:
        """Exactly ``count`` more bytes."""
        while len(self._holding) > 1:
            self._holding.popleft().result()
        view = memoryview(bytearray(count))
        self._read_at(view, self.position)
        self._add(view, is_read=True)
        return bytes(view)

    def mapped(self, count: int, alignment: int) -> memoryview | None:
        """The next bytes as the file's own pages, if it is mapped and they are aligned."""
        if self._memory is None:
            return None
        view = self._memory[self.position : self.position + count]
        if len(view) < count or ctypes.addressof(ctypes.c_char.from_buffer(view)) % alignment:
            return None
        self._add(view, is_read=True)
        return view

    def read_into(self, view: memoryview) -> None:
        """Have ``view`` filled with the next bytes."""
        self._add(view, is_read=False)

    def matches(self) -> bool:
        """Once all is read: whether it is what was written."""
        if self._pieces:
            self._submit()
        return [each.result() for each in self._hashes] == self._expected

    def _add(self, view: memoryview, *, is_read: bool) -> None:
        for position, part in _cut(view, self.position):
            self._pieces.append((part, None if is_read else position))
            self.position += len(part)
            if self.position % STRIPE == 0:
                self._submit()

    def _submit(self) -> None:
        pieces, self._pieces = self._pieces, []
        self._hashes.append(self._pool.submit(self._read_stripe, pieces))
        if any(isinstance(view.obj, bytearray) for view, _ in pieces):
            self._holding.append(self._hashes[-1])

    def _read_stripe(self, pieces: list[_Piece]) -> str:
        checksum = xxhash.xxh3_64()
        for view, position in pieces:
            for start in range(0, len(view), _STEP):
                part = view[start : start + _STEP]
                if position is not None:
                    self._read_at(part, position + start)
                checksum.update(part)
        return checksum.hexdigest()


@contextlib.contextmanager
def striped(
    read_at: ReadAt, hashes: Sequence[str], memory: memoryview | None
) -> Iterator[StripedMember]:
    """A member whose threads end with the block. ``memory`` is its mapping, if it has one."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "torchquilt")
    try:
        yield StripedMember(read_at, hashes, pool, memory)
    finally:
        pool.shutdown(cancel_futures=True)


def _cut(view: memoryview, position: int) -> Iterator[tuple[int, memoryview]]:
    """``view``, which stands at ``position``, in parts that each lie in one stripe."""
    while len(view):
        room = STRIPE - position % STRIPE
        yield position, view[:room]
        position, view = position + room, view[room:]
