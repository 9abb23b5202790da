"""Autograd's engine, and what it keeps on a tensor."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchquilt._compat import lazy_names
from torchquilt._compat.fields import version_of

if TYPE_CHECKING:
    from torch._C import _current_graph_task_id as current_backward
    from torch._C import _set_grad_enabled as set_grad_enabled
    from torch._C._autograd import _get_current_graph_task_keep_graph as keeps_graph
    from torch.autograd import _is_checkpoint_valid as reaches_every_leaf
    from torch.autograd.graph import _engine_run_backward as run_backward

_find = lazy_names(globals())


def __getattr__(name: str) -> Any:
    return _find(name)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often each was changed in place. Inference tensors do not count that."""
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return [0 if each.is_inference() else each._version for each in tensors]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that autograd takes ``tensor`` for a view of; itself if there is none."""
    base = tensor._base
    return base if base is not None and base.grad_fn is not None else tensor


def same_view_of(view: Tensor, base: Tensor) -> Tensor:
    """What ``view`` is of its own base, of another."""
    again: Tensor = view._view_func_unsafe(base)
    return again


def hooks_of(tensor: Any, make: Callable[[], Any]) -> Any:
    """The mapping that ``register_hook`` will add to. It lives as long as the node does."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = make()
        tensor.grad_fn._register_hook_dict(tensor)
    return tensor._backward_hooks


def asked_for() -> Callable[[Tensor], bool]:
    """A test of whether the running backward may have a tensor among its ``inputs``.

    The engine does not say, so they are read from the calls that wait for it, in any thread.
    """
    module: Any = sys.modules[__name__]
    if module.reaches_every_leaf():
        return lambda tensor: False
    asked: list[Any] | None = None
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is module.run_backward.__code__:
                asked = [*(asked or ()), *frame.f_locals["args"][3]]
            frame = frame.f_back
    if asked is None:
        return lambda tensor: True
    edges = {_edge(each) for each in asked}
    return lambda tensor: _edge(tensor) in edges


def _edge(asked: Any) -> tuple[Any, int]:
    return (asked.grad_fn if torch.is_tensor(asked) else asked.node), asked.output_nr
