"""Record and replay on the CPU, with a CUDA graph's semantics."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from torchquilt._compat import cpu, views
from torchquilt.errors import QuiltError
from torchquilt.runners.cpu import arena, recorder
from torchquilt.runners.cpu.constants import fold_constants
from torchquilt.runners.cpu.in_place import update_in_place
from torchquilt.runners.cpu.kernel import listener
from torchquilt.runners.cpu.launch_list import LaunchList
from torchquilt.runners.cpu.library import library
from torchquilt.runners.cpu.memory import CpuPool, machine_memory, trim_heap
from torchquilt.runners.cpu.pointwise import to_launches
from torchquilt.runners.cpu.trace import Step, View, flatten, region_starts, replace
from torchquilt.runners.driver import GraphDriver, MovableRecording

#: The part of the machine's memory that a model's captures may hold by default.
_OF_MACHINE = 0.25
#: A smaller recording leaves too little behind in the heap to be worth trimming it.
_WORTH_TRIMMING = 1 << 22


class CpuRecording(MovableRecording):
    """Steps on fixed buffers. Outputs are pinned in a pool, and intermediates lie in its arena."""

    def __init__(self, steps: Sequence[Step], results: Sequence[Any], pool: CpuPool) -> None:
        buffers = dict.fromkeys(v.buffer for v in flatten(results) if isinstance(v, View))
        made = [buffer for buffer in buffers if buffer.storage is None]
        sizes = [buffer.bytes for buffer in made]
        for buffer, block in zip(made, pool.take(sizes), strict=True):
            buffer.storage = block
        self.outputs = replace(list(results), View, View.tensor)
        self._library = library.load()
        self.steps, self.own_bytes = fold_constants(update_in_place(steps))
        if self._library is not None:
            self.steps = to_launches(self.steps, self._library)
        self.steps, self._starts = _without_marks(self.steps)
        self.arena_bytes = arena.plan(self.steps)
        self.bytes = sum(sizes) + self.own_bytes + self.arena_bytes
        self._pool: CpuPool | None = pool
        self._launches: LaunchList | None = None
        self._parts: list[tuple[str, Callable[[], object]]] = []
        self._bind()

    def replay(self) -> None:
        if not (views.is_profiling() and len(self._starts) > 1):
            return _run(self._launches or self._bind())
        for name, run in self.parts():
            with views.ProfilerRange(name):
                run()

    def parts(self) -> Sequence[tuple[str, Callable[[], object]]]:
        if not self._parts:
            ends = [*(start for _, start in self._starts), len(self.steps)][1:]
            self._parts = [
                (name, partial(_run, self._bound(self.steps[start:end])))
                for (name, start), end in zip(self._starts, ends, strict=True)
            ]
        return self._parts

    def move(self, places: Mapping[torch.UntypedStorage, torch.UntypedStorage]) -> None:
        for buffer in {view.buffer for step in self.steps for view in step.views()}:
            if buffer.storage is not None:
                buffer.storage = places.get(buffer.storage, buffer.storage)
        self.unbind()

    def release(self) -> None:
        if self._pool is not None:
            self._pool.leave(self)
        self._pool, self._launches, self.steps, self.outputs, self.bytes = None, None, [], (), 0
        self._parts = []

    def unbind(self) -> None:
        """Let go of the pool's arena, until the next replay."""
        self._launches, self._parts = None, []

    def _bind(self) -> LaunchList:
        self._launches = launches = self._bound(self.steps)
        return launches

    def _bound(self, steps: Sequence[Step]) -> LaunchList:
        if self._pool is None:
            raise QuiltError("This recording was released. Record it again to replay it.")
        with torch.inference_mode(False), cpu.DisableTorchFunction():
            return LaunchList(steps, self._pool.enter(self), self._library)


def _without_marks(steps: Sequence[Step]) -> tuple[list[Step], list[tuple[str, int]]]:
    """The steps that do work, and the position among them at which each region starts."""
    work: list[Step] = []
    starts = []
    for step in steps:
        if step.function is region_starts:
            starts.append((step.args[0], len(work)))
        else:
            work.append(step)
    return work, starts


def _run(launches: LaunchList) -> None:
    if launches.guard is None:
        return _call_each(launches.calls)
    with launches.guard(), cpu.DisableAutocast():
        _call_each(launches.calls)


def _call_each(calls: Sequence[Callable[[], object]]) -> None:
    torch.get_num_threads()  # as in ``kernel.launch``
    for call in calls:
        if type(message := call()) is bytes:
            raise RuntimeError(message.decode(errors="replace"))


class CpuDriver(GraphDriver):
    """Resolves views and plans buffers once, then replays the kernels into those buffers."""

    takes_closures = True
    _prepared = False

    def new_pool(self, device: torch.device) -> CpuPool:
        return CpuPool()

    def spare_memory(self, device: torch.device, held: int, foreseen: int) -> float:
        return _OF_MACHINE * machine_memory()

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
            recording = CpuRecording(steps, results, pool or CpuPool())
        if recording.bytes >= _WORTH_TRIMMING:
            trim_heap()
        return recording
