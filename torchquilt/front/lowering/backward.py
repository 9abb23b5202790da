"""What stands between autograd's engine and a graph's compiled backward."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchquilt._compat import autograd
from torchquilt.front.lowering.unused import UnusedOutputs

Boxed = Callable[[list[Any]], list[Any]]
Gradients = tuple[torch.Tensor | None, ...]

#: How many choices of used outputs are remembered for each graph.
_CHOICES = 16


class Backward:
    """Runs the backward that ``prepare`` returns. That is asked for when it is first needed."""

    def __init__(self, prepare: Callable[[], tuple[Boxed, UnusedOutputs]]) -> None:
        self._prepare = prepare
        self._choice = functools.lru_cache(_CHOICES)(self._choose)
        self._running = threading.local()

    def boxed(self) -> Boxed:
        """The callable to give AOTAutograd."""

        def run(args: list[Any]) -> list[Any]:
            compiled, flags, self._running.dropped = self._choice(self._running.used)
            args += flags
            # Its dtypes were settled by the forward, whatever the caller has switched on since.
            with autograd.DisableAutocast():
                return compiled(args)

        hidden: Any = torch.compiler.disable(run)
        hidden._boxed_call = True
        return hidden  # type: ignore[no-any-return]

    def watch(self, function: Any) -> None:
        """Hook each node that this graph's own ``torch.autograd.Function`` makes."""
        forward, backward = function.forward, function.backward

        def watched(ctx: Any, *inputs: Any) -> Any:
            ctx.register_prehook(self._before)
            ctx.register_hook(self._after)
            return forward(ctx, *inputs)

        def converted(ctx: Any, *given: Any) -> Any:
            return backward(ctx, *map(_in_memory, given))

        function.forward, function.backward = staticmethod(watched), staticmethod(converted)

    def _choose(self, used: Sequence[bool]) -> tuple[Boxed, list[torch.Tensor], set[int]]:
        compiled, unused = self._prepare()
        return compiled, unused.flag_values(used), unused.without_gradient(used)

    def _before(self, given: Gradients) -> None:
        """Only here can a missing gradient be told from zeros."""
        self._running.used = tuple(each is not None for each in given)

    def _after(self, gradients: Gradients, _: Gradients) -> Gradients | None:
        if dropped := self._running.dropped:
            return tuple(None if i in dropped else each for i, each in enumerate(gradients))
        return None


def _in_memory(gradient: Any) -> Any:
    """Kernels read memory, but autograd may stand a flag in for zeros or for a change of sign."""
    if isinstance(gradient, list):  # Newer releases box them, so that each can be freed early.
        gradient[:] = map(_in_memory, gradient)
    if not isinstance(gradient, torch.Tensor):
        return gradient
    if gradient.is_sparse:
        return gradient.to_dense()
    if autograd.is_zero_tensor(gradient):
        return torch.zeros_like(gradient)
    if gradient.is_conj() or gradient.is_neg():
        return gradient.resolve_conj().resolve_neg()
    return gradient
