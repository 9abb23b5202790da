"""Record and replay with ``torch.cuda.CUDAGraph``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchquilt._compat import capture as private
from torchquilt._compat.fields import identity_of
from torchquilt.runners.cuda.graphs import Graphs
from torchquilt.runners.cuda.memory import CudaPool, free_memory, spare_memory
from torchquilt.runners.cuda.waits import Waits
from torchquilt.runners.driver import RECORDING, GraphDriver, Recording


class CudaRecording(Recording):
    """One CUDA graph, or several with the ops that wait for the device between them."""

    def __init__(self, graphs: Graphs, outputs: Sequence[Any], device: torch.device) -> None:
        self._graphs, self.outputs, self._index = graphs, outputs, device.index
        self._first_stream = private.current_raw_stream(device.index)
        self._other_streams: dict[int, torch.cuda.Stream] = {}

    def replay(self) -> None:
        """Launch on the caller's current stream."""
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.replay()
        stream = private.current_raw_stream(self._index)
        if stream != self._first_stream and stream not in self._other_streams:
            self._other_streams[stream] = torch.cuda.current_stream(self._index)
        for step in self._graphs.steps:
            step()

    def release(self) -> None:
        """Destroy the graphs."""
        with RECORDING:
            # The allocator orders the reuse of a subclass's buffers on their first stream alone.
            for stream in self._other_streams.values():
                stream.synchronize()
            self._graphs.reset()
        self.outputs, self.bytes = (), 0


class CudaDriver(GraphDriver):
    """Captures on a side stream, and replays on the caller's."""

    # cuBLAS and cuDNN make a handle for each thread, which they cannot do during a capture.
    warms_up_per_thread = True
    takes_closures = True

    def __init__(self) -> None:
        self._waits = Waits()

    def new_pool(self, device: torch.device) -> CudaPool:
        """A pool that lives for as long as the result does."""
        return CudaPool(device)

    def spare_memory(self, device: torch.device, held: int, foreseen: int) -> float:
        """Three quarters of what the program has never needed, and at least 1% of the device."""
        return spare_memory(device, held, foreseen)

    def free_memory(self, device: torch.device) -> float:
        """What the device has left, and what the allocator has cached outside our pools."""
        return free_memory(device)

    def release_cached_memory(self, device: torch.device) -> None:
        """A pool cannot use what the allocator has cached outside it."""
        with RECORDING:
            torch.cuda.empty_cache()

    def is_capturing(self, device: torch.device) -> bool:
        """Whether the current stream of ``device`` is being captured."""
        if torch.cuda.current_device() == device.index:
            return torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(device):
            return torch.cuda.is_current_stream_capturing()

    def follow(self, device: torch.device, earlier: Any) -> Any:
        """Make the current stream wait for ``earlier``, unless they are the same."""
        if earlier is not None and earlier.cuda_stream == private.current_raw_stream(device.index):
            return earlier
        stream = torch.cuda.current_stream(device)
        if earlier is not None:
            stream.wait_stream(earlier)
        return stream

    def warm_up(
        self, function: Callable[..., Sequence[Any]], args: Sequence[Any], device: torch.device
    ) -> Sequence[Any]:
        """Run for real, and note which ops wait for the device."""
        return self._waits.watch(lambda: function(*args))

    def record(
        self,
        function: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        device: torch.device,
        pool: CudaPool,
    ) -> CudaRecording:
        """Capture ``function(*args)``. Nothing runs until the first replay."""
        graphs, reserved = Graphs(device, pool.handle), pool.reserved()
        try:
            outputs, waiting = self._waits.record(lambda: function(*args), graphs, device)
        finally:
            pool.note_change()
        recording = CudaRecording(graphs, outputs, device)
        own = _storage_sizes(outputs).items() - _storage_sizes(args).items()
        recording.bytes = max(pool.reserved() - reserved, sum(size for _, size in own))
        recording.waiting_ops = waiting
        return recording


def _storage_sizes(values: Sequence[Any]) -> dict[int, int]:
    storages = (value.untyped_storage() for value in values if isinstance(value, torch.Tensor))
    return {identity_of(storage): storage.nbytes() for storage in storages}
