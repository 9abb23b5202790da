"""Bind steps to memory, with each run of native steps as one call."""

import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from torchquilt._compat import core, cpu
from torchquilt.runners.cpu import dropout, python_steps
from torchquilt.runners.cpu.kernel import Kernel, launch
from torchquilt.runners.cpu.library import Library
from torchquilt.runners.cpu.trace import Step, View

_DROPOUT = torch.ops.aten.native_dropout.default


class LaunchList:
    """``steps``, ready to run in ``arena``. It keeps alive the memory and code that they use."""

    def __init__(
        self, steps: Sequence[Step], arena: torch.UntypedStorage, library: Library | None
    ) -> None:
        self._keepalive = (steps, arena, library)
        self._calls: list[Callable[[], object]] = []
        self._in_python = not all(map(_is_native, steps))
        for native, run in itertools.groupby(steps, _is_native):
            if native:
                self._calls += _launches(run, arena, library)
            else:
                self._calls += [_bound(step, arena, library) for step in run]
        opaque = (not isinstance(step.function, (Kernel, core.OpOverload)) for step in steps)
        # An opaque callable may use autograd inside, so it needs the dispatcher whole.
        self._guard = torch.no_grad if any(opaque) else cpu.BelowAutograd

    def run(self) -> None:
        """Do every step."""
        if self._in_python:
            with self._guard(), cpu.DisableAutocast():
                for call in self._calls:
                    call()
        else:
            for call in self._calls:
                call()


def _is_native(step: Step) -> bool:
    return isinstance(step.function, Kernel)


def _bound(
    step: Step, arena: torch.UntypedStorage, library: Library | None
) -> Callable[[], object]:
    call = python_steps.bind(step, arena)
    if library is not None and step.function is _DROPOUT:
        return dropout.bind(step, arena, library, call)
    return call


def _launches(
    steps: Iterable[Step], arena: torch.UntypedStorage, library: Library | None
) -> list[Callable[[], object]]:
    launches = []
    for step in steps:
        kernel: Any = step.function
        words = [arg.address(arena) if type(arg) is View else arg for arg in step.args]
        launches.append((kernel, kernel.pack(*[0 if word is None else word for word in words])))
    if library is None:
        return [partial(launch, kernel.entry, words) for kernel, words in launches]
    # The layout that tq_replay reads: an entry, a count and that many words; at the end, zero.
    parts = (bytes((ctypes.c_int64 * 2)(k.address, len(w) // 8)) + w for k, w in launches)
    return [partial(launch, library.replay, b"".join(parts) + bytes(8))]
