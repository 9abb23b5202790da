"""Give Inductor a cross-entropy's gradient in a form that it can fuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_MEAN = 1


def with_fused_losses(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """``table`` of decompositions. Its own would scatter into zeros as large as the logits."""
    scattering = table[aten.nll_loss_backward.default]

    def nll_loss_backward(*args: Any) -> Any:
        gradient, scores, target, weight, reduction, ignored, total = args
        if scores.dim() != 2 or weight is not None or target.dtype is not torch.int64:
            return scattering(*args)
        slope = -(gradient / total if reduction == _MEAN else gradient)
        return torch.where(_one_hot(target, scores.shape[1], ignored), slope.reshape(-1, 1), 0)

    return {**table, aten.nll_loss_backward.default: nll_loss_backward}


def _one_hot(target: Tensor, classes: int, ignored: int) -> Tensor:
    # The forward has refused a target that is out of range.
    narrow = torch.int32 if isinstance(classes, int) and classes < 2**31 else torch.int64
    chosen = torch.where(target == ignored, -1, target).to(narrow)
    return chosen[:, None] == torch.arange(classes, dtype=narrow, device=target.device)
