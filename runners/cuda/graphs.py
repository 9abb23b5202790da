"""Begin and end ``torch.cuda.CUDAGraph`` captures, and recover from one that fails."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchquilt._compat import capture as private
from torchquilt.runners.collector import collector_paused
from torchquilt.runners.cuda.streams import on_side_stream
from torchquilt.runners.driver import DeviceUnusable


@contextlib.contextmanager
def fit_for_a_pool(device: torch.device) -> Iterator[None]:
    """For work that allocates in a pool: keep out of it all that would outlive the work."""
    caching = torch.is_autocast_cache_enabled()
    with on_side_stream(device), collector_paused():
        try:
            torch.set_autocast_cache_enabled(False)
            private.clear_cublas_workspaces()
            yield
        finally:
            torch.set_autocast_cache_enabled(caching)
            private.clear_cublas_workspaces()


class Graphs:
    """Work as CUDA graphs in one pool. There is one graph, unless the work calls ``split``."""

    def __init__(self, device: torch.device, pool: Any) -> None:
        self._device, self._pool = device, pool
        self.graphs: list[torch.cuda.CUDAGraph] = []
        #: What a replay calls, in order.
        self.steps: list[Callable[[], object]] = []
        self._is_open = False

    def capture(self, work: Callable[[], Any]) -> Any:
        """Record ``work``, and return what it does."""
        # The generator allocates its seed at the first capture, and writes to it at each replay.
        with fit_for_a_pool(self._device), torch.inference_mode(False), torch.no_grad():
            try:
                self._begin()
                results = work()
                self._end()
            except BaseException:
                # The first error says more than this one, or than a warning of an empty graph.
                with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                    self._end()
                self.reset()
                raise
        return results

    def split(self, between: Callable[[], object]) -> None:
        """End the graph here. A replay calls ``between``, and then launches the next one."""
        self._launch_something()
        self._end()
        self.steps.append(between)
        self._begin()
        self._launch_something()

    def reset(self) -> None:
        """Destroy the graphs. CUDA lets a launch that is under way finish."""
        for graph in self.graphs:
            graph.reset()
        self.graphs, self.steps = [], []

    def capture_nothing(self) -> None:
        """Record the least that torch accepts."""
        self.capture(self._launch_something)

    def _launch_something(self) -> None:
        """torch warns of an empty graph."""
        torch.zeros(1, device=self._device)

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a data loader that pins memory in its thread would spoil this.
        try:
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        except RuntimeError:
            self._recover(began=False)
            raise
        self._is_open = True
        self.graphs.append(graph)
        self.steps.append(graph.replay)

    def _end(self) -> None:
        """End a capture, which CUDA demands even of one that has failed."""
        if self._is_open:
            self._is_open = False
            try:
                self.graphs[-1].capture_end()
            except RuntimeError:
                self._recover(began=True)
                raise

    def _recover(self, began: bool) -> None:
        """Before 2.13, torch's allocator and generator go on as if the capture had not ended."""
        if torch.__version__ >= "2.13":
            return
        try:
            if began:
                private.end_allocate_to_pool(self._device.index, self._pool)
                private.release_pool(self._device.index, self._pool)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            self._launch_something()
            graph.capture_end()
        except RuntimeError as error:
            raise DeviceUnusable(
                f"torch {torch.__version__} could not recover from a failed CUDA capture, and its "
                f"generator and allocator may now be unusable: {error}"
            ) from error
