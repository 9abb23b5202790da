"""Record and replay with ``torch.cuda.CUDAGraph``."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchquilt._compat import capture as private
from torchquilt.runners.driver import RECORDING, DeviceUnusable, GraphDriver, Recording


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process: the allocator reuses a pool's memory only within a stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Move to the side stream, in order with the caller's stream, which is yielded."""
    # Without the lock, one thread's warm-up would be recorded into another's capture.
    with RECORDING, torch.cuda.device(device):
        caller, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(caller)
        try:
            with torch.cuda.stream(side):
                yield caller
        finally:
            caller.wait_stream(side)


@contextlib.contextmanager
def _fit_for_capture() -> Iterator[None]:
    """Keep all that outlives a capture out of its pool, and frees out of the capture."""
    collecting, caching = gc.isenabled(), torch.is_autocast_cache_enabled()
    try:
        gc.disable()
        torch.set_autocast_cache_enabled(False)
        private.clear_cublas_workspaces()
        # The generator allocates its seed at the first capture, and writes to it at each replay.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        if collecting:
            gc.enable()
        private.clear_cublas_workspaces()


def _capture(work: Callable[[], Any], device: torch.device, pool: Any) -> tuple[Any, Any]:
    """A graph of ``work``, and what it returned."""
    with _on_side_stream(device), _fit_for_capture():
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a data loader that pins memory in its thread would spoil this.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            results = work()
        except BaseException as error:
            _end(graph, error)
            graph.reset()
            raise
        _end(graph, None)
    return graph, results


def _end(graph: Any, cause: BaseException | None) -> None:
    """End a capture, which CUDA demands even of one that has failed."""
    try:
        graph.capture_end()
    except RuntimeError as error:
        if torch.__version__ < "2.13":
            raise DeviceUnusable(
                f"torch {torch.__version__} cannot recover from a failed CUDA capture, and its "
                f"generator and allocator may now be unusable: {cause or error}"
            ) from (cause or error)
        if cause is None:
            graph.reset()
            raise


class CudaPool:
    """A private pool of the caching allocator."""

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        # A pool dies with its last graph, and its handle may not be used again after that.
        # This graph launches one kernel, because torch warns of an empty one.
        self.anchor, _ = _capture(lambda: torch.zeros(1, device=device), device, self.handle)


class CudaRecording(Recording):
    """One CUDA graph."""

    def __init__(self, graph: Any, outputs: Sequence[Any], device: torch.device) -> None:
        self._graph, self.outputs, self._index = graph, outputs, device.index
        self._first_stream = private.current_raw_stream(device.index)
        self._other_streams: dict[int, torch.cuda.Stream] = {}

    def replay(self) -> None:
        """Launch the graph on the caller's current stream."""
        stream = private.current_raw_stream(self._index)
        if stream != self._first_stream and stream not in self._other_streams:
            self._other_streams[stream] = torch.cuda.current_stream(self._index)
        if torch.cuda.current_device() == self._index:
            self._graph.replay()
        else:
            with torch.cuda.device(self._index):
                self._graph.replay()

    def release(self) -> None:
        """Destroy the graph. CUDA lets a launch that is under way finish."""
        with RECORDING:
            # The allocator orders the reuse of the input buffers on their first stream alone.
            for stream in self._other_streams.values():
                stream.synchronize()
            self._graph.reset()
        self.outputs, self.bytes = (), 0


class CudaDriver(GraphDriver):
    """Captures on a side stream, and replays on the caller's."""

    outputs_in_pool = True
    # cuBLAS and cuDNN make a handle for each thread, which they cannot do during a capture.
    warms_up_per_thread = True

    def new_pool(self, device: torch.device) -> CudaPool:
        """A pool that lives for as long as the result does."""
        return CudaPool(device)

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
        """Run on the side stream, so that whatever libraries set up per stream is there later."""
        with _on_side_stream(device) as caller:
            results = function(*args)
        for result in results:
            if isinstance(result, torch.Tensor) and result.is_cuda:
                result.record_stream(caller)
        return results

    def record(
        self,
        function: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        device: torch.device,
        pool: CudaPool,
    ) -> CudaRecording:
        """Capture ``function(*args)``. Nothing runs until the first replay."""
        reserved = torch.cuda.memory_reserved(device)
        graph, outputs = _capture(lambda: function(*args), device, pool.handle)
        recording = CudaRecording(graph, outputs, device)
        own = _storage_sizes(outputs).items() - _storage_sizes(args).items()
        grown = torch.cuda.memory_reserved(device) - reserved
        recording.bytes = max(grown, sum(size for _, size in own))
        return recording


def _storage_sizes(values: Sequence[Any]) -> dict[int, int]:
    storages = (value.untyped_storage() for value in values if isinstance(value, torch.Tensor))
    return {storage._cdata: storage.nbytes() for storage in storages}
