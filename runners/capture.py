"""One recording, with the buffers that it owns, its key and its counters."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt._compat import capture as private
from torchquilt._compat.fields import is_zero_tensor
from torchquilt.regions.display import Displayed
from torchquilt.regions.link import consumer
from torchquilt.regions.port import Port
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.runners.buffers.inputs import Allocate, Inputs
from torchquilt.runners.buffers.outputs import Outputs
from torchquilt.runners.buffers.pool import Pool
from torchquilt.runners.buffers.reuse import Reuse
from torchquilt.runners.driver import RECORDING, Uncapturable
from torchquilt.runners.policy.plan import InputMode, Plan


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

    def beside(self, reason: str) -> str:
        """``reason``, followed by what tells this capture from the region's others."""
        return f"{reason} (#{self.number}{': ' * bool(self.inputs)}{self.inputs})"


class Placement(NamedTuple):
    """Where a new capture goes, and what it may not lend from there."""

    pool: Pool
    #: The positions of the outputs to copy out.
    copied_outputs: Collection[int]
    #: Whether autograd must copy a lent gradient into ``.grad``, and not take it for one.
    shields_gradients: bool
    #: Whether nothing reads the saved activations among its inputs after it.
    is_last_reader: bool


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
        bytes: the memory that it added to what the model's captures hold.
        copied_bytes: what each replay copies in, back and out.
        waiting_ops: the ops that wait for the device, and so run between its CUDA graphs.
    """

    def __init__(
        self,
        region: Region,
        function: RegionCallable,
        args: Sequence[Any],
        static_mask: Sequence[bool],
        plan: Plan,
        placement: Placement,
        allocate: Allocate | None,
    ) -> None:
        self.region, self.pool = region, placement.pool
        self.key = CaptureKey(region.name, "", 0)
        self.reason = ""
        self.replays = 0
        pool, memory = self.pool, self.pool.memory
        tensors = [i for i, each in enumerate(plan.inputs) if each.mode is not InputMode.NUMBER]
        _refuse_oddities(region.inputs, args, tensors, plan.device)
        static = [i for i in tensors if static_mask[i] and args[i].device == plan.device]
        copied = sorted(set(tensors).difference(static))
        self.static_mask = tuple(map(set(static).__contains__, range(len(args))))
        with RECORDING, as_traced():
            # Buffers made in inference mode could not be written to outside it.
            with torch.inference_mode(False), torch.no_grad():
                #: The loans whose memory a replay leaves alone.
                self.spared = pool.make_way()
                self.inputs = Inputs(region.inputs, args, static, copied, memory, allocate)
                self.inputs.copy_in(args)
                saved = pool.saved_in(args, static) if placement.is_last_reader else {}
                #: Whether it reuses the memory of saved activations once it has read them.
                self.overwrites_saved = bool(saved)
                values = self._record(function, saved)
            copied_out, shields = placement.copied_outputs, placement.shields_gradients
            recorded = self.recording.outputs
            self.outputs = Outputs(
                region.name, recorded, plan.outputs, values, memory, copied_out, shields
            )
            pool.note_recorded([*self.inputs.blocks, *self.outputs.blocks], self.outputs.loans)
        #: The part of ``bytes`` that is freed with the capture, and not only with its pool.
        self.own_bytes = self.inputs.own_bytes + self.recording.own_bytes
        if memory.reserved() is None:
            self.own_bytes += self.inputs.pool_bytes + self.recording.bytes
        self.bytes = self.own_bytes
        self.waiting_ops = tuple(dict.fromkeys(map(str, self.recording.waiting_ops)))
        self.copied_bytes = self.inputs.copied_bytes + self.outputs.copied_bytes

    def _record(
        self, function: RegionCallable, saved: Mapping[int, torch.UntypedStorage]
    ) -> Sequence[Any]:
        """Make the recording. Returns the inputs of which its outputs may be views."""
        pool, values = self.pool, self.inputs.values
        if not pool.memory.reuses_inputs:
            self.recording = pool.driver.record(function, values, pool.device, pool.handle)
            return values
        blocks = {**self.inputs.read_only_blocks, **saved}
        with Reuse(values, blocks, pool.memory) as reuse:
            work = partial(consumer(function), reuse.args)
            self.recording = pool.driver.record(work, (), pool.device, pool.handle)
            return reuse.survivors()

    def release(self) -> None:
        """Free the memory. Results that someone still holds stay valid; the counters stay too."""
        self.recording.release()
        del self.inputs, self.outputs, self.recording, self.pool, self.spared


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
        # Attention that ran uncaptured has left its seed on the host. That is copied in.
        is_seed = value.is_cpu and not value.dim() and ports[i].device == device
        if value.device != device and not is_seed:
            raise Uncapturable(f"{name} is on {value.device}, and the capture on {device}")
        if value.is_quantized:
            raise Uncapturable(f"{name} is a quantized tensor")
        if is_zero_tensor(value) or (value.numel() and not value.untyped_storage().nbytes()):
            raise Uncapturable(f"{name} has no memory")
