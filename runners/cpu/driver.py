"""Record and replay on the CPU, with a CUDA graph's semantics."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch

from torchquilt._compat import cpu
from torchquilt.errors import QuiltError
from torchquilt.runners.cpu import arena, recorder
from torchquilt.runners.cpu.constants import fold_constants
from torchquilt.runners.cpu.in_place import update_in_place
from torchquilt.runners.cpu.kernel import listener
from torchquilt.runners.cpu.launch_list import LaunchList
from torchquilt.runners.cpu.library import library
from torchquilt.runners.cpu.pointwise import to_launches
from torchquilt.runners.cpu.trace import Step, View, flatten, replace
from torchquilt.runners.driver import GraphDriver, Recording


class CpuPool:
    """One arena, as large as its largest recording needs. It holds nothing between replays."""

    def __init__(self) -> None:
        self._memory = torch.UntypedStorage(0)
        self._recordings: WeakSet[CpuRecording] = WeakSet()

    @property
    def bytes(self) -> int:
        """The arena's size."""
        return self._memory.nbytes()

    def enter(self, recording: "CpuRecording") -> torch.UntypedStorage:
        """The arena, grown for ``recording`` if need be. The others move when next replayed."""
        if recording.arena_bytes > self.bytes:
            for other in list(self._recordings):
                other.unbind()
            self._memory = torch.UntypedStorage(recording.arena_bytes)
        self._recordings.add(recording)
        return self._memory

    def leave(self, recording: "CpuRecording") -> None:
        """Forget ``recording``. The arena is freed with the last one."""
        self._recordings.discard(recording)
        if not self._recordings:
            self._memory = torch.UntypedStorage(0)


class CpuRecording(Recording):
    """Steps on fixed buffers. Outputs own their memory, and intermediates lie in a pool's arena."""

    def __init__(self, steps: Sequence[Step], results: Sequence[Any], pool: CpuPool) -> None:
        self.bytes = 0
        for view in flatten(results):
            if isinstance(view, View) and view.buffer.storage is None:
                view.buffer.storage = torch.UntypedStorage(view.buffer.bytes)
                self.bytes += view.buffer.bytes
        self.outputs = replace(list(results), View, View.tensor)
        self._library = library.load()
        self.steps, constant_bytes = fold_constants(update_in_place(steps))
        if self._library is not None:
            self.steps = to_launches(self.steps, self._library)
        self.arena_bytes = arena.plan(self.steps)
        self.bytes += constant_bytes + self.arena_bytes
        self._pool: CpuPool | None = pool
        self._launches: LaunchList | None = None
        self._bind()

    def replay(self) -> None:
        (self._launches or self._bind()).run()

    def release(self) -> None:
        if self._pool is not None:
            self._pool.leave(self)
        self._pool, self._launches, self.steps, self.outputs, self.bytes = None, None, [], (), 0

    def unbind(self) -> None:
        """Let go of the pool's arena, until the next replay."""
        self._launches = None

    def _bind(self) -> LaunchList:
        if self._pool is None:
            raise QuiltError("This recording was released. Record it again to replay it.")
        with torch.inference_mode(False), cpu.DisableTorchFunction():
            self._launches = launches = LaunchList(
                self.steps, self._pool.enter(self), self._library
            )
        return launches


class CpuDriver(GraphDriver):
    """Resolves views and plans buffers once, then replays the kernels into those buffers."""

    _prepared = False

    def new_pool(self, device: torch.device) -> CpuPool:
        return CpuPool()

    def is_capturing(self, device: torch.device) -> bool:
        return listener.get() is not None

    def warm_up(
        self, function: Callable[..., Sequence[Any]], args: Sequence[Any], device: torch.device
    ) -> Sequence[Any]:
        if not self._prepared:
            self._prepared = True
            library.prepare()
        return function(*args)

    def record(
        self,
        function: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        device: torch.device,
        pool: CpuPool | None,
    ) -> CpuRecording:
        with torch.inference_mode(False), torch.no_grad(), cpu.DisableAutocast():
            steps, results = recorder.trace(function, args)
            return CpuRecording(steps, results, pool or CpuPool())
