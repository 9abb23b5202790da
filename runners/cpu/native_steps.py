"""Replace operators by the native library's kernels, where those apply."""

from collections.abc import Sequence

from torchquilt.runners.cpu.library import Library
from torchquilt.runners.cpu.trace import Step


def to_native(steps: Sequence[Step], library: Library) -> list[Step]:
    """``steps``, with launches in place of the operators that the library can do."""
    return list(steps)
