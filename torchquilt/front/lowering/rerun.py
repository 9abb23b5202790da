"""Run a forward again in eager, for the gradients that its compiled backward cannot give.

A compiled backward is one node of autograd's graph. It has no derivative of its own, shows nothing
of what lies between its outputs, and frees all that was saved at once. So each call keeps what it
takes to repeat it: its inputs, which are mostly alive anyway, and the random state.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchquilt._compat import autograd, engine
from torchquilt.errors import QuiltError
from torchquilt.front.lowering.unused import whole
from torchquilt.regions.effects import draws, is_ordered, is_random, packet_of
from torchquilt.regions.port import NAME, ORIGIN, Origin
from torchquilt.regions.program import Program, results_of
from torchquilt.runners.padding.draws import is_drawn_unpadded

aten = torch.ops.aten
#: A larger activation is not kept alive by a graph that has only had ordinary backwards.
SMALL_BYTES = 2**20
_BATCH_NORMS = (aten._native_batch_norm_legit_functional, aten._batch_norm_with_update_functional)


class Recipe:
    """What each call of one graph must keep. Make it where the graph is traced."""

    def __init__(self, traced: Program, forward: Graph, mutated: Collection[int]) -> None:
        self.traced, self.forward, self.mutated = traced, forward, mutated
        nodes = traced.placeholders
        self.tensors = [
            i for i, n in enumerate(nodes) if torch.is_tensor(n.meta.get("example_value"))
        ]
        self.unchanged = [i for i in self.tensors if i not in mutated]
        self.arguments = [i for i in self.unchanged if nodes[i].meta.get(ORIGIN) is Origin.ARGUMENT]
        #: The mutated inputs whose old values a result depends on.
        self.copied = sorted(inputs_behind(results_of(forward)).intersection(mutated))
        self.generators = _generators(forward)
        self.grad_mode = torch.is_grad_enabled()
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in _devices(forward))} - {"meta"}
        ]
        #: Whether a call was ever run again. None until the first backward.
        self.is_needed: bool | None = None


class ForwardCall:
    """One call of a graph, from just before it runs until its backward is done."""

    def __init__(self, recipe: Recipe, inputs: Sequence[Any]) -> None:
        self.recipe = recipe
        self._inputs: list[Any] = list(inputs)
        self._versions = engine.versions([inputs[i] for i in recipe.unchanged])
        #: For an input that is kept in another form, a tensor that shares its version.
        self._witnesses: dict[int, Tensor] = {}
        self._states = [_state_of(generator) for generator in recipe.generators]
        self._is_drawn_unpadded = is_drawn_unpadded(recipe.forward)
        self._again: tuple[list[Any], Sequence[Any]] | None = None
        for i in recipe.arguments:
            self._keep_argument(i, inputs[i])
        for i in recipe.copied:
            self._inputs[i] = inputs[i].clone() if self._can_afford(inputs[i]) else _lost
        for i in recipe.mutated:
            if self._inputs[i] is inputs[i] and inputs[i].requires_grad and not inputs[i].is_leaf:
                self._inputs[i] = inputs[i].clone()  # The write gives it a new history.

    def _can_afford(self, tensor: Tensor) -> bool:
        small = tensor.numel() * tensor.element_size() <= SMALL_BYTES
        return small or self.recipe.is_needed is not False

    def _keep_argument(self, position: int, tensor: Tensor) -> None:
        """Never the tensor itself: after ``x += model(x)`` it would keep its own history alive."""
        if not tensor.requires_grad:
            self._inputs[position] = tensor.detach()
        elif tensor.is_leaf:
            return
        elif self._can_afford(tensor) and type(tensor) is Tensor and tensor.layout is torch.strided:
            self._witnesses[position] = tensor.detach()
            self._inputs[position] = aten._unsafe_view.default(tensor, tensor.shape)
        else:
            self._inputs[position] = weakref.ref(tensor)

    def release(self) -> None:
        """No backward will follow."""
        self._inputs, self._witnesses, self._again = [], {}, None
        self.recipe.is_needed = bool(self.recipe.is_needed)

    def forget_run(self) -> None:
        """A double backward may have freed the graph of the last eager run."""
        self._again = None

    def run_again(self, why: str, used: Collection[int] = ()) -> tuple[list[Any], Sequence[Any]]:
        """The inputs and the results of an eager run. Only the ``used`` outputs need be right."""
        recipe = self.recipe
        recipe.is_needed = True
        recipe.traced.scope.fall_back(recipe.traced.name, f"it runs again in eager, for {why}")
        if self._again is None:
            kept = self._kept_inputs(why, used)
            with autograd.outside_vmap(), torch.enable_grad(), self._as_it_was():
                # Autograd stops at these, and so runs none of the caller's graph or hooks.
                inputs = [aten.alias(x) if getattr(x, "requires_grad", False) else x for x in kept]
                given = [x.clone() if i in recipe.mutated else x for i, x in enumerate(inputs)]
                torch.set_grad_enabled(recipe.grad_mode)
                results = torch.compiler.disable(recipe.traced.graph_module.forward)(*given)
            _silence_idle_functions(results, inputs)
            self._again = inputs, [*results, *given]
        return self._again

    def _kept_inputs(self, why: str, used: Collection[int]) -> list[Any]:
        recipe = self.recipe
        start = f"{recipe.traced.name} must run its forward again for {why}, but"
        if self._is_drawn_unpadded:
            raise QuiltError(
                f"{start} that would draw for the padded shape. Give Buckets same_dropout=False."
            )
        if not self._inputs and recipe.tensors:
            raise QuiltError(f"{start} an earlier backward freed it. Give that retain_graph=True.")
        kept: list[Any] = [
            x() if isinstance(x, weakref.ref) or x is _lost else x for x in self._inputs
        ]
        if any(kept[i] is None for i in recipe.tensors) or any(s is None for s in self._states):
            raise QuiltError(
                f"{start} it did not keep a large input, which no earlier call needed. "
                "It keeps them from now on, so repeat this step."
            )
        now = engine.versions([self._witnesses.get(i, kept[i]) for i in recipe.unchanged])
        pairs = zip(recipe.unchanged, self._versions, now, strict=True)
        changed = {i for i, before, after in pairs if before != after}
        results = results_of(recipe.forward)
        if changed and (changed := changed & inputs_behind([results[i] for i in used] or results)):
            name = recipe.traced.placeholders[min(changed)].meta.get(NAME, "an input")
            raise QuiltError(f"{start} {name} was changed in place since. Change a clone of it.")
        return kept

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self.recipe.autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            for generator, state in zip(self.recipe.generators, self._states, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield


def required(call: ForwardCall | None, why: str) -> ForwardCall:
    """``call``, or an error if its graph cannot run again."""
    if call is None:
        raise QuiltError(
            f"A graph must run again in eager for {why}, but it was loaded or copied, changes "
            "inputs that overlap, or has weights that a pass gave it. Use fast.original, or "
            "tq.compile(fast.original)."
        )
    return call


def gradients_of(
    outputs: Sequence[Tensor], given: Sequence[Tensor], inputs: Sequence[Any]
) -> list[Tensor | None]:
    """The gradient of each input, or None. It has a history if the running backward makes one."""
    wanted = [i for i, each in enumerate(inputs) if getattr(each, "requires_grad", False)]
    pairs = [pair for pair in zip(outputs, given, strict=True) if pair[0].requires_grad]
    found: dict[int, Any] = {}
    if wanted and pairs:
        gradients = torch.autograd.grad(
            [output for output, _ in pairs],
            [inputs[i] for i in wanted],
            [gradient for _, gradient in pairs],
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        found = dict(zip(wanted, gradients, strict=True))
    return list(map(found.get, range(len(inputs))))


def inputs_behind(results: Sequence[Any]) -> set[int]:
    """The positions of the inputs whose values these nodes of an ATen graph are computed from."""
    pending = [node for node in results if isinstance(node, Node)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        # In training, batch norm's result does not depend on the running statistics.
        skipped = node.args[3:5] if packet_of(node) in _BATCH_NORMS else ()
        new = {each for each in node.all_input_nodes if each not in skipped} - seen
        seen |= new
        pending += new
    described = (node.meta.get("desc") for node in seen if node.op == "placeholder")
    return {getattr(whole(each), "idx", -1) for each in described}


def _silence_idle_functions(results: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Have a custom backward that gets no gradient give none, as if it had not been reached."""
    seen = {None, *(getattr(each, "grad_fn", None) for each in inputs)}
    pending: list[Any] = [getattr(each, "grad_fn", None) for each in results]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_hook(_none_for_none)


def _none_for_none(made: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[None, ...] | None:
    return (None,) * len(made) if all(each is None for each in given) else None


def _devices(graph: Graph) -> set[torch.device]:
    values = (node.meta.get("val") for node in graph.nodes)
    return {value.device for value in values if isinstance(value, Tensor)}


def _generators(graph: Graph) -> list[torch.Generator]:
    if not any(draws(node) or (is_ordered(node) and not is_random(node)) for node in graph.nodes):
        return []
    known = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    on_gpus = [known[each.index] for each in _devices(graph) if each.type == "cuda" and known]
    return [torch.default_generator, *on_gpus]


def _state_of(generator: torch.Generator) -> Any:
    in_capture = (
        generator is not torch.default_generator and torch.cuda.is_current_stream_capturing()
    )
    return None if in_capture else generator.get_state()


def _lost() -> None:
    """Stands for an input as a dead weak reference does."""
