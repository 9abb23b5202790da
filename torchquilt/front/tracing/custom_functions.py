"""Keep a ``torch.autograd.Function``'s own rules under ``torch.func``.

Where Dynamo sees no input that requires a gradient, it traces only ``forward``. Under a transform
of ``torch.func`` that drops ``backward``, ``jvp`` and ``vmap``, so the graph is broken there.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torchquilt._compat import autograd, dynamo
from torchquilt._compat.fields import forward_level


@contextlib.contextmanager
def custom_rules_kept() -> Iterator[None]:
    """Enter it around a trace, under the compile lock."""
    call_apply = autograd.FunctionVariable.call_apply

    def checked(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if rule := _dropped_rule(variable.fn_cls, (args, kwargs)):
            dynamo.exc.unimplemented(
                gb_type="A custom autograd function under torch.func",
                context=variable.fn_cls.__name__,
                explanation=f"Tracing would ignore {variable.fn_cls.__name__}.{rule}.",
                hints=[],
            )
        return call_apply(variable, tx, args, kwargs)

    with dynamo.replaced(autograd.FunctionVariable, "call_apply", checked):
        yield


def _dropped_rule(function: Any, arguments: Any) -> str | None:
    transforms = {each.key().name for each in autograd.func_transforms() or ()}
    if "Jvp" in transforms or forward_level() >= 0:
        return "jvp"
    if "Vmap" in transforms and function.vmap is not torch.autograd.Function.vmap:
        return "vmap"
    if not transforms or not torch.is_grad_enabled():
        return None
    seen: list[Any] = []
    dynamo.variables.VariableTracker.visit(seen.append, arguments)
    tensors = [each for each in seen if isinstance(each, dynamo.variables.TensorVariable)]
    if any(each.requires_grad for each in tensors):
        return None
    values = (each.as_proxy().node.meta["example_value"] for each in tensors)
    return "backward" if any(map(_requires_grad, values)) else None


def _requires_grad(tensor: torch.Tensor) -> bool:
    """Whether it does at any level. A batched tensor hides that of the tensor which it wraps."""
    while not tensor.requires_grad and autograd.is_func_wrapper(tensor):
        tensor = autograd.func_unwrapped(tensor)
    return tensor.requires_grad
