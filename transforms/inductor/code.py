"""A region's compiled code as plain data, and the callable that runs it."""

from __future__ import annotations

import base64
import ctypes
import dataclasses
import functools
import importlib
import io
import platform
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torchquilt._compat import inductor
from torchquilt._native.loading import load_bytes
from torchquilt.errors import QuiltError
from torchquilt.runners.cpu import kernel, packed
from torchquilt.runners.cpu.operators import Operators
from torchquilt.transforms.inductor.gpu import GpuCode
from torchquilt.transforms.inductor.layouts import Layout, conform

_INSTRUCTION_SET = re.compile(
    r"s?sse|avx|amx|fma|f16c|bmi|abm|adx|popcnt|movbe|gfni|vaes|vpclmul"
    r"|asimd|sve|sme|bf16|i8mm|fphp|atomics|lrcpc|vx"
)
#: Operators that a wrapper calls directly, and the names of our stand-ins for them.
_STAND_INS = {
    "aten._scaled_dot_product_flash_attention_for_cpu": "attention",
    "quantized.int4mm_packed_weight_cpu": "int4_mm",
    "torchquilt.packed_conv2d": "packed_conv2d",
    "torchquilt.packed_linear": "packed_linear",
}
_READS_DATA = re.compile(r"\.item\(\)|\.tolist\(\)|^def (?!call\()|^ +(if|while) ", re.MULTILINE)


@functools.cache
def host_features() -> frozenset[str]:
    """What machine code built here may assume: the system, torch and the instruction sets."""
    path = Path("/proc/cpuinfo")
    listed = path.exists() and re.search(r"(?im)^(?:flags|features)\s*:(.*)", path.read_text())
    sets = filter(_INSTRUCTION_SET.match, listed[1].split() if listed else ())
    return _system_features() | frozenset(sets)


def features_of(library: bytes, gpu: GpuCode | None) -> frozenset[str]:
    """The ``host_features`` that this code depends on. Triton kernels need no instruction set."""
    return _system_features() if gpu and not library else host_features()


