"""Matrix products, attention and convolution for compiled code, through the native library.

Compiled code calls these whether or not it is being recorded, so a warm-up and a replay give the
same bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat import core, cpu
from torchquilt.runners.cpu import choice, products
from torchquilt.runners.cpu.kernel import Kernel, empty_strided
from torchquilt.runners.cpu.layouts import FLOATS, TYPES, Layout, layout_of, strides_in
from torchquilt.runners.cpu.library import Library, library

_BOTH = ("ours", choice.TORCH)
#: The most pixels of each class of convolutions, and the side of the image that it is timed by.
_SIDES = {100: 7, 400: 14}
aten = torch.ops.aten
_flash = aten._scaled_dot_product_flash_attention_for_cpu.default


class Operators:
    """Stand-ins for torch's functions, without autograd. Each calls torch's where it must."""

    def mm(self, a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
        """``torch.mm``. ``out`` must not overlap ``a`` or ``b``, here and in the other products."""
        return (
            out if out is not None and self._multiply(a, b, None, out) else torch.mm(a, b, out=out)
        )

    def bmm(self, a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
        """``torch.bmm``."""
        return (
            out if out is not None and self._multiply(a, b, None, out) else torch.bmm(a, b, out=out)
        )

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        """``torch.addmm``."""
        return self._add_product(torch.addmm, bias, a, b, **options)

    def baddbmm(self, bias: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        """``torch.baddbmm``."""
        return self._add_product(torch.baddbmm, bias, a, b, **options)

    def _weight_int8pack_mm(self, a: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        """``torch._weight_int8pack_mm``, by the name that compiled code calls."""
        rows, columns = a.shape[0], weight.shape[0]
        if layout_of(scales) == ((columns,), (1,), a.dtype):
            out = empty_strided((rows, columns), (columns, 1), a.dtype)
            if self._multiply(a, weight.T, None, out, scales):
                return out
        plain: Tensor = torch.ops.aten._weight_int8pack_mm(a.contiguous(), weight, scales)
        return plain

    def int4_mm(self, a: Tensor, packed: Tensor, group: Tensor, scales: Tensor) -> Tensor:
        """``torch._weight_int4pack_mm_for_cpu``. Compiled code holds ``group`` as a constant."""
        with choice.aside():
            size = int(group)
        code = self._library
        out = products.multiply_4_bits(code, a, packed, size, scales) if code else None
        if out is not None:
            return out
        plain: Tensor = aten._weight_int4pack_mm_for_cpu(a.contiguous(), packed, size, scales)
        return plain

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Sequence[Tensor]:
        """``aten._scaled_dot_product_flash_attention_for_cpu``."""
        code = None if dropout_p else self._library
        if code and (plan := _plan_attention(*map(layout_of, (q, k, v, attn_mask)))):
            queries, keys, kernel = q.shape[2], k.shape[2], code.kernels["attention"]
            length = 128 if queries * keys < 512 * 512 else 768
            small = queries <= products.THIN or queries * keys <= 64 * 64
            if small or _outruns_torch(_attention_trials, kernel, q.dtype, length):
                return _attend(kernel, q, k, v, attn_mask, plan, is_causal, scale)
        plain: Sequence[Tensor] = _flash(
            q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale
        )
        return plain

    def convolution(
        self,
        image: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        output_padding: Sequence[int],
        groups: int,
    ) -> Tensor:
        """``torch.convolution``."""
        steps = (tuple(stride), tuple(padding), tuple(dilation))
        if not transposed and _is_narrow(image.shape, weight.shape, *steps):
            return _convolve_channels_first(image, weight, bias, steps, groups)
        code = None if transposed or groups != 1 else self._library
        if code and (plan := _plan_convolution(*map(layout_of, (image, weight, bias)), *steps)):
            kernel = code.kernels["convolution"]
            pixels = math.prod(plan[0][0]) // len(weight)
            side = next((side for most, side in _SIDES.items() if pixels <= most), 28)
            window = 1 if weight.shape[2:] == (1, 1) else 3
            small = pixels * weight.numel() < products.SLIGHT
            if small or _outruns_torch(_convolution_trials, kernel, side, window):
                out = empty_strided(*plan[0])
                kernel(image, weight, bias, out, *plan[1])
                return out
        return torch.convolution(image, weight, bias, *steps, transposed, output_padding, groups)

    @cached_property
    def _library(self) -> Library | None:
        return library.load()

    def _multiply(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, scales: Tensor | None = None
    ) -> bool:
        code = self._library
        return code is not None and products.multiply(code, a, b, bias, out, scales)

    def _add_product(
        self, plain: Callable[..., Tensor], bias: Tensor, a: Tensor, b: Tensor, **options: Any
    ) -> Tensor:
        out: Tensor | None = options.get("out")
        unscaled = options.get("alpha", 1) == options.get("beta", 1) == 1
        if out is not None and unscaled and self._multiply(a, b, bias, out):
            return out
        return plain(bias, a, b, **options)


def _outruns_torch(trials: Callable[..., choice.Trials], kernel: Kernel, *kind: Any) -> bool:
    name = trials.__name__
    return choice.fastest((name, *kind), _BOTH, partial(trials, kernel, *kind)) != choice.TORCH


def _attention_trials(kernel: Kernel, dtype: torch.dtype, length: int) -> choice.Trials:
    heads = min(torch.get_num_threads(), 16) * (4 if length < 512 else 1)
    given = q, k, v = torch.ones(3, 1, heads, length, 64, dtype=dtype, device="cpu").unbind()
    plan = _plan_attention(*map(layout_of, given), None)
    ours = partial(_attend, kernel, q, k, v, None, plan, False, None)
    return dict(zip(_BOTH, (ours, partial(_flash, *given)), strict=True))


def _convolution_trials(kernel: Kernel, side: int, window: int) -> choice.Trials:
    """torch packs the weight on each call, so the fewer the pixels, the more that costs it."""
    channels, padding = (3584 if window == 1 else 1792) // side, (window // 2,)
    image, weight, out = (
        torch.ones(shape, dtype=torch.float32, device="cpu").permute(0, 3, 1, 2)
        for shape in (
            (1, side, side, channels),
            (256, window, window, channels),
            (1, side, side, 256),
        )
    )
    plan = _plan_convolution(layout_of(image), layout_of(weight), None, (1,), padding, (1,))
    assert plan is not None
    ours = partial(kernel, image, weight, None, out, *plan[1])
    return dict(
        zip(_BOTH, (ours, partial(torch.conv2d, image, weight, padding=padding)), strict=True)
    )


def _attend(
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    plan: Any,
    is_causal: bool,
    scale: float | None,
) -> Sequence[Tensor]:
    results = [empty_strided(*layout) for layout in plan[0]]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    kernel(q, k, v, mask, *results, *plan[1], is_causal, scale)
    return tuple(results)


def _suit(*layouts: Layout | None) -> bool:
    return all(
        dtype is torch.float32 and 0 not in shape for shape, _, dtype in filter(None, layouts)
    )


def _results(op: Callable[..., Any], *layouts: Layout | None) -> list[Layout]:
    """The layouts that torch gives, which compiled code counts on. Bad sizes raise here."""
    with core.disable_current_modes(), cpu.DisableAutocast():
        results = op(
            *[layout and cpu.empty_strided(tuple(layout[0]), *layout[1:]) for layout in layouts]
        )
    return [(tuple(result.shape), result.stride(), result.dtype) for result in results]


@lru_cache(maxsize=256)
def _plan_attention(
    q: Layout, k: Layout, v: Layout, mask: Layout | None
) -> tuple[list[Layout], list[int]] | None:
    dtype, mask_dtype = q[2], (mask or q)[2]
    if dtype not in FLOATS or not dtype == k[2] == v[2] or mask_dtype not in (dtype, torch.float32):
        return None
    if len(q[0]) != 4 or len(k[0]) != 4 or 0 in (*q[0], *k[0], *(mask or q)[0]):
        return None
    (batch, heads, queries, width), (_, shared, keys, _) = q[0], k[0]
    if heads % shared or not k[0] == v[0] == (batch, shared, keys, width):
        return None
    out, log_sum = _results(lambda *args: _flash(*args[:3], attn_mask=args[3]), q, k, v, mask)
    scores = strides_in(mask, (batch, heads, queries, keys)) if mask else [0, 0, 0, 1]
    strides = [*(strides_in(each, each[0]) for each in (q, k, v)), scores, strides_in(out, out[0])]
    if any(each[-1] != 1 for each in strides):
        return None
    words = [step for each in (*strides, log_sum[1]) for step in each[:3]]
    sizes = [batch, heads, heads // shared, queries, keys, width]
    return [out, log_sum], [*words, *sizes, TYPES.index(dtype), TYPES.index(mask_dtype)]


@lru_cache(maxsize=256)
def _plan_convolution(
    image: Layout, weight: Layout, bias: Layout | None, *steps: tuple[int, ...]
) -> tuple[Layout, list[int]] | None:
    if not (_suit(image, weight, bias) and _is_channels_last(image) and _is_channels_last(weight)):
        return None
    [out] = _results(lambda *args: [torch.conv2d(*args, *steps)], image, weight, bias)
    if not _is_channels_last(out) or (bias and bias[1] != (1,)):
        return None
    pairs = [n for pair in steps for n in (pair[0], pair[-1])]
    return out, [*image[0], *out[0][1:], *weight[0][2:], *pairs]


@lru_cache(maxsize=256)
def _is_narrow(image: Sequence[int], weight: Sequence[int], *steps: tuple[int, ...]) -> bool:
    """Whether a window may see only padding, or takes no stride at all.

    On some such shapes oneDNN crashes, or gives wrong sums, if the channels are last.
    """
    each_way = (step * (len(image) - 2) if len(step) == 1 else step for step in steps)
    for size, taps, stride, padding, dilation in zip(image[2:], weight[2:], *each_way, strict=True):
        reach = dilation * (taps - 1)
        once = stride > 1 and size + 2 * padding - reach <= stride
        if once or padding > reach or (padding and size < dilation):
            return True
    return False


def _convolve_channels_first(
    image: Tensor, weight: Tensor, bias: Tensor | None, steps: Any, groups: int
) -> Tensor:
    layout = _convolved(layout_of(image), layout_of(weight), steps, groups)
    image, weight = (each.clone(memory_format=torch.contiguous_format) for each in (image, weight))
    result = aten.convolution(image, weight, bias, *steps, False, (0,), groups)
    return empty_strided(*layout).copy_(result)


@lru_cache(maxsize=256)
def _convolved(image: Layout, weight: Layout, steps: Any, groups: int) -> Layout:
    """The layout that compiled code expects of a convolution, found without running it."""
    with core.disable_current_modes(), cpu.DisableAutocast(), core.FakeTensorMode():
        given = [torch.empty_strided(*x[:2], dtype=x[2], device="cpu") for x in (image, weight)]
        out = aten.convolution(*given, None, *steps, False, (0,), groups)
    return tuple(out.shape), out.stride(), out.dtype


def _is_channels_last(layout: Layout) -> bool:
    shape, strides, _ = layout
    if len(shape) != 4:
        return False
    _, channels, height, width = shape
    dense = (height * width * channels, 1, width * channels, channels)
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))
