"""Run a model eagerly and compiled, and compare all that a caller could notice."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt._compat import core
from torchquilt.errors import QuiltError

#: ``tq.compile``, which this layer may not import.
Compile = Callable[[Any, Any], Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Trial:
    """A model, the calls to make, and how close is close enough."""

    model: Any
    calls: list[Call]
    gradients: bool = True
    rtol: float | None = None
    atol: float | None = None
    #: The number of the call that is running.
    now: int = 0

    def eager(self) -> dict[str, Any]:
        """What the calls do to a copy of the model."""
        model = self._copy()
        return self._observe(model, model)

    def compiled(self, compile: Compile, transforms: Any) -> tuple[Any, dict[str, Any]]:
        """A compiled copy of the model, and what the calls do to it."""
        model = self._copy()
        fast = compile(model, transforms)
        return fast, self._observe(fast, model)

    def difference(self, found: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
        """The first thing that is not as eager has it."""
        for what in {**expected, **found}:
            if what not in found or what not in expected:
                return f"{what} exists only {'in eager' if what in expected else 'when compiled'}"
            if problem := self.mismatch(found[what], expected[what]):
                return f"{what} differs from eager's. {problem}"
        return None

    def mismatch(self, found: Any, expected: Any) -> str | None:
        """How two values differ, if they do."""
        if not (torch.is_tensor(found) and torch.is_tensor(expected)):
            same = type(found) is type(expected) and found == expected
            if same or not (isinstance(found, float) and isinstance(expected, float)):
                return None if same else f"It is {found!r}, not {expected!r}."
            found, expected = torch.tensor(found), torch.tensor(expected)
        rtol, atol = _TOLERANCES.get(expected.dtype, (0.0, 0.0))
        if rtol:
            rtol = rtol if self.rtol is None else self.rtol
            atol = atol if self.atol is None else self.atol
        try:
            torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return " ".join(str(error).split())
        return None

    def _copy(self) -> Any:
        return copy.deepcopy(self.model) if isinstance(self.model, torch.nn.Module) else self.model

    def _observe(self, run: Any, model: Any) -> dict[str, Any]:
        # Outputs are kept as returned and compared at the end, so that a later call which
        # overwrites one is caught.
        seen: dict[str, Any] = {}
        for number, call in enumerate(self.calls, 1):
            self.now = number
            given = core.pytree.tree_map_only(torch.Tensor, _twin(), call)
            with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
                torch.manual_seed(number)
                noticed = dict(self._call(run, model, given))
            seen.update((f"In call {number}, {what}", value) for what, value in noticed.items())
        return seen

    def _call(self, run: Any, model: Any, given: Call) -> Iterator[tuple[str, Any]]:
        is_module = isinstance(model, torch.nn.Module)
        if is_module:
            model.zero_grad()
        with torch.set_grad_enabled(self.gradients and torch.is_grad_enabled()):
            outputs = _leaves("output", run(*given[0], **given[1]))
        yield from outputs.items()
        inputs = {**_leaves("args", given[0]), **_leaves("kwargs", given[1])}
        generator = torch.Generator().manual_seed(0)
        # Weighted, because the plain sum of a softmax or a norm has no gradient to get wrong.
        terms = [
            (out * torch.rand(out.shape, generator=generator).to(out.device)).real.sum()
            for out in outputs.values()
            if torch.is_tensor(out) and out.requires_grad and self.gradients
        ]
        if terms:
            torch.autograd.backward(terms)
        state = dict([*model.named_parameters(), *model.named_buffers()]) if is_module else {}
        for name, value in {**inputs, **state}.items():
            if torch.is_tensor(value):
                yield f"{name} after the call", value.detach().clone()
                if value.requires_grad and value.is_leaf and terms:
                    grad = torch.zeros_like(value) if value.grad is None else value.grad
                    yield f"the gradient of {name}", grad
        yield "the random state", torch.get_rng_state()
        if torch.cuda.is_available():
            yield "the random state of CUDA", torch.cuda.get_rng_state()


_TOLERANCES = {
    **dict.fromkeys((torch.float64, torch.complex128), (1e-7, 1e-7)),
    **dict.fromkeys((torch.float32, torch.complex64), (1e-4, 1e-5)),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 1e-2),
}


def calls_of(inputs: Any, count: int) -> list[Call]:
    """``count`` calls with different values, so that one which replays stale inputs is caught."""
    if count < 1:
        raise QuiltError(f"calls must be at least 1, not {count}.")
    if callable(inputs):
        return [_as_call(inputs()) for _ in range(count)]
    call = _as_call(inputs)
    return [core.pytree.tree_map_only(torch.Tensor, _twin(0.9**i), call) for i in range(count)]


def _as_call(inputs: Any) -> Call:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if hasattr(inputs, "args") and hasattr(inputs, "kwargs"):  # a tq.Example
        return tuple(inputs.args), dict(inputs.kwargs or {})
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def _twin(scale: float = 1.0) -> Callable[[torch.Tensor], torch.Tensor]:
    """Copies tensors with their strides, and with the memory that they share still shared."""
    memo: dict[int, Any] = {}
    scaled: set[int] = set()

    def twin(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in memo:
            plain = tensor.detach()
            new = copy.deepcopy(plain, memo)
            storage = new.untyped_storage() if new.layout is torch.strided else None
            if (
                storage
                and scale != 1
                and new.is_floating_point()
                and storage.data_ptr() not in scaled
            ):
                scaled.add(storage.data_ptr())
                new.new_empty(0).set_(storage).mul_(scale)
            memo[id(tensor)] = new.requires_grad_(tensor.requires_grad)
        found: torch.Tensor = memo[id(tensor)]
        return found

    return twin


def _leaves(root: str, tree: Any) -> dict[str, Any]:
    leaves, _ = core.pytree.tree_flatten_with_path(tree)
    return {
        root + core.pytree.keystr(path): leaf
        for path, leaf in leaves
        if leaf is None or isinstance(leaf, torch.Tensor | bool | int | float | str)
    }
