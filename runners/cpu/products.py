"""Which of the library's kernels takes a matrix product, and with what words."""

from functools import lru_cache, partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from torchquilt.runners.cpu import choice
from torchquilt.runners.cpu.choice import TORCH
from torchquilt.runners.cpu.kernel import empty_strided
from torchquilt.runners.cpu.layouts import FLOATS, TYPES, Layout, layout_of, strides_in
from torchquilt.runners.cpu.library import Library

#: Up to this many rows, or below this many multiply-adds, calling torch costs more than it can win.
THIN, SLIGHT = 16, 1 << 20
#: Up to this many rows the time goes into reading the weights.
_FEW = 4
#: Fewer weights than this tend to stay in a cache.
_LARGE = 1 << 18
#: The most rows of each class of products, and the rows by which that class is timed.
_ROWS = {8: 8, 16: 14, 24: 20, 32: 28, 48: 40, 96: 80}
_MANY = 128


class _Product(NamedTuple):
    """The general kernel's words."""

    m: int
    n: int
    k: int
    a_row: int
    a_col: int
    b_row: int
    b_col: int
    bias_row: int
    c_row: int
    batch: int
    a_batch: int
    b_batch: int
    bias_batch: int
    c_batch: int


class _Kind(NamedTuple):
    """The product that is timed for all those like it."""

    dtype: torch.dtype
    weights: torch.dtype
    rows: int
    side: int
    a_along_k: bool
    b_along_k: bool


class _Plan(NamedTuple):
    rivals: tuple[str, ...]
    kind: _Kind
    product: _Product
    layer: tuple[int, ...]


def multiply(
    code: Library,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    scales: Tensor | None = None,
) -> bool:
    """Write ``a @ b * scales + bias`` to ``out``, or return False if that is for torch to do."""
    plan = _plan(code, layout_of(a), layout_of(b), layout_of(bias), layout_of(out))
    if plan is None or (b.dtype is torch.int8) != (scales is not None):
        return False
    name = choice.fastest(plan.kind, plan.rivals, partial(_trials, code, plan))
    if name != TORCH:
        _launch(code, name, plan, a, b, bias, scales, out)
    return name != TORCH


