"""Weights that a saved model left out: each has its shape, dtype and device, and no memory."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from torchquilt._compat import passes
from torchquilt.errors import QuiltError
from torchquilt.runners import stamps

#: For each, an empty storage that is its identity among the weights' memories.
_stand_ins = WeakTensorKeyDictionary()


def left_out(like: Tensor, device: torch.device, why: str) -> Tensor:
    """``like`` on ``device``. To read it, write to it or take a view of it raises ``why``."""
    if (code := stamps.library.load()) is None:
        raise QuiltError("Loading a model without some weights needs a C++ compiler. Set CXX.")
    storage = passes.storage_at(0, device, like.untyped_storage().nbytes())
    weight = like.new_empty(0, device=device).set_(storage, 0, like.shape, like.stride())
    if isinstance(like, torch.nn.Parameter):
        weight = torch.nn.Parameter(weight, requires_grad=False)
    code.tq_release_storage(weight.requires_grad_(like.requires_grad), why.encode())
    _stand_ins[weight] = torch.UntypedStorage()
    return weight


def is_left_out(weight: object) -> bool:
    """Whether ``left_out`` made ``weight``, and it has not been given other ``data`` since."""
    return isinstance(weight, Tensor) and not passes.has_storage(weight) and weight in _stand_ins


def memory_of(weight: Tensor) -> torch.UntypedStorage:
    """The storage of a dense ``weight``, or what stands for it."""
    storage: torch.UntypedStorage | None = _stand_ins[weight] if is_left_out(weight) else None
    return weight.untyped_storage() if storage is None else storage
