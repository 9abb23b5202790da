"""Round a layer's weight to 8 or 4 bits, in the forms that torch's kernels read.

Saved models name these functions, so each keeps its results for the arguments that it has.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

#: torch's 8-bit kernel reads this many inputs at a time, whatever the layer has.
INT8_INPUTS = 16
#: Its 4-bit kernels are fastest with whole blocks of this many outputs.
_INT4_OUTPUTS = 64
#: On CUDA the inputs come in this many tiles of 16, so in 32s as the smallest group does.
_INT4_TILES = 2


def to_8_bits(
    weight: Tensor, *, inputs: int, dtype: torch.dtype, levels: bool
) -> tuple[Tensor, ...]:
    """int8 rows and a scale for each; then, if it ``levels``, each input's spread and mean.

    ``inputs`` is the dimension that is summed over, and ``dtype`` is that of the product.
    """
    rows, *columns = _rows(weight, inputs, dtype, levels)
    scales = _steps(rows.abs().amax(1) / 127, dtype)
    rounded = (rows / scales[:, None]).round_().clamp_(-127, 127).char()
    return pad(rounded, (0, -rows.shape[1] % INT8_INPUTS)).contiguous(), scales, *columns


def to_4_bits(
    weight: Tensor, *, inputs: int, dtype: torch.dtype, levels: bool, group: int
) -> tuple[Tensor, ...]:
    """The same for 4 bits, packed, with a scale and a middle for each ``group`` of inputs."""
    rows, *columns = _rows(weight, inputs, dtype, levels)
    rows = pad(rows, (0, -rows.shape[1] % group, 0, -len(rows) % _INT4_OUTPUTS))
    groups = rows.unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = _steps((high - low) / 15, dtype)
    middles = (low + 8 * scales.float()).to(dtype)
    rounded = ((groups - middles) / scales).round_().add_(8).clamp_(0, 15).flatten(1)
    if weight.is_cuda:
        pairs = (rounded[:, ::2] * 16 + rounded[:, 1::2]).byte().contiguous()
        packed = torch.ops.aten._convert_weight_to_int4pack(pairs, _INT4_TILES)
    else:
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(rounded.int().contiguous(), 1)
    return packed, torch.cat([scales, middles], 2).transpose(0, 1).contiguous(), *columns


def _rows(weight: Tensor, inputs: int, dtype: torch.dtype, levels: bool) -> tuple[Tensor, ...]:
    """A float32 row for each output. Levelled, the weight is ``rows * spreads + means``.

    A language model's head is given a few huge inputs, whose weights are nearly the same for every
    word. Rounding those as coarsely as the others raises GPT-2's perplexity by 5% at 8 bits.
    """
    rows = weight.movedim(inputs, 1).float()
    if not levels:
        return (rows,)
    means = rows.nan_to_num(0, 0, 0).mean(0)
    rows = rows - means
    spreads = rows.nan_to_num(0, 0, 0).square_().mean(0).sqrt()
    # Powers of two scale an input exactly. These neither overflow nor vanish in float16.
    spreads = (spreads / spreads.max()).nan_to_num(1).log2().round().clamp(-8, 0).exp2()
    return rows.div_(spreads), spreads.to(dtype), means


def _steps(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Never zero, so that a row of zeros divides."""
    limits = torch.finfo(dtype)
    smallest = max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny)
    return exact.clamp_min(smallest).to(dtype)
