"""The memory that a model's recordings share on the CPU."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

import torch
from torch import UntypedStorage

from torchquilt.runners.buffers.memory import PoolMemory
from torchquilt.runners.cpu.arena import Space, aligned

#: The most room that a new slab leaves for larger shapes. Pages cost nothing until written.
_MOST_SLACK = 1 << 30
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class ArenaUser(Protocol):
    """A recording, as its pool sees it."""

    arena_bytes: int

    def unbind(self) -> None:
        """Let go of the pool's arena, until the next replay."""


class CpuPool(PoolMemory):
    """Slabs for inputs and outputs, which never move, and one arena for intermediates."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._arena = UntypedStorage(0)
        self._recordings: WeakSet[ArenaUser] = WeakSet()
        self._slabs: list[tuple[UntypedStorage, Space]] = []
        #: Where each pinned block lies, by its address.
        self._pinned: dict[int, tuple[Space, int, int]] = {}

    @property
    def bytes(self) -> int:
        """The arena's size."""
        return self._arena.nbytes()

    def reserved(self) -> int:
        return self.bytes + sum(space.size for _, space in self._slabs)

    def take(self, sizes: Sequence[int]) -> list[UntypedStorage]:
        return [self._take(size, sum(sizes)) if size else UntypedStorage(0) for size in sizes]

    def _take(self, size: int, wanted: int) -> UntypedStorage:
        room = aligned(size)
        for slab, space in self._slabs:
            if space.has_room(room, slab.nbytes()):
                break
        else:
            slack = min(3 * max(wanted, self.reserved()), _MOST_SLACK)
            slab, space = UntypedStorage(room + slack), Space()
            self._slabs.append((slab, space))
        start = space.take(room)
        block: UntypedStorage = slab[start : start + size]
        self._pinned[block.data_ptr()] = space, start, start + room
        return block

    def unpin(self, block: UntypedStorage) -> bool:
        if place := self._pinned.pop(block.data_ptr(), None):
            space, start, end = place
            space.free(start, end)
        return True

    def enter(self, recording: ArenaUser) -> UntypedStorage:
        """The arena, grown for ``recording`` if need be. The others move when next replayed."""
        if recording.arena_bytes > self.bytes:
            for other in list(self._recordings):
                other.unbind()
            self._arena = UntypedStorage(recording.arena_bytes)
        self._recordings.add(recording)
        return self._arena

    def leave(self, recording: ArenaUser) -> None:
        """Forget ``recording``. The arena is freed with the last one."""
        self._recordings.discard(recording)
        if not self._recordings:
            self._arena = UntypedStorage(0)


def trim_heap() -> None:
    """Give freed pages back to the system, where the C library is one that would keep them.

    A recording's small objects outlive the tensors that lay between them, and glibc fills those
    holes with nothing larger.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@cache
def machine_memory() -> int:
    """The bytes of main memory that this process may use."""
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.is_file()]
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(text) for text in texts if text.isdigit())])
