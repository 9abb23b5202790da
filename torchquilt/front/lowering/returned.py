"""Give a returned tensor its whole gradient, also where the graph went on to use it.

To autograd, the outputs of a compiled graph do not depend on each other. So an output that was
computed from others gets a node of its own, with an edge to each of them. That node only passes
its gradient on, unless someone is watching one of those others: with a hook, ``retain_grad`` or
``autograd.grad``. Then it does its part of the backward itself, in eager.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchquilt._compat import autograd, engine
from torchquilt.front.lowering.rerun import ForwardCall, gradients_of, required
from torchquilt.regions.effects import memory_of, viewed_by
from torchquilt.regions.program import results_of

_WHY = "the gradient of a tensor that it returns and also uses"


class Outputs(NamedTuple):
    """Differentiable outputs that share memory, by position, and those that they are made from."""

    positions: Sequence[int]
    made_from: Sequence[int]


def related_outputs(forward: Graph, described: Sequence[Any], info: Sequence[Any]) -> list[Outputs]:
    """The outputs in the order in which they are made; none if there is only one.

    AOTAutograd has ``described`` each result of ``forward``, and has ``info`` on each output.
    """
    at: dict[Node, set[int]] = defaultdict(set)
    in_memory: dict[Node, set[int]] = defaultdict(set)
    for node, each in zip(results_of(forward), described, strict=False):
        is_output = isinstance(each, autograd.PlainAOTOutput) and info[each.idx].requires_grad
        if is_output and node.op != "placeholder":
            at[node].add(each.idx)
            in_memory[memory_of(node)].add(each.idx)
    if sum(map(len, at.values())) < 2:
        return []
    related = []
    behind: dict[Node, set[int]] = {}
    for node in forward.nodes:
        found = set().union(*(behind[each] for each in node.all_input_nodes))
        if viewed_by(node) is None:
            # After a write in place, a reader may have a view of its own.
            found.update(*(in_memory.get(memory_of(each), ()) for each in node.all_input_nodes))
        if node in in_memory:
            related.append(Outputs(sorted(in_memory[node]), sorted(found)))
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        behind[node] = set() if is_size else at.get(node, found)
    return related


class _Hooks(OrderedDict[int, Callable[[Tensor], Any]]):
    """A tensor's hooks. Eager would not call one for an output that gets no gradient."""

    def __setitem__(self, key: int, hook: Callable[[Tensor], Any]) -> None:
        super().__setitem__(key, _Hook(hook))


@dataclass
class _Hook:
    function: Callable[[Tensor], Any]

    def __call__(self, gradient: Tensor | None) -> Any:
        return None if gradient is None else self.function(gradient)

    @property
    def reads_gradient(self) -> bool:
        """FSDP hooks every output, only to learn that the backward has begun."""
        home = getattr(getattr(self.function, "func", self.function), "__module__", None)
        return not str(home).startswith("torch.distributed.")


class Returned:
    """The outputs of one call. It holds none of them, as they hold it."""

    def __init__(self, related: Sequence[Outputs], call: ForwardCall | None) -> None:
        self._related, self._call = related, call
        self._watchers: dict[int, tuple[weakref.ref[Tensor], weakref.ref[_Hooks]]] = {}
        self._task: int | None = None
        self._in_eager: set[int] = set()
        self._gradients: list[list[Tensor | None]] = []

    def linked(self, results: Sequence[Any]) -> list[Any]:
        """``results``, each with an edge to those that it was made from."""
        results = list(results)
        for positions, made_from in self._related:
            sources = [results[i] for i in made_from]
            links: dict[Tensor, Tensor] = {}
            for i in positions:
                if (own := results[i]).grad_fn is None:
                    continue
                if sources:
                    base = engine.base_of(own)
                    if base not in links:
                        links[base] = _link()((self, i, made_from, base is not own), base, *sources)
                    own = links[base] if base is own else engine.same_view_of(own, links[base])
                    results[i] = own
                self._watchers[i] = weakref.ref(own), weakref.ref(engine.hooks_of(own, _Hooks))
        return results

    def take_gradients(self) -> list[list[Tensor | None]]:
        """What the links have found for the graph's inputs in the backward that is running."""
        found, self._gradients = self._gradients, []
        return found if found and self._task == engine.current_backward() else []

    def backward(
        self, position: int, made_from: Sequence[int], is_base: bool, gradient: Tensor
    ) -> list[Tensor | None]:
        """The gradients of the compiled graph's own output, and of those that it was made from."""
        if self._task != (task := engine.current_backward()):
            self._task, self._in_eager, self._gradients = task, self._after_watched(), []
        if position not in self._in_eager:
            return [gradient, *[None] * len(made_from)]
        inputs, results = required(self._call, _WHY).run_again(_WHY)
        output = engine.base_of(results[position]) if is_base else results[position]
        sources = [results[i] for i in made_from]
        with contextlib.ExitStack() as stack:
            for source in sources:
                if source.grad_fn is not None:
                    stack.enter_context(source.grad_fn.register_prehook(_stop(source.output_nr)))
            found = gradients_of([output], [gradient], [*sources, *inputs])
        self._gradients.append(found[len(sources) :])
        return [None, *found[: len(sources)]]

    def _after_watched(self) -> set[int]:
        """The outputs that were made from one whose gradient someone will see."""
        is_asked_for = engine.asked_for()
        reached = set()
        for position, (tensor_ref, hooks_ref) in self._watchers.items():
            tensor, hooks = tensor_ref(), hooks_ref() or _Hooks()
            is_hooked = any(getattr(hook, "reads_gradient", True) for hook in hooks.values())
            if is_hooked or (tensor is not None and (tensor.retains_grad or is_asked_for(tensor))):
                reached.add(position)
        after: set[int] = set()
        for positions, made_from in self._related if reached else ():
            if not reached.isdisjoint(made_from):
                reached.update(positions)
                after.update(positions)
        return after


def _stop(number: int) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return lambda gradients: tuple(None if i == number else g for i, g in enumerate(gradients))


@functools.cache
def _link() -> Callable[..., Tensor]:
    """Made on first use, since hiding its backward from Dynamo imports Dynamo."""

    class Link(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, place: tuple[Any, ...], output: Tensor, *_: Tensor) -> Tensor:
            ctx.place = place
            ctx.set_materialize_grads(False)
            return output.detach()

    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        returned, *place = ctx.place
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *returned.backward(*place, gradient)

    Link.backward = staticmethod(torch.compiler.disable(backward))  # type: ignore[method-assign]
    return Link.apply