def _system_features() -> frozenset[str]:
    return frozenset([sys.platform, platform.machine(), f"torch {torch.__version__}"])


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledRegion:
    """Runs a region through the kernels that Inductor wrote for it.

    It pickles, and ``to_data`` gives it as JSON values. Loading it needs no compiler and no cache,
    but it does run the code that the data holds.

    Attributes:
        wrapper: Python source that defines ``call(args)``.
        kernels: the C types of each kernel's arguments, by its name in the wrapper.
        cpp: the kernels' source.
        library: the shared library built from it.
        constants: tensors that the wrapper names.
        layouts: what the inputs were compiled for.
        features: what it needs of the ``host_features`` of the machine that built it.
        gpu: the Triton kernels, if the region works on a GPU.
    """

    wrapper: str = dataclasses.field(repr=False)
    kernels: Mapping[str, Sequence[str]]
    cpp: str = dataclasses.field(repr=False)
    library: bytes = dataclasses.field(repr=False)
    constants: Mapping[str, torch.Tensor] = dataclasses.field(repr=False)
    layouts: tuple[Layout, ...] = dataclasses.field(repr=False)
    features: frozenset[str] = dataclasses.field(default_factory=host_features, repr=False)
    gpu: GpuCode | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        _require(self.features)
        _ = self._call

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._call(conform(args, self.layouts))

    def consume(self, args: list[Any]) -> Sequence[Any]:
        """The same, for a list that it empties, to free each input after its last use."""
        args[:] = conform(args, self.layouts)
        return self._call(args)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledRegion.from_data, (self.to_data(),)

    @functools.cached_property
    def transparent(self) -> bool:
        """Whether the CPU driver may record its launches: no branch in it depends on data."""
        return self.gpu is None and not _READS_DATA.search(self.wrapper)

    @functools.cached_property
    def code(self) -> str:
        """The wrapper and the kernels, for a reader."""
        texts = {"kernels": self.cpp} if self.cpp else {}
        if self.gpu:
            texts |= {name: each.source for name, each in self.gpu.kernels.items()}
        return self.wrapper + "".join(f"\n\n{name} = r'''\n{texts[name]}'''\n" for name in texts)

    def to_data(self) -> dict[str, Any]:
        """Everything that ``from_data`` needs, as values that JSON can hold."""
        constants = io.BytesIO()
        if self.constants:
            torch.save(dict(self.constants), constants)
        return {
            "wrapper": self.wrapper,
            "kernels": {name: list(types) for name, types in self.kernels.items()},
            "cpp": self.cpp,
            "library": base64.b64encode(self.library).decode(),
            "constants": base64.b64encode(constants.getvalue()).decode(),
            "layouts": [
                [i, list(shape), list(strides), str(dtype).removeprefix("torch."), mutated]
                for i, shape, strides, dtype, mutated in self.layouts
            ],
            "features": sorted(self.features),
            **({"gpu": self.gpu.to_data()} if self.gpu else {}),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> CompiledRegion:
        """Load what ``to_data`` gave. Raises ``QuiltError`` if this machine cannot run it."""
        _require(frozenset(data["features"]))
        gpu = GpuCode.from_data(data["gpu"]) if "gpu" in data else None
        constants = base64.b64decode(data["constants"])
        return cls(
            data["wrapper"],
            data["kernels"],
            data["cpp"],
            base64.b64decode(data["library"]),
            torch.load(io.BytesIO(constants), weights_only=True) if constants else {},
            tuple(
                Layout(i, tuple(shape), tuple(strides), getattr(torch, dtype), mutated)
                for i, shape, strides, dtype, mutated in data["layouts"]
            ),
            frozenset(data["features"]),
            gpu,
        )

    @functools.cached_property
    def _call(self) -> Callable[[list[Any]], Sequence[Any]]:
        if re.search(r"ops\.(prims\.)?inductor", self.wrapper):
            importlib.import_module(inductor.fallback_handler.__module__)  # it defines those ops
        namespace: dict[str, Any] = {**supplied(), **self.constants}
        if self.gpu:
            namespace |= {name: each.tuner for name, each in self.gpu.kernels.items()}
            namespace["extern_kernels"] = _TorchKernels()
        for name, types in self.kernels.items():
            library = _load(self.library)
            address = ctypes.cast(library[name], ctypes.c_void_p).value or 0
            namespace[name] = kernel.Kernel(address, types, library)
        wrapper = self.wrapper
        if not self.gpu:
            for theirs, ours in _STAND_INS.items():
                wrapper = wrapper.replace(f"torch.ops.{theirs}.default(", f"extern_kernels.{ours}(")
        exec(compile(wrapper, "<quilt inductor>", "exec"), namespace)
        call: Callable[[list[Any]], Sequence[Any]] = namespace["call"]
        return self.gpu.with_aligned_inputs(call) if self.gpu else call


def _require(features: frozenset[str]) -> None:
    if missing := features - host_features():
        raise QuiltError(
            f"This code was compiled for a machine with {', '.join(sorted(missing))}, which "
            "this one lacks. Compile the model again here."
        )


class _TorchKernels:
    """The library calls that a wrapper makes, as Inductor has them."""

    def __getattr__(self, name: str) -> Any:
        importlib.import_module(inductor.fallback_handler.__module__)  # it registers the others
        vars(self)[name] = found = getattr(inductor.extern_kernels, name)
        return found


class _ExternKernels(Operators, _TorchKernels):
    """On a CPU the common calls are ours, and need no import of Inductor."""

    packed_conv2d = staticmethod(packed.packed_conv2d)
    packed_linear = staticmethod(packed.packed_linear)


def supplied() -> dict[str, Any]:
    """The names that we give a wrapper in place of Inductor's."""
    return {
        "empty_strided_cpu": kernel.empty_strided,
        "reinterpret_tensor": kernel.reinterpret_tensor,
        "extern_kernels": _ExternKernels(),
    }


@functools.cache
def _load(library: bytes) -> ctypes.CDLL:
    """A library is never unloaded, so equal ones are loaded once."""
    try:
        return load_bytes(library, lambda path: ctypes.CDLL(str(path)))
    except OSError as error:
        raise QuiltError(
            f"Compiled kernels cannot be loaded: {error}. Set TMPDIR to a folder that has room, "
            "and that allows running code."
        ) from error
