"""The side stream on which everything in a pool is allocated, and the streams that read loans."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from torchquilt._compat import capture as private
from torchquilt.runners.driver import RECORDING

#: The attribute of a lent storage that holds the set of its readers' streams.
READERS = "torchquilt_readers"


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process: the allocator reuses a pool's memory only within a stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Move to the side stream, in order with the caller's stream."""
    # Without the lock, one thread's work would be recorded into another's capture.
    with RECORDING, torch.cuda.device(device):
        caller, side = torch.cuda.current_stream(device), side_stream(device)
        side.wait_stream(caller)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            caller.wait_stream(side)


class RecordStreamListener:
    """While one lives, ``Tensor.record_stream`` on a lent tensor is noted for its loan.

    A caller may drop a tensor that another stream still reads, once it has told the allocator.
    Lent memory never goes back to the allocator, so the next replay must be told instead.
    """

    _shared: weakref.ref[RecordStreamListener] | None = None

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._library.impl("record_stream", _note_stream, "BackendSelect", with_keyset=True)

    @classmethod
    def shared(cls) -> RecordStreamListener:
        """The listener of this process."""
        listener = cls._shared() if cls._shared else None
        if listener is None:
            listener = cls()
            cls._shared = weakref.ref(listener)
        return listener


def _note_stream(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
    if tensor.layout is torch.strided and tensor.is_cuda:
        readers = getattr(tensor.untyped_storage(), READERS, None)
        if readers is not None:
            place = {n: getattr(stream, n) for n in ("stream_id", "device_index", "device_type")}
            readers.add(torch.cuda.Stream(**place))
    below = keys & private.keys_after(private.DispatchKey.BackendSelect)
    torch.ops.aten.record_stream.default.redispatch(below, tensor, stream)
