"""The driver's native library: the replay loop and its own kernels."""

import ctypes
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from torchquilt._native.library import Native
from torchquilt.errors import QuiltWarning
from torchquilt.runners.cpu.kernel import Kernel

#: Named instruction sets, never -march=native: the file may be saved and loaded elsewhere.
_INSTRUCTIONS = {
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
    "AVX2": ["-mavx2", "-mfma"],
}
_IN, _OUT, _INT = "const void*", "void*", "int64_t"
_LAYER = [_IN] * 4 + [_OUT] + [_INT] * 10
#: The fields of the struct that each function takes.
_ARGTYPES = {
    "matmul": [_IN] * 3 + [_OUT] + [_INT] * 14,
    **dict.fromkeys(["stream", "stream_pairs", "broadcast", "broadcast_pairs", "digits"], _LAYER),
    "nibbles": [*_LAYER, _INT, _INT],
    "attention": [_IN] * 4 + [_OUT] * 2 + [_INT] * 27 + ["double"],
    "convolution": [_IN] * 3 + [_OUT] + [_INT] * 15,
}
_NEEDS = {"stream_pairs": "avx512_bf16", "broadcast_pairs": "avx512_bf16", "digits": "avx512_vnni"}


class Library:
    """The loaded library. Calls into it release the GIL."""

    def __init__(self, path: Path) -> None:
        self._code = ctypes.CDLL(str(path))
        self.replay = self.kernel("tq_replay", ()).entry
        has = torch.cpu.get_capabilities().get
        #: Whether ``nibbles`` may multiply whole numbers.
        self.nibbles_in_digits = bool(has("avx512_vnni") and has("avx512_vbmi"))
        #: The products, attention and convolution that this build has and this processor can run.
        self.kernels = {
            name: self.kernel(f"tq_{name}", argtypes)
            for name, argtypes in _ARGTYPES.items()
            if hasattr(self._code, f"tq_{name}") and (name not in _NEEDS or has(_NEEDS[name]))
        }

    def kernel(self, name: str, argtypes: Sequence[str]) -> Kernel:
        """The function ``name``."""
        address = ctypes.cast(self._code[name], ctypes.c_void_p).value
        return Kernel(address or 0, argtypes, self._code)


def flags() -> list[str]:
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), [])
    return ["-O2", "-ffp-contract=fast", "-fno-math-errno", *instructions]


def attempts() -> list[list[str]]:
    return [[*flags(), "-x", "c", "{}", *threads, "-lm"] for threads in (["-fopenmp"], [])]


def _warn(compiler: str, message: str) -> None:
    warnings.warn(
        f"{compiler} could not build the CPU replay library, so replays run from Python, more "
        f"slowly. Set CXX to GCC or Clang. {message}",
        QuiltWarning,
        stacklevel=1,
    )


library = Native(Path(__file__).with_name("replay.c"), flags, attempts, Library, _warn)
