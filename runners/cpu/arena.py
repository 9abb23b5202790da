"""Place intermediates in one block of memory, reusing the space of those that are dead."""

import bisect
from collections.abc import Sequence

from torchquilt.runners.cpu.trace import Buffer, Step

#: A cache line, and the widest vector that a kernel loads.
ALIGNMENT = 64


def aligned(size: int) -> int:
    """``size``, rounded up to whole cache lines."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan(steps: Sequence[Step]) -> int:
    """Give a ``start`` to each buffer that has no storage, and return the arena's size."""
    lives: dict[Buffer, list[int]] = {}
    for i, step in enumerate(steps):
        for view in step.views():
            if view.buffer.storage is None and view.buffer.bytes:
                lives.setdefault(view.buffer, [i, i])[1] = i
    events = [
        (when, ends, buffer) for buffer, life in lives.items() for ends, when in enumerate(life)
    ]
    space = Space()
    for _, ends, buffer in sorted(events, key=lambda event: event[:2]):
        size = aligned(buffer.bytes)
        if ends:
            space.free(buffer.start, buffer.start + size)
        else:
            buffer.start = space.take(size)
    return space.size


class Space:
    """A best-fit allocator over a block that grows at its end."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def has_room(self, size: int, capacity: int) -> bool:
        """Whether taking ``size`` would leave the block within ``capacity``."""
        gaps = self._gaps
        top = gaps[-1][0] if gaps and gaps[-1][1] == self.size else self.size
        return top + size <= capacity or any(end - start >= size for start, end in gaps)

    def take(self, size: int) -> int:
        """The start of ``size`` free bytes."""
        gaps = self._gaps
        fitting = [(end - start, i) for i, (start, end) in enumerate(gaps) if end - start >= size]
        if not fitting:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == self.size else self.size
            self.size = start + size
            return start
        i = min(fitting)[1]
        start, end = gaps[i]
        gaps[i : i + 1] = [(start + size, end)] if start + size < end else []
        return start

    def free(self, start: int, end: int) -> None:
        """Give back what was taken."""
        gaps = self._gaps
        i = bisect.bisect(gaps, (start, end))
        if i < len(gaps) and gaps[i][0] == end:
            end = gaps.pop(i)[1]
        if i and gaps[i - 1][1] == start:
            gaps[i - 1] = (gaps[i - 1][0], end)
        else:
            gaps.insert(i, (start, end))
