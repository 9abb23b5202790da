"""Hold compiled code to the sizes, strides and dtypes that it was compiled for."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torchquilt.errors import QuiltError
from torchquilt.regions.port import Port


class Layout(NamedTuple):
    """What one static tensor port was traced with."""

    position: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    mutated: bool


def layouts_of(ports: Iterable[Port]) -> tuple[Layout, ...]:
    """The layout of each port that is a tensor with no dynamic size."""
    return tuple(
        Layout(i, tuple(map(int, p.shape)), tuple(map(int, p.strides)), p.dtype, p.mutated)
        for i, p in enumerate(ports)
        if p.dtype is not None and all(isinstance(n, int) for n in (*p.shape, *p.strides))
    )


def conform(values: Sequence[Any], layouts: Iterable[Layout]) -> list[Any]:
    """``values``, with a view or a copy for each tensor whose strides are not the traced ones."""
    conformed = list(values)
    for layout in layouts:
        position, shape, strides, dtype, _ = layout
        tensor = conformed[position]
        if tensor.stride() != strides or tensor.shape != shape or tensor.dtype is not dtype:
            conformed[position] = _restrided(tensor, layout)
    return conformed


def _restrided(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    position, shape, strides, dtype, mutated = layout
    if tensor.shape == shape and tensor.dtype is dtype:
        steps = zip(shape, strides, tensor.stride(), strict=True)
        if 0 in shape or all(size == 1 or wanted == given for size, wanted, given in steps):
            return tensor.as_strided(shape, strides)
        # A port that repeats its elements cannot hold a tensor that does not.
        repeats = any(n > 1 and step == 0 for n, step in zip(shape, strides, strict=True))
        if not mutated and not repeats:
            copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
            return copy.copy_(tensor)
    raise QuiltError(
        f"Port {position} of this region was compiled for {dtype}{list(shape)} with strides "
        f"{strides}, and got {tensor.dtype}{list(tensor.shape)} with strides {tensor.stride()}. "
        "Call it with values like region.example_inputs()."
    )
