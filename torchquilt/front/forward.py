"""``Compiled.forward``, which libraries read the signature of, and wrap."""

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch


class Forward:
    """The same as calling the model, with the signature of the model's own ``forward``."""

    def __get__(self, compiled: Any, owner: type) -> Callable[..., Any]:
        if compiled is None:
            plain = next(cls for cls in owner.__mro__ if not hasattr(cls, "_own_forward"))
            return _running_the_model(types.MethodType(plain.forward, owner))  # type: ignore[attr-defined]
        if compiled._own_forward is not None:
            replacement: Callable[..., Any] = compiled._own_forward
            return replacement
        model = compiled.original
        like = model.forward if isinstance(model, torch.nn.Module) else model
        return types.MethodType(_running_the_model(like), compiled)

    def __set__(self, compiled: Any, replacement: Callable[..., Any]) -> None:
        # Trainers wrap forward. On the original, the wrapper would end up calling itself.
        object.__setattr__(compiled, "_own_forward", replacement)


def _running_the_model(like: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._entry(args, kwargs)

    with contextlib.suppress(TypeError, ValueError):
        given = inspect.signature(like)
        first = inspect.Parameter("_compiled", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = given.replace(
            parameters=[first, *given.parameters.values()]
        )
    return forward
