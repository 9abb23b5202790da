"""Replace operators by the native library's kernels, where those apply.

The choice follows from shapes, strides and the processor, never from a timing, so a program gives
the same numbers in every run.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from torchquilt.regions.effects import is_op
from torchquilt.runners.cpu.kernel import Kernel
from torchquilt.runners.cpu.library import Library
from torchquilt.runners.cpu.trace import Step, View

aten = torch.ops.aten

#: The most rows of a product that the library takes on from a BLAS tuned for this processor.
THIN = 16


class Launch(NamedTuple):
    """A library function, the fields of the struct that it takes, and the rows of its product."""

    name: str
    words: list[Any]
    rows: int


def to_native(steps: Sequence[Step], library: Library) -> list[Step]:
    """``steps``, with launches in place of the operators that the library can do."""

    @cache
    def kernel(name: str, kinds: tuple[type, ...]) -> Kernel:
        return library.kernel(name, ["double" if kind is float else "int64_t" for kind in kinds])

    def convert(step: Step) -> Step:
        rule = _RULES.get(step.function) if is_op(step.function) else None
        if rule is None or any(v.dtype is not torch.float32 or 0 in v.shape for v in step.views()):
            return step
        launch = rule(step)
        if launch is None or (launch.rows > THIN and not library.outruns_blas):
            return step
        return Step(kernel(launch.name, tuple(map(type, launch.words))), launch.words)

    return [convert(step) for step in steps]


def _strides(view: View, shape: Sequence[int]) -> list[int]:
    """``view``'s strides once it is broadcast to ``shape``. A dimension of size 1 gets 1."""
    missing = len(shape) - len(view.shape)
    own = [0 if size == 1 else step for size, step in zip(view.shape, view.strides, strict=True)]
    return [1 if n == 1 else step for n, step in zip(shape, [0] * missing + own, strict=True)]


def _matmul(step: Step) -> Launch | None:
    *biases, a, b = step.args
    bias, c = biases[0] if biases else None, step.results[0]
    if step.kwargs.get("alpha", 1) != 1 or step.kwargs.get("beta", 1) != 1:
        return None
    if c.buffer in (a.buffer, b.buffer) or (bias and bias.buffer is c.buffer and bias != c):
        return None
    batch, m, n = shape = (1, *c.shape)[-3:]
    k = a.shape[-1]
    a_batch, a_row, a_col = _strides(a, (batch, m, k))
    b_batch, b_row, b_col = _strides(b, (batch, k, n))
    c_batch, c_row, c_col = _strides(c, shape)
    bias_batch, bias_row, bias_col = _strides(bias, shape) if bias else (0, 0, 1)
    if c_col != 1 or bias_col != 1:
        return None
    product = [a, b, bias or 0, c, m, n, k, a_row, a_col, b_row, b_col, bias_row, c_row]
    return Launch("tq_matmul", [*product, batch, a_batch, b_batch, bias_batch, c_batch], m)


def _attention(step: Step) -> Launch | None:
    given = step.named()
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    out, log_sum = step.results
    batch, heads, queries, width = q.shape
    shared, keys = k.shape[1:3]
    if (
        given["dropout_p"]
        or heads % shared
        or not k.shape == v.shape == (batch, shared, keys, width)
    ):
        return None
    words: list[Any] = []
    for view in (q, k, v, mask, out):
        shape = (batch, heads, queries, keys) if view is mask else view.shape
        *strides, last = _strides(view, shape) if view else (0, 0, 0, 1)
        if last != 1:
            return None
        words += [view or 0, *strides]
    scale = width**-0.5 if given["scale"] is None else float(given["scale"])
    sizes = [batch, heads, heads // shared, queries, keys, width, int(given["is_causal"])]
    return Launch("tq_attention", [*words, log_sum, *log_sum.strides, *sizes, scale], queries)


def _convolution(step: Step) -> Launch | None:
    image, weight, bias, stride, padding, dilation, transposed, _, groups = step.args
    out = step.results[0]
    if transposed or groups != 1 or len(image.shape) != 4 or (bias and bias.strides != (1,)):
        return None
    if not all(map(_is_channels_last, (image, weight, out))):
        return None
    pairs = [n for pair in (stride, padding, dilation) for n in (pair[0], pair[-1])]
    words = [image, weight, bias or 0, out, *image.shape, *out.shape[1:], *weight.shape[2:], *pairs]
    return Launch("tq_convolution", words, out.shape[0] * out.shape[2] * out.shape[3])


def _is_channels_last(view: View) -> bool:
    _, channels, height, width = view.shape
    dense = (height * width * channels, 1, width * channels, channels)
    return all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, dense, strict=True))


_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_RULES: dict[Any, Callable[[Step], Launch | None]] = {
    **{overload: _matmul for op in _PRODUCTS for overload in (op.default, op.out)},
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.convolution.default: _convolution,
}
