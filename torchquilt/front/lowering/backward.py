"""What stands between autograd's engine and a graph's compiled backward."""

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchquilt._compat import autograd, engine
from torchquilt._compat.fields import boxed, is_zero_tensor
from torchquilt.front.lowering.overlaps import kept_apart
from torchquilt.front.lowering.rerun import ForwardCall, Recipe, gradients_of, required
from torchquilt.front.lowering.returned import Outputs, Returned
from torchquilt.front.lowering.unused import UnusedOutputs
from torchquilt.front.lowering.zeros import take_over_zeros, with_zeros

Boxed = Callable[[list[Any]], list[Any]]
Gradients = tuple[torch.Tensor | None, ...]

#: How many choices of used outputs are remembered for each graph.
_CHOICES = 16


class Choice(NamedTuple):
    """What a backward of some of the outputs needs and leaves."""

    compiled: Boxed
    flags: list[torch.Tensor]
    #: The tensor inputs that get no gradient.
    dropped: set[int]
    #: The outputs that may have a backward of their own afterwards.
    left: frozenset[int]


@dataclass
class Pending:
    """A call whose backward is still to come."""

    call: ForwardCall | None
    returned: Returned | None
    #: Once autograd has freed the saved tensors: the outputs that eager would still take.
    left: frozenset[int] | None = None


class Backward:
    """Runs the backward that ``prepare`` returns. That is asked for when it is first needed."""

    def __init__(self, prepare: Callable[[], tuple[Boxed, UnusedOutputs]]) -> None:
        self._prepare = prepare
        self._choice = functools.lru_cache(_CHOICES)(self._choose)
        self._running = threading.local()
        #: How to run the forward again, if that can be done.
        self.recipe: Recipe | None = None
        #: AOTAutograd's description of each output of autograd's node.
        self.outputs: Sequence[Any] = ()
        self.related: Sequence[Outputs] = ()

    def boxed(self) -> Boxed:
        """The callable to give AOTAutograd."""

        def run(args: list[Any]) -> list[Any]:
            choice = self._choice(self._running.used)
            args += choice.flags
            # Its dtypes were settled by the forward, whatever the caller has switched on since.
            with autograd.DisableAutocast():
                return choice.compiled(args)

        return boxed(run)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Have each call of the whole graph keep what its backward may need."""
        recipe, related, running = self.recipe, self.related, self._running

        def run(*inputs: Any) -> Any:
            call = _recording(ForwardCall, recipe, inputs) if recipe else None
            returned = Returned(related, call) if related else None
            try:
                running.pending = Pending(call, returned)
                results = compiled(*inputs)
            finally:
                running.pending = None
            return _recording(returned.linked, results) if returned else results

        return run

    def watch(self, function: Any) -> None:
        """Hook each node that this graph's own ``torch.autograd.Function`` makes."""
        forward, backward = function.forward, function.backward

        def watched(ctx: Any, *inputs: Any) -> Any:
            ctx.quilt_pending = self._running.pending
            ctx.register_prehook(self._before)
            ctx.register_hook(self._after)
            outputs = forward(ctx, *inputs)
            ctx.quilt_blanks = take_over_zeros(ctx, outputs)
            return outputs

        chosen = torch.compiler.disable(lambda ctx, *given: self._run(ctx, given, backward))
        function.forward, function.backward = staticmethod(watched), staticmethod(chosen)

    def _run(self, ctx: Any, given: Sequence[Any], compiled: Callable[..., Any]) -> Any:
        pending, used = ctx.quilt_pending, self._running.used
        choice = self._choice(used)
        positions = {i for i, is_used in enumerate(used) if is_used}
        dropped: Collection[int] = ()
        if not positions:
            gradients = [None] * len(ctx.needs_input_grad)
        elif pending.left is not None and pending.call and positions <= pending.left:
            gradients = self._in_eager(ctx, given, positions, "a backward of its other outputs")
        elif torch.is_grad_enabled() and pending.call:
            _ = ctx.saved_tensors  # Raises as eager does, if they were freed or changed.
            gradients = self._in_eager(ctx, given, positions, "a backward with create_graph=True")
        elif any(map(_is_batched, _unboxed(given))):
            _ = ctx.saved_tensors
            required(pending.call, why := "a backward of batched gradients").forget_run()
            gradients = self._in_eager(ctx, given, positions, why)
        else:
            given = with_zeros(given, ctx.quilt_blanks)
            gradients, dropped = compiled(ctx, *map(_in_memory, given)), choice.dropped
        for more in pending.returned.take_gradients() if pending.returned else ():
            gradients, dropped = _added(gradients, dropped, more, pending.call.recipe.tensors), ()
        if not engine.keeps_graph():
            pending.left = choice.left if pending.left is None else pending.left & choice.left
            if pending.call and not pending.left:
                pending.call.release()
        self._running.dropped = dropped
        return tuple(gradients)

    def _in_eager(self, ctx: Any, given: Sequence[Any], used: set[int], why: str) -> list[Any]:
        given = _unboxed(given)
        inputs, results = ctx.quilt_pending.call.run_again(why, used)
        outputs = [_output(self.outputs[i], results, len(inputs)) for i in used]
        found = gradients_of(outputs, [given[i] for i in used], inputs)
        return [None] * (len(ctx.needs_input_grad) - len(found)) + found

    def _choose(self, used: Sequence[bool]) -> Choice:
        compiled, unused = self._prepare()
        flags, dropped = unused.flag_values(used), unused.without_gradient(used)
        return Choice(kept_apart(compiled), flags, dropped, unused.left_after(used))

    def _before(self, given: Gradients) -> None:
        """Only here can a missing gradient be told from zeros."""
        self._running.used = tuple(each is not None for each in given)

    def _after(self, gradients: Gradients, _: Gradients) -> Gradients | None:
        if dropped := self._running.dropped:
            return tuple(None if i in dropped else each for i, each in enumerate(gradients))
        return None


