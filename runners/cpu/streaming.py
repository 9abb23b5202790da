"""Which products go to the kernel that streams their weights from memory, and with what words."""

import math
from functools import lru_cache

import torch

#: The fields of the struct that the kernel takes.
ARGTYPES = ["const void*"] * 4 + ["void*"] + ["int64_t"] * 10
#: In the order of its enum.
_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8]
#: Smaller float32 weights tend to stay in a cache, where the general kernel is faster.
_FEWEST_WEIGHTS = 1 << 18


@lru_cache(maxsize=256)
def plan(
    product: tuple[int, ...], dtype: torch.dtype, weights: torch.dtype
) -> tuple[int, ...] | None:
    """The kernel's words, given the general kernel's. None if the product belongs elsewhere."""
    m, n, k, a_row, a_col, b_row, b_col, bias_row, c_row, batch = product[:10]
    if dtype not in _TYPES[:3] or weights not in (dtype, torch.int8) or (batch, a_col) != (1, 1):
        return None
    if b_row != 1 and (b_col != 1 or weights is torch.int8):
        return None
    if m > most_rows(weights) or (weights is torch.float32 and n * k < _FEWEST_WEIGHTS):
        return None
    return m, n, k, a_row, b_row, b_col, bias_row, c_row, _TYPES.index(dtype), _TYPES.index(weights)


def most_rows(weights: torch.dtype) -> float:
    """Beyond this many rows arithmetic takes the time, and another kernel is better at that."""
    if weights is torch.float32:
        return 16
    suffix = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(weights)
    has = torch.cpu.get_capabilities().get
    return 4 if has(f"amx_{suffix}") else 16 if has(f"avx512_{suffix}") else math.inf
