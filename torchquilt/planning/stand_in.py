"""A device that plays the GPU while a plan is traced, and tensors on it that take no memory."""

import copy
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from torchquilt._compat import core, views
from torchquilt.regions.source import SourceLine, users_line

M = TypeVar("M")
T = TypeVar("T")

_MAX_GUESSES = 1000


class Endless(Exception):
    """The model keeps asking for values, as a loop that waits for one does."""


class StandIn(core.FakeTensorMode):
    """Makes fake tensors. Where Python needs a tensor's values, it takes them to be ones."""

    def __init__(self, device: str) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.device = torch.device(device)
        #: The user's line for each time that values were made up.
        self.guesses: list[SourceLine | None] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return super().__torch_dispatch__(func, types, args, kwargs or {})
        except (views.DataDependentOutput, views.DynamicOutputShape):
            self.guesses.append(line_among(traceback.extract_stack()))
        if len(self.guesses) > _MAX_GUESSES:
            raise Endless("it keeps asking for the values of tensors")
        each_tensor = core.pytree.tree_map_only
        given = [leaf for leaf in core.pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        device = given[0].device
        with core.disable_current_modes():
            args, kwargs = each_tensor(torch.Tensor, _ones, (args, kwargs or {}))
            result = func(*args, **kwargs)
        with self:
            return each_tensor(torch.Tensor, lambda tensor: empty_on(tensor, device), result)

    def copy(self, model: M, inputs: T) -> tuple[M, T]:
        """Deep copies whose tensors are on this device."""
        memo: dict[int, Any] = {}
        # Blocks are traced once only if their weights are plain tensors, as meta ones are.
        with _Emptying(self.device, nullcontext() if self.device.type == "meta" else self):
            model = copy.deepcopy(model, memo)
        with _Emptying(self.device, self):
            inputs = copy.deepcopy(inputs, memo)
        return model, inputs


@contextmanager
def allowing_meta_constants() -> Iterator[None]:
    """``torch.tensor(..., device="meta")`` is never fake, which tracing would refuse."""
    settings = views.fake_settings  # this thread's
    before, settings.allow_non_fake_inputs_override = settings.allow_non_fake_inputs_override, True
    try:
        yield
    finally:
        settings.allow_non_fake_inputs_override = before


def empty_on(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor like ``tensor``, on ``device``."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def line_among(frames: Iterable[traceback.FrameSummary]) -> SourceLine | None:
    """The user's innermost line in a stack."""
    lines = (SourceLine(each.filename, each.lineno or 0, each.line or "") for each in frames)
    return users_line(line for line in lines if line.file != __file__)


def _ones(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")


class _Emptying(TorchFunctionMode):
    def __init__(self, device: torch.device, mode: Any) -> None:
        super().__init__()
        self._device, self._mode = device, mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A parameter copies itself by cloning its data.
        if func not in (torch.Tensor.__deepcopy__, torch.Tensor.clone):
            return func(*args, **kwargs or {})
        with self._mode:
            return empty_on(args[0], self._device).requires_grad_(args[0].requires_grad)
