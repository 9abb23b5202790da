"""Bind steps to memory, with each run of native steps as one call."""

import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from torchquilt._compat import core, cpu
from torchquilt.runners.cpu import dropout, python_steps
from torchquilt.runners.cpu.kernel import Kernel
from torchquilt.runners.cpu.library import Library
from torchquilt.runners.cpu.trace import Step, View

_DROPOUT = torch.ops.aten.native_dropout.default


class LaunchList:
    """``steps``, ready to run in ``arena``. It keeps alive the memory and code that they use."""

    def __init__(
        self, steps: Sequence[Step], arena: torch.UntypedStorage, library: Library | None
    ) -> None:
        self._keepalive = (steps, arena, library)
        #: To be called in order. A native one returns None, or the message of an error as bytes.
        self.calls: list[Callable[[], object]] = []
        for native, run in itertools.groupby(steps, _is_native):
            if native:
                self.calls += _launches(run, arena, library)
            else:
                self.calls += [_bound(step, arena, library) for step in run]
        opaque = (not isinstance(step.function, (Kernel, core.OpOverload)) for step in steps)
        # An opaque callable may use autograd inside, so it needs the dispatcher whole.
        guard = torch.no_grad if any(opaque) else cpu.BelowAutograd
        #: What to enter around the calls. Native ones need nothing.
        self.guard = None if all(map(_is_native, steps)) else guard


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
        return [partial(kernel.entry, words) for kernel, words in launches]
    # The layout that tq_replay reads: an entry, a count and that many words; at the end, zero.
    parts = (bytes((ctypes.c_int64 * 2)(k.address, len(w) // 8)) + w for k, w in launches)
    return [partial(library.replay, b"".join(parts) + bytes(8))]
