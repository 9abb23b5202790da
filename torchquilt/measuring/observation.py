"""All that a caller could notice of a call, and how far two such observations are apart."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt.artifact.state import State, random_state_kept
from torchquilt.measuring.call import Call, values_in
from torchquilt.runners.check import random_state

#: The most error that rounding explains, by the coarsest type that a model computes in.
_TOLERANCES = {torch.bfloat16: 2e-1, torch.float16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-9}
#: Values this large stand for infinity in a mask, and say nothing of a tensor's scale.
_MASKED = 1e9
_GRADIENT = "the gradient of "

Observation = dict[str, Any]


class Difference(NamedTuple):
    """How far one value is from eager's."""

    what: str
    error: float
    how: str

    def __str__(self) -> str:
        return f"{self.what} {self.how}"


class Observer:
    """Makes one call from one state, with any function."""

    def __init__(self, call: Call, state: State) -> None:
        self._call, self._state = call, state
        self._modules = [each for each in state.objects if isinstance(each, torch.nn.Module)][:1]
        self._names = self._name_tensors()

    def observe(self, function: Callable[..., Any], *, backward: bool = True) -> Observation:
        """The result, the gradients, and what became of the arguments and the model."""
        self._state.restore()
        with random_state_kept():
            result, (args, kwargs), gradients = self._call.run(function, backward=backward)
            drawn = random_state(torch.device("cpu")), random_state(self._call.timeline.device)
        self._call.timeline.take()
        after = [*values_in("args", args), *values_in("kwargs", kwargs)]
        after += [each for module in self._modules for each in module.named_buffers()]
        after += [(self._names[id(each)], each) for each in self._state.written()]
        named = zip((self._names[id(each)] for each in self._call.leaves), gradients, strict=False)
        seen = [
            *values_in("result", result),
            *((f"{name} after the call", value) for name, value in after),
            *((_GRADIENT + name, value) for name, value in named if value is not None),
            ("the random state", torch.cat(drawn)),
        ]
        # Copies, since the state is put back; on the host, so that no capture's memory is kept.
        return {k: v.detach().to("cpu", copy=True) if torch.is_tensor(v) else v for k, v in seen}

    def tolerance(self, expected: Observation) -> float:
        """The most error that rounding explains in this model."""
        device = self._call.timeline.device.type
        weights = [each for each in self._call.tensors if isinstance(each, torch.nn.Parameter)]
        types = {each.dtype for each in [*weights, *expected.values()] if torch.is_tensor(each)}
        types |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
        if device == "cuda" and torch.get_float32_matmul_precision() != "highest":
            types.add(torch.float16)  # TF32 has as many digits
        return next((most for dtype, most in _TOLERANCES.items() if dtype in types), 1e-4)

    def _name_tensors(self) -> dict[int, str]:
        """A name for each tensor, which no other has."""
        args, kwargs = self._call.arguments
        known = [*values_in("args", args), *values_in("kwargs", kwargs)]
        for module in self._state.objects:
            if isinstance(module, torch.nn.Module):
                known += [*module.named_parameters(), *module.named_buffers()]
        first = {id(value): name for name, value in reversed(known)}
        names: dict[str, int] = {}
        for index, tensor in enumerate(filter(torch.is_tensor, self._state.objects)):
            name = first.get(id(tensor), f"a tensor of shape {list(tensor.shape)}")
            names[f"{name} (tensor {index})" if name in names else name] = id(tensor)
        return {key: name for name, key in names.items()}


def differences(found: Observation, expected: Observation) -> Iterator[Difference]:
    """How far each value is from eager's, in order."""
    # A gradient is a sum that mostly cancels, so its largest element sets its scale. One that is
    # zero in theory is all rounding, and takes its scale from the others.
    peaks = {what: _peak(value) for what, value in expected.items() if what.startswith(_GRADIENT)}
    least = 0.25 * statistics.median(peaks.values()) if peaks else 0.0
    for what in {**expected, **found}:
        if what.startswith(_GRADIENT):
            zeros = torch.zeros_like(expected[what] if what in expected else found[what])
            scale = max(least, peaks.get(what, 0.0))
            yield _between(what, found.get(what, zeros), expected.get(what, zeros), scale)
        elif what in found and what in expected:
            yield _between(what, found[what], expected[what], 0.0)
        else:
            side = "in eager" if what in expected else "when compiled"
            yield Difference(what, math.inf, f"is there, or has changed, only {side}")


def without_gradients(observation: Mapping[str, Any]) -> Observation:
    """What a call with no backward would have shown."""
    return {what: value for what, value in observation.items() if not what.startswith(_GRADIENT)}


def _between(what: str, found: Any, expected: Any, least: float) -> Difference:
    if type(found) is type(expected) and isinstance(found, float | complex):
        found, expected = (torch.tensor(each, dtype=torch.complex128) for each in (found, expected))
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        same = type(found) is type(expected) and found == expected
        return Difference(
            what, 0.0 if same else math.inf, f"is {found!r:.80}, not {expected!r:.80}"
        )
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        kinds = [f"{each.dtype}{list(each.shape)}" for each in (found, expected)]
        return Difference(what, math.inf, f"is {kinds[0]}, not {kinds[1]}")
    if not (expected.is_floating_point() or expected.is_complex()):
        wrong = int((found.to_dense() != expected.to_dense()).sum())
        return Difference(what, math.inf if wrong else 0.0, f"differs in {wrong:,} elements")
    found, expected = _wide(found), _wide(expected)
    apart = (found != expected) & ~(found.isnan() & expected.isnan())
    if not apart.any():
        return Difference(what, 0.0, "is the same")
    gaps = (found[apart] - expected[apart]).abs()
    # Without a floor, a result that is zero but for rounding would count as wrong.
    floor = max(_root_mean_square(expected), least, torch.finfo(gaps.dtype).eps * 1e3)
    error = float((gaps / (expected[apart].abs() + floor)).nan_to_num(math.inf, math.inf).max())
    return Difference(what, error, f"is off by up to {float(gaps.max()):.3g}")


def _wide(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense()
    return tensor.float() if tensor.element_size() < 4 else tensor


def _sizes(tensor: Tensor) -> Tensor:
    sizes = _wide(tensor).abs()
    return sizes[sizes < _MASKED]


def _peak(tensor: Tensor) -> float:
    return float(sizes.max()) if len(sizes := _sizes(tensor)) else 0.0


def _root_mean_square(tensor: Tensor) -> float:
    return float(sizes.square().mean().sqrt()) if len(sizes := _sizes(tensor)) else 0.0
