"""Matrix products, attention and convolution for compiled code, through the native library.

Compiled code calls these whether or not it is being recorded, so a warm-up and a replay give the
same bits. Which kernel runs follows from the layouts and the processor, never from a timing.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat import core, cpu
from torchquilt.runners.cpu import streaming
from torchquilt.runners.cpu.kernel import Kernel, empty_strided
from torchquilt.runners.cpu.library import Library, library
from torchquilt.runners.cpu.trace import broadcast

#: Shape, strides and dtype.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

#: The most rows of a product that the library takes from a BLAS that is tuned for this processor.
THIN = 16
_IN, _OUT, _INT = "const float*", "float*", "int64_t"
#: The fields of the struct that each function takes.
_ARGTYPES = {
    "matmul": [_IN] * 3 + [_OUT] + [_INT] * 14,
    "attention": [_IN] * 4 + [_OUT] * 2 + [_INT] * 25 + ["double"],
    "convolution": [_IN] * 3 + [_OUT] + [_INT] * 15,
}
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
        if _layout(scales) == ((columns,), (1,), a.dtype):
            out = empty_strided((rows, columns), (columns, 1), a.dtype)
            if self._multiply(a, weight.T, None, out, scales):
                return out
        plain: Tensor = torch.ops.aten._weight_int8pack_mm(a.contiguous(), weight, scales)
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
        kernel = None if dropout_p else self._kernel("attention", q.shape[-2])
        if kernel and (plan := _plan_attention(*map(_layout, (q, k, v, attn_mask)))):
            results = [empty_strided(*layout) for layout in plan[0]]
            scale = q.shape[-1] ** -0.5 if scale is None else scale
            kernel(q, k, v, attn_mask, *results, *plan[1], is_causal, scale)
            return tuple(results)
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
        kernel = None if transposed or groups != 1 else self._kernel("convolution", THIN + 1)
        if kernel and (plan := _plan_convolution(*map(_layout, (image, weight, bias)), *steps)):
            out = empty_strided(*plan[0])
            kernel(image, weight, bias, out, *plan[1])
            return out
        return torch.convolution(image, weight, bias, *steps, transposed, output_padding, groups)

    @cached_property
    def _library(self) -> Library | None:
        return library.load()

    @cached_property
    def _kernels(self) -> dict[str, Kernel]:
        code = self._library
        return {n: code.kernel(f"tq_{n}", types) for n, types in _ARGTYPES.items()} if code else {}

    @cached_property
    def _stream(self) -> Kernel | None:
        code = self._library
        return code.kernel("tq_stream", streaming.ARGTYPES) if code and code.streams else None

    def _kernel(self, name: str, rows: int) -> Kernel | None:
        wanted = self._library is not None and (rows <= THIN or self._library.outruns_blas)
        return self._kernels[name] if wanted else None

    def _multiply(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, scales: Tensor | None = None
    ) -> bool:
        words = _plan_product(_layout(a), _layout(b), _layout(bias), _layout(out))
        if words is None or (b.dtype is torch.int8) != (scales is not None):
            return False
        if self._stream and (streamed := streaming.plan(words, a.dtype, b.dtype)):
            self._stream(a, b, bias, scales, out, *streamed)
        elif a.dtype is b.dtype is torch.float32 and (kernel := self._kernel("matmul", words[0])):
            kernel(a, b, bias, out, *words)
        else:
            return False
        return True

    def _add_product(
        self, plain: Callable[..., Tensor], bias: Tensor, a: Tensor, b: Tensor, **options: Any
    ) -> Tensor:
        out: Tensor | None = options.get("out")
        unscaled = options.get("alpha", 1) == options.get("beta", 1) == 1
        if out is not None and unscaled and self._multiply(a, b, bias, out):
            return out
        return plain(bias, a, b, **options)


def _layout(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)


def _suit(*layouts: Layout | None) -> bool:
    return all(
        dtype is torch.float32 and 0 not in shape for shape, _, dtype in filter(None, layouts)
    )


def _strides(layout: Layout, shape: Sequence[int]) -> list[int]:
    return broadcast(layout[0], layout[1], shape)


def _results(op: Callable[..., Any], *layouts: Layout | None) -> list[Layout]:
    """The layouts that torch gives, which compiled code counts on. Bad sizes raise here."""
    with core.disable_current_modes(), cpu.DisableAutocast():
        results = op(
            *[layout and cpu.empty_strided(tuple(layout[0]), *layout[1:]) for layout in layouts]
        )
    return [(tuple(result.shape), result.stride(), result.dtype) for result in results]


@lru_cache(maxsize=256)
def _plan_product(a: Layout, b: Layout, bias: Layout | None, out: Layout) -> tuple[int, ...] | None:
    if 0 in (*a[0], *b[0]) or len(out[0]) not in (2, 3) or not a[2] == out[2] == (bias or a)[2]:
        return None
    *lead, m, n = out[0]
    batch, k = lead[0] if lead else 1, a[0][-1]
    if (a[0], b[0]) != ((*lead, m, k), (*lead, k, n)):
        return None
    if bias and not all(
        x in (1, y) for x, y in zip_longest(bias[0][::-1], out[0][::-1], fillvalue=1)
    ):
        return None
    a_batch, a_row, a_col = _strides(a, (batch, m, k))
    b_batch, b_row, b_col = _strides(b, (batch, k, n))
    c_batch, c_row, c_col = _strides(out, (batch, m, n))
    bias_batch, bias_row, bias_col = _strides(bias, (batch, m, n)) if bias else (0, 0, 1)
    if c_col != 1 or bias_col != 1:
        return None
    product = (m, n, k, a_row, a_col, b_row, b_col, bias_row, c_row)
    return (*product, batch, a_batch, b_batch, bias_batch, c_batch)


@lru_cache(maxsize=256)
def _plan_attention(
    q: Layout, k: Layout, v: Layout, mask: Layout | None
) -> tuple[list[Layout], list[int]] | None:
    if not _suit(q, k, v, mask) or len(q[0]) != 4 or len(k[0]) != 4:
        return None
    (batch, heads, queries, width), (_, shared, keys, _) = q[0], k[0]
    if heads % shared or not k[0] == v[0] == (batch, shared, keys, width):
        return None
    out, log_sum = _results(lambda *args: _flash(*args[:3], attn_mask=args[3]), q, k, v, mask)
    scores = _strides(mask, (batch, heads, queries, keys)) if mask else [0, 0, 0, 1]
    strides = [*(_strides(each, each[0]) for each in (q, k, v)), scores, _strides(out, out[0])]
    if any(each[-1] != 1 for each in strides):
        return None
    words = [step for each in (*strides, log_sum[1]) for step in each[:3]]
    return [out, log_sum], [*words, batch, heads, heads // shared, queries, keys, width]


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
    layout = _convolved(_layout(image), _layout(weight), steps, groups)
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
