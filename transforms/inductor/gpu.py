"""What a region's compiled code needs on a GPU, and which GPUs can run it."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from torchquilt.errors import QuiltError
from torchquilt.regions.region import Region
from torchquilt.transforms.inductor.triton_kernel import TritonKernel

Call = Callable[[list[Any]], Sequence[Any]]
#: Inductor's kernels take it that each input's address is a multiple of this.
_ALIGNMENT = 16


def gpu_kind(device: str) -> str:
    """What binaries built for ``device``, such as ``"cuda:0"``, are tied to."""
    if (torch.device(device).index or 0) >= torch.cuda.device_count():
        return "no GPU"
    found = torch.cuda.get_device_properties(device)
    kind = f"{found.name}, sm_{found.major}{found.minor}"
    if importlib.util.find_spec("triton") is None:
        return kind
    return f"{kind}, Triton {importlib.import_module('triton').__version__}"


def gpu_kinds(devices: Iterable[torch.device]) -> dict[str, str]:
    """The kind of each CUDA device among ``devices``, by its name."""
    names = {str(device) for device in devices if device.type == "cuda"}
    return {name: gpu_kind(name) for name in sorted(names)}


def other_gpus(kinds: Mapping[str, str]) -> list[str]:
    """Those of ``kinds`` that this machine does not have in that place. Each names both."""
    return [
        f"{kind} as {device} (here: {here})"
        for device, kind in kinds.items()
        if (here := gpu_kind(device)) != kind
    ]


def gpu_inputs(region: Region) -> tuple[tuple[int, bool], ...]:
    """The position of each input that is on a GPU, and whether it is changed in place."""
    ports = enumerate(region.inputs)
    return tuple((i, p.mutated) for i, p in ports if p.device and p.device.type == "cuda")


@dataclasses.dataclass(frozen=True, eq=False)
class GpuCode:
    """The GPU's part of a ``CompiledRegion``.

    Attributes:
        kinds: the ``gpu_kinds`` that it was built for.
        kernels: by their names in the wrapper.
        inputs: the region's ``gpu_inputs``.
    """

    kinds: Mapping[str, str]
    kernels: Mapping[str, TritonKernel]
    inputs: Sequence[tuple[int, bool]]

    def to_data(self) -> dict[str, Any]:
        """Everything that ``from_data`` needs, as values that JSON can hold."""
        return {
            "kinds": dict(self.kinds),
            "kernels": {name: kernel.to_data() for name, kernel in self.kernels.items()},
            "inputs": list(map(list, self.inputs)),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> GpuCode:
        """Load what ``to_data`` gave. Raises ``QuiltError`` on another kind of GPU."""
        if others := other_gpus(data["kinds"]):
            raise QuiltError(
                f"This code was compiled for {' and '.join(others)}. Compile the model again here."
            )
        kernels = {name: TritonKernel.from_data(each) for name, each in data["kernels"].items()}
        return cls(data["kinds"], kernels, tuple(map(tuple, data["inputs"])))

    def with_aligned_inputs(self, call: Call) -> Call:
        """``call``, given a copy of each input that starts at an address its kernels cannot use."""
        inputs = self.inputs

        def aligned(args: list[Any]) -> Sequence[Any]:
            written = []
            for position, mutated in inputs:
                if (given := args[position]).data_ptr() % _ALIGNMENT and given.numel():
                    args[position] = _aligned_copy(given)
                    written += [(given, args[position])] * mutated
            results = call(args)
            for given, changed in written:
                given.copy_(changed)
            return results

        return aligned


def _aligned_copy(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return tensor.as_strided([span], [1]).clone().as_strided(shape, strides)