def _recording(function: Callable[..., Any], *args: Any) -> Any:
    """Call with gradients on. A graph that switches them on itself may be called without."""
    if torch.is_grad_enabled():
        return function(*args)
    with torch.enable_grad():
        return function(*args)


def _unboxed(given: Sequence[Any]) -> Sequence[Any]:
    return given[0] if isinstance(given[0], list) else given


def _is_batched(gradient: Any) -> bool:
    """By ``is_grads_batched=True``, or by a ``vmap`` over ``autograd.grad``."""
    is_tensor = isinstance(gradient, torch.Tensor)
    return is_tensor and (autograd.is_batched(gradient) or autograd.is_func_wrapper(gradient))


def _output(described: Any, results: Sequence[Any], inputs: int) -> torch.Tensor:
    """The tensor of an eager run that an output of autograd's node stands for."""
    if base_of := getattr(described, "base_of", None):
        return engine.base_of(_output(base_of, results, inputs))
    written = getattr(described, "mutated_input", None)
    found: torch.Tensor = results[written.idx - inputs if written else described.idx]
    return found


def _added(
    gradients: Sequence[Any], dropped: Collection[int], more: Sequence[Any], tensors: Sequence[int]
) -> list[Any]:
    """The sums. ``gradients`` begins with those of any tensors that the graph holds itself."""
    sums, own = list(gradients), len(gradients) - len(more)
    for number, i in enumerate(tensors, own):
        first, second = None if number in dropped else sums[own + i], more[i]
        sums[own + i] = second if first is None else first if second is None else first + second
    return sums


def _in_memory(gradient: Any) -> Any:
    """Kernels read memory, but autograd may stand a flag in for zeros or for a change of sign."""
    if isinstance(gradient, list):  # Newer releases box them, so that each can be freed early.
        gradient[:] = map(_in_memory, gradient)
    if not isinstance(gradient, torch.Tensor):
        return gradient
    if gradient.is_sparse:
        return gradient.to_dense()
    if is_zero_tensor(gradient):
        return torch.zeros_like(gradient)
    if gradient.is_conj() or gradient.is_neg():
        return gradient.resolve_conj().resolve_neg()
    return gradient