def multiply_4_bits(
    code: Library, a: Tensor, packed: Tensor, group: int, scales: Tensor
) -> Tensor | None:
    """``torch._weight_int4pack_mm_for_cpu``, or None if that is for torch to do."""
    if a.ndim != 2 or packed.ndim != 2 or a.dtype not in FLOATS or group not in (32, 64, 128, 256):
        return None
    (m, k), n = a.shape, len(packed)
    fits = (
        m * n * k > 0
        and (k % group, n % 64, a.stride(1)) == (0, 0, 1)
        and (packed.shape, packed.dtype) == ((n, k // 2), torch.uint8)
        and (scales.shape, scales.dtype) == ((k // group, n, 2), a.dtype)
    )
    if fits and packed.is_contiguous() and scales.is_contiguous() and _reads_4_bits(code):
        return _launch_4_bits(code, a, packed, group, scales)
    return None


def _launch_4_bits(code: Library, a: Tensor, packed: Tensor, group: int, scales: Tensor) -> Tensor:
    (m, k), n = a.shape, len(packed)
    out = empty_strided((m, n), (n, 1), a.dtype)
    layer = (m, n, k, a.stride(0), 0, 0, 0, n, TYPES.index(a.dtype), 0)
    code.kernels["nibbles"](a, packed, None, scales, out, *layer, group, code.nibbles_in_digits)
    return out


@lru_cache(maxsize=4)
def _reads_4_bits(code: Library) -> bool:
    """Whether torch packs them as the kernel expects. It does not promise any layout."""
    if "nibbles" not in code.kernels:
        return False
    with choice.aside():
        own = torch.Generator("cpu")
        draw = partial(torch.randint, 16, generator=own, dtype=torch.uint8, device="cpu")
        packed = draw((128, 32)) * 16 + draw((128, 32))
        given = (draw((1, 64)).float(), packed, 32, draw((2, 128, 2)).float())
        wanted = torch.ops.aten._weight_int4pack_mm_for_cpu(*given)
        return torch.equal(_launch_4_bits(code, *given), wanted)


def _launch(code: Library, name: str, plan: _Plan, *tensors: Tensor | None) -> None:
    a, b, bias, _, out = tensors
    if name == "matmul":
        code.kernels[name](a, b, bias, out, *plan.product)
    else:
        code.kernels[name](*tensors, *plan.layer)


@lru_cache(maxsize=1024)
def _plan(code: Library, a: Layout, b: Layout, bias: Layout | None, out: Layout) -> _Plan | None:
    dtype, weights, p = a[2], b[2], _product(a, b, bias, out)
    if p is None or dtype not in FLOATS or weights not in (dtype, torch.int8):
        return None
    large = p.n * p.k >= _LARGE and min(p.n, p.k) >= 256
    rivals = [name for name in _rivals(p, weights, large) if name in code.kernels]
    if not rivals:
        return None
    if p.m <= _FEW or p.batch * p.m * p.n * p.k < SLIGHT:
        del rivals[1:]
    # torch's 8-bit kernel is for a few rows, and crashes on some sizes.
    elif weights is not torch.int8 and (weights is not torch.float32 or p.m > THIN):
        rivals.append(TORCH)
    rows = next((timed for most, timed in _ROWS.items() if p.m <= most), _MANY)
    kind = _Kind(dtype, weights, rows, 768 if large else 256, p.a_col == 1, p.b_row == 1)
    layer = (p.m, p.n, p.k, p.a_row, p.b_row, p.b_col, p.bias_row, p.c_row)
    return _Plan(tuple(rivals), kind, p, (*layer, TYPES.index(dtype), TYPES.index(weights)))


def _rivals(p: _Product, weights: torch.dtype, large: bool) -> list[str]:
    """The kernels that can do it and may be the best, the likeliest first."""
    along_k, general = p.b_row == 1, ["matmul"] if weights is torch.float32 else []
    is_layer = (p.batch, p.a_col) == (1, 1) and (along_k or p.b_col == 1)
    if not is_layer or (weights is torch.int8 and not along_k):
        return general
    if general and not large and (p.m > THIN or p.n * p.k < _LARGE):
        return general
    streams = ["digits", "stream"] if weights is torch.int8 else ["stream"]
    if p.m <= _FEW:
        return streams
    tiles = ["broadcast"] if along_k else []
    pairs = []
    if weights is torch.bfloat16 and p.k % 2 == 0:
        pairs = ["broadcast_pairs" if along_k else "stream_pairs"]
    if p.m <= THIN:
        return [*pairs, *streams, *general, *tiles] if p.m > 8 else [*streams, *pairs, *general]
    if p.m <= 48:
        return [*pairs, *general, *streams, *tiles]
    return [*pairs, *tiles, *(general or streams)]


def _product(a: Layout, b: Layout, bias: Layout | None, out: Layout) -> _Product | None:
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
    a_batch, a_row, a_col = strides_in(a, (batch, m, k))
    b_batch, b_row, b_col = strides_in(b, (batch, k, n))
    c_batch, c_row, c_col = strides_in(out, (batch, m, n))
    bias_batch, bias_row, bias_col = strides_in(bias, (batch, m, n)) if bias else (0, 0, 1)
    if c_col != 1 or bias_col != 1:
        return None
    inner = (m, n, k, a_row, a_col, b_row, b_col, bias_row, c_row)
    return _Product(*inner, batch, a_batch, b_batch, bias_batch, c_batch)


def _trials(code: Library, asked: _Plan) -> choice.Trials:
    kind, threads = asked.kind, min(torch.get_num_threads(), 16)
    m, n, k = kind.rows, kind.side * max(1, threads // 2), kind.side

    def ones(rows: int, columns: int, dtype: torch.dtype, by_rows: bool) -> Tensor:
        return empty_strided((rows, columns), (columns, 1) if by_rows else (1, rows), dtype).fill_(
            1
        )

    a, b = ones(m, k, kind.dtype, kind.a_along_k), ones(k, n, kind.weights, not kind.b_along_k)
    out = ones(m, n, kind.dtype, True)
    plan = _plan(code, layout_of(a), layout_of(b), None, layout_of(out))
    assert plan is not None
    return {
        name: partial(torch.mm, a, b, out=out)
        if name == TORCH
        else partial(_launch, code, name, plan, a, b, None, None, out)
        for name in asked.rivals
    }
