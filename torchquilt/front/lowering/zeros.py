"""The gradient of a large output that the loss does not use, such as a language model's logits.

Autograd would allocate zeros and write them. On a CPU these take no memory instead: they lie on
pages that have never been written, which the system reads from one page of zeros.
"""

import contextlib
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Fewer bytes than this are written sooner than they are mapped.
_LARGE = 1 << 23


class Blank(NamedTuple):
    """What it takes to make an output's zeros."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> Tensor:
        """A new tensor, which may be written to."""
        size = self.shape.numel() * self.dtype.itemsize
        if size < _LARGE or self.device.type != "cpu":
            return torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only some systems have huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=self.dtype).view(self.shape)


def take_over_zeros(ctx: Any, outputs: Sequence[Any]) -> dict[int, Blank]:
    """At the end of a Function's forward: the outputs whose zeros autograd now leaves to us."""
    constant = set(map(id, ctx.non_differentiable or ()))
    tensors = {
        i: x for i, x in enumerate(outputs) if isinstance(x, Tensor) and id(x) not in constant
    }
    if len(tensors) < 2 or not all(map(_is_plain, tensors.values())):
        return {}
    if not any(x.is_cpu and x.nbytes >= _LARGE for x in tensors.values()):
        return {}
    ctx.set_materialize_grads(False)
    return {i: Blank(x.shape, x.dtype, x.device) for i, x in tensors.items()}


def with_zeros(given: Sequence[Any], blanks: Mapping[int, Blank]) -> Sequence[Any]:
    """The arguments of that Function's backward. Newer releases box them in one list."""
    boxed = isinstance(given[0], list)
    gradients = given[0] if boxed else list(given)
    for i, blank in blanks.items():
        if gradients[i] is None:
            gradients[i] = blank.zeros()
    return given if boxed else gradients


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
