"""One recording, with the buffers that it owns, its key and its counters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt._compat import capture as private
from torchquilt.regions.display import Displayed
from torchquilt.regions.port import Port
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.runners.driver import RECORDING
from torchquilt.runners.inputs import Inputs, Uncapturable
from torchquilt.runners.outputs import Outputs
from torchquilt.runners.plan import Plan, Way
from torchquilt.runners.pool import Pool


class CaptureKey(NamedTuple):
    """What a capture is filed under in ``runner.cache``."""

    #: The name of the region, or of a run of regions such as ``g0.inf.r0-r5``.
    region: str
    #: The numbers, and the shapes, strides and dtypes of the copied inputs.
    inputs: str
    #: Counts a runner's captures. Several may have equal inputs, at other static addresses.
    number: int

    def __str__(self) -> str:
        return f"{self.region}({self.inputs}) #{self.number}"


@contextlib.contextmanager
def as_traced() -> Iterator[None]:
    """Autograd and autocast are already spelled out in an ATen graph, and must not act twice."""
    with torch.no_grad(), private.DisableAutocast():
        yield


class Capture(Displayed):
    """A region's work, recorded for one kind of input. ``CUDAGraphRunner.capture`` builds it.

    Attributes:
        key: its key in ``runner.cache``.
        region: the region, or the run of regions, that it replays.
        static_mask: for each input, whether it is used in place.
        reason: why it was captured, or captured again.
        replays: how often it has run.
        bytes: the memory that it holds: input buffers, outputs and what it added to its pool.
        copied_bytes: what each replay copies in, back and out.
    """

    def __init__(
        self,
        region: Region,
        function: RegionCallable,
        args: Sequence[Any],
        static_mask: Sequence[bool],
        plan: Plan,
        pool: Pool,
        lent: Mapping[int, torch.UntypedStorage],
        allocate: Callable[[Port, Tensor], Tensor],
    ) -> None:
        self.region, self.pool = region, pool
        self.key = CaptureKey(region.name, "", 0)
        self.reason = ""
        self.replays = 0
        tensors = [i for i, entry in enumerate(plan.entries) if entry.way is not Way.NUMBER]
        _refuse_oddities(region.inputs, args, tensors, plan.device)
        static = [i for i in tensors if static_mask[i]]
        copied = [i for i in tensors if not static_mask[i]]
        self.static_mask = tuple(map(set(static).__contains__, range(len(args))))
        # Buffers made in inference mode could not be written to outside it.
        with RECORDING, torch.inference_mode(False), as_traced():
            pool.take_turn()
            self.inputs = Inputs(region.inputs, args, static, copied, lent, allocate)
            self.inputs.copy_in(args)
            self.place = pool.next_place()
            values = self.inputs.values
            self._recording = pool.driver.record(function, values, plan.device, pool.handle)
            self.outputs = Outputs(self._recording.outputs, plan.exits, values)
        self.bytes = self.inputs.bytes + self._recording.bytes
        self.copied_bytes = self.inputs.copied_bytes + self.outputs.copied_bytes

    def is_lent(self) -> bool:
        """Whether someone, such as a backward that has not run, holds the last replay's outputs."""
        return self.outputs.loan is not None and self.pool.is_out(self.outputs.loan)

    def replay(self, args: Sequence[Any]) -> list[Any]:
        """Run on ``args``. The caller has checked that they fit, and has turned autograd off."""
        self.pool.take_turn()
        self.inputs.copy_in(args)
        self._recording.replay()
        self.inputs.copy_back(args)
        self.replays += 1
        if self.outputs.loan:
            self.pool.lend(self.outputs.loan, self.place)
        return self.outputs.hand_out(args)

    def release(self) -> None:
        """Free the memory. Results that someone still holds stay valid; the counters stay too."""
        if self.outputs.loan:
            self.outputs.loan.abandon()
        self._recording.release()
        del self.inputs, self.outputs, self._recording, self.pool


def _refuse_oddities(
    ports: Sequence[Port], args: Sequence[Any], tensors: Sequence[int], device: torch.device
) -> None:
    for port, value in zip(ports, args, strict=True):
        if not port.is_tensor and not isinstance(value, int | float | complex | None):
            raise Uncapturable(f"{port.name} is a {type(value).__name__}, not a number")
    for i in tensors:
        name, value = ports[i].name, args[i]
        if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Uncapturable(f"{name} is a {type(value).__name__}, not a plain tensor")
        if value.device != device:
            raise Uncapturable(f"{name} is on {value.device}, and the capture on {device}")
        if value.is_quantized:
            raise Uncapturable(f"{name} is a quantized tensor")
