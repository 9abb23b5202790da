"""The ops ``torchquilt::packed_conv2d`` and ``packed_linear``, and the packing of their weights.

Saved models name the ops and the public functions, so each keeps its meaning. The kernel is a
library of its own, which only a model that calls it builds.
"""

import ctypes
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat import cpu
from torchquilt._native.library import Native
from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.runners.cpu import library as replay
from torchquilt.runners.cpu.kernel import Kernel, empty_strided

#: A packed weight holds its filters in blocks of this many.
FILTERS = 16
_ARGTYPES = ["const float*"] * 4 + ["float*"] + ["int64_t"] * 17


def has_kernel() -> bool:
    """Whether the kernel is written for this processor."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def pack(weight: Tensor, winograd: bool) -> Tensor:
    """``[filters / 16, height, width, channels, 16]``. Winograd's form of 3 by 3 is 4 by 4."""
    packed = torch.unflatten(weight, 0, (-1, FILTERS)).permute(0, 3, 4, 2, 1).contiguous()
    for dim in (1, 2) if winograd else ():
        first, middle, last = packed.unbind(dim)
        ends = first + last
        packed = torch.stack([first, (ends + middle) / 2, (ends - middle) / 2, last], dim)
    return packed


def pack_rows(weight: Tensor) -> Tensor:
    """A linear layer's weight, as that of a 1 by 1 convolution."""
    return pack(weight[:, :, None, None], winograd=False)


def unpack_rows(packed: Tensor) -> Tensor:
    """Undoes ``pack_rows``."""
    return _unpack(packed, winograd=False).flatten(1)


def _unpack(packed: Tensor, winograd: bool) -> Tensor:
    for dim in (2, 1) if winograd else ():
        first, plus, minus, last = packed.unbind(dim)
        packed = torch.stack([first, plus - minus, last], dim)
    return packed.permute(0, 4, 3, 1, 2).flatten(0, 1).contiguous()


def packed_conv2d(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    steps: Sequence[int],
    relu: bool,
    winograd: bool,
) -> Tensor:
    """``conv2d(image, weight, bias) + residual``, and a ReLU, on ``[batch, y, x, channels]``.

    ``steps`` is the stride, the padding and the dilation, each for y and x.
    """
    shape = _checked_shape(image, weight, bias, residual, steps, winograd)
    _, height, width, filters = shape
    strides = height * width * filters, width * filters, filters, 1
    out = empty_strided(tuple(shape), strides, torch.float32)
    if not out.numel():
        return out
    if has_kernel() and (kernel := library.load()):
        given = (x if x is None else x.contiguous() for x in (image, weight, bias, residual))
        kernel(*given, out, *image.shape, *shape[1:], *weight.shape[1:3], *steps, relu, winograd)
        return out
    with cpu.DisableAutocast():
        planes, weight = image.permute(0, 3, 1, 2).contiguous(), _unpack(weight, winograd)
        plain = torch.conv2d(planes, weight, bias, steps[:2], steps[2:4], steps[4:])
    out.copy_(plain.permute(0, 2, 3, 1))
    if residual is not None:
        out.add_(residual)
    return out.relu_() if relu else out


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``linear(x, weight, bias)``."""
    image = x.reshape(-1, 1, 1, x.shape[-1])
    out = packed_conv2d(image, weight, bias, None, (1, 1, 0, 0, 1, 1), relu=False, winograd=False)
    return out.view(*x.shape[:-1], out.shape[-1])


def _shape(image: Tensor, weight: Tensor, steps: Sequence[int], winograd: bool) -> list[int]:
    window = (3, 3) if winograd else weight.shape[1:3]
    each_way = zip(image.shape[1:3], window, steps[:2], steps[2:4], steps[4:], strict=True)
    sizes = [
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, stride, padding, dilation in each_way
    ]
    return [image.shape[0], *sizes, weight.shape[0] * FILTERS]


def _checked_shape(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    steps: Sequence[int],
    winograd: bool,
) -> list[int]:
    """The result's shape. The kernel trusts its sizes, so they are checked here."""
    given = [each for each in (image, weight, bias, residual) if each is not None]
    fits = all(each.is_cpu and each.dtype is torch.float32 for each in given)
    fits &= image.ndim == 4 and weight.shape[3:] == (image.shape[3], FILTERS) and weight.numel() > 0
    fits &= len(steps) == 6 and min(*steps[:2], *steps[4:]) > 0 and min(steps) >= 0
    if fits and winograd:
        is_dense = max(*steps[:2], *steps[4:]) == 1
        fits = is_dense and weight.shape[1:3] == (4, 4) and weight.shape[3] % FILTERS == 0
    if fits and min((shape := _shape(image, weight, steps, winograd))[1:]) > 0:
        has_bias = bias is None or list(bias.shape) == shape[3:]
        if has_bias and (residual is None or list(residual.shape) == shape):
            return shape
    kinds = ", ".join(f"{each.dtype}{list(each.shape)}" for each in given)
    raise QuiltError(f"A packed convolution cannot take {kinds} with the steps {list(steps)}.")


def _fake_conv2d(image: Tensor, weight: Tensor, *others: Any) -> Tensor:
    *_, steps, _, winograd = others
    return image.new_empty(_shape(image, weight, steps, winograd))


def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0] * FILTERS)


def _open(path: Path) -> Kernel:
    code = ctypes.CDLL(str(path))
    address = ctypes.cast(code.tq_packed_convolution, ctypes.c_void_p).value
    return Kernel(address or 0, _ARGTYPES, code)


def _warn(compiler: str, message: str) -> None:
    warnings.warn(
        f"{compiler} could not build the kernel for packed weights, so they are unpacked on every "
        f"call. Set CXX to GCC or Clang. {message}",
        QuiltWarning,
        stacklevel=1,
    )


library = Native(Path(__file__).with_suffix(".c"), replay.flags, replay.attempts, _open, _warn)

_OPS = torch.library.Library("torchquilt", "FRAGMENT")
_OPS.define(
    "packed_conv2d(Tensor image, Tensor weight, Tensor? bias, Tensor? residual, int[] steps, "
    "bool relu, bool winograd) -> Tensor"
)
_OPS.define("packed_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
for _real, _fake in (packed_conv2d, _fake_conv2d), (packed_linear, _fake_linear):
    _OPS.impl(_real.__name__, _real, "CPU")
    torch.library.register_fake(f"torchquilt::{_real.__name__}", _fake, lib=_OPS)
CONV2D = torch.ops.torchquilt.packed_conv2d.default
LINEAR = torch.ops.torchquilt.packed_linear.default
