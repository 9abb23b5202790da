"""A region's compiled CPU code as plain data, and the callable that runs it."""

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
from torchquilt.runners.cpu import kernel
from torchquilt.runners.cpu.operators import Operators
from torchquilt.transforms.inductor.layouts import Layout, conform

_INSTRUCTION_SET = re.compile(
    r"s?sse|avx|amx|fma|f16c|bmi|abm|adx|popcnt|movbe|gfni|vaes|vpclmul"
    r"|asimd|sve|sme|bf16|i8mm|fphp|atomics|lrcpc|vx"
)
_ATTENTION = "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default("
_READS_DATA = re.compile(r"\.item\(\)|\.tolist\(\)|^def (?!call\()|^ +(if|while) ", re.MULTILINE)


@functools.cache
def host_features() -> frozenset[str]:
    """What machine code built here may assume: the system, torch and the instruction sets."""
    path = Path("/proc/cpuinfo")
    listed = path.exists() and re.search(r"(?im)^(?:flags|features)\s*:(.*)", path.read_text())
    sets = filter(_INSTRUCTION_SET.match, listed[1].split() if listed else ())
    return frozenset([sys.platform, platform.machine(), f"torch {torch.__version__}", *sets])


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledRegion:
    """Runs a region through the kernels that Inductor wrote for it.

    It pickles, and ``to_data`` gives it as JSON values. Loading it needs no compiler, no cache and
    none of Inductor, but it does run the code that the data holds.

    Attributes:
        wrapper: Python source that defines ``call(args)``.
        kernels: the C types of each kernel's arguments, by its name in the wrapper.
        cpp: the kernels' source.
        library: the shared library built from it.
        constants: tensors that the wrapper names.
        layouts: what the inputs were compiled for.
        features: the ``host_features`` of the machine that built it.
    """

    wrapper: str = dataclasses.field(repr=False)
    kernels: Mapping[str, Sequence[str]]
    cpp: str = dataclasses.field(repr=False)
    library: bytes = dataclasses.field(repr=False)
    constants: Mapping[str, torch.Tensor] = dataclasses.field(repr=False)
    layouts: tuple[Layout, ...] = dataclasses.field(repr=False)
    features: frozenset[str] = dataclasses.field(default_factory=host_features, repr=False)

    def __post_init__(self) -> None:
        if missing := self.features - host_features():
            raise QuiltError(
                f"This code was compiled for a machine with {', '.join(sorted(missing))}, which "
                "this one lacks. Compile the model again here."
            )
        _ = self._call

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._call(conform(args, self.layouts))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledRegion.from_data, (self.to_data(),)

    @functools.cached_property
    def transparent(self) -> bool:
        """Whether the CPU driver may record its launches: no branch in it depends on data."""
        return not _READS_DATA.search(self.wrapper)

    @functools.cached_property
    def code(self) -> str:
        """The wrapper and the kernels, for a reader."""
        return self.wrapper + (f"\n\nkernels = r'''\n{self.cpp}'''\n" if self.cpp else "")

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
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> CompiledRegion:
        """Load what ``to_data`` gave. Raises ``QuiltError`` if this machine cannot run it."""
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
        )

    @functools.cached_property
    def _call(self) -> Callable[[list[Any]], Sequence[Any]]:
        if re.search(r"ops\.(prims\.)?inductor", self.wrapper):
            importlib.import_module(inductor.fallback_handler.__module__)  # it defines those ops
        namespace: dict[str, Any] = {**supplied(), **self.constants}
        for name, types in self.kernels.items():
            library = _load(self.library)
            address = ctypes.cast(library[name], ctypes.c_void_p).value or 0
            namespace[name] = kernel.Kernel(address, types, library)
        wrapper = self.wrapper.replace(_ATTENTION, "extern_kernels.attention(")
        exec(compile(wrapper, "<quilt inductor>", "exec"), namespace)
        call: Callable[[list[Any]], Sequence[Any]] = namespace["call"]
        return call


class _ExternKernels(Operators):
    """The library calls that a wrapper makes. The common ones need no import of Inductor."""

    def __getattr__(self, name: str) -> Any:
        importlib.import_module(inductor.fallback_handler.__module__)  # it registers the others
        return getattr(inductor.extern_kernels, name)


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
