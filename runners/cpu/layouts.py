"""What the choice of a kernel, and its words, depend on: a tensor less its values and address."""

from collections.abc import Sequence
from typing import Any

import torch

from torchquilt.runners.cpu.trace import broadcast

#: Shape, strides and dtype.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
#: In the order of the library's enum.
TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8]
FLOATS = TYPES[:3]


def layout_of(tensor: torch.Tensor | None) -> Any:
    """Its layout, or None for none."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)


def strides_in(layout: Layout, shape: Sequence[int]) -> list[int]:
    """Its strides after expanding to ``shape``."""
    return broadcast(layout[0], layout[1], shape)
