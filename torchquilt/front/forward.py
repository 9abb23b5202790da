"""``Compiled.forward``, which libraries read the signature of, and wrap."""

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from torchquilt.front.model_class import is_asked_by_model


class Forward:
    """Runs the compiled model, and has the signature of the model's own ``forward``.

    From outside it is the same as a call. For the model's own methods, and inside a ``forward``
    that has replaced it, it runs no hooks, as a module's ``forward`` runs none.
    """

    def __get__(self, compiled: Any, owner: type) -> Callable[..., Any]:
        if compiled is None:
            plain: Any = next(cls for cls in owner.__mro__ if not hasattr(cls, "_quilt_forward"))
            return _running_the_model(types.MethodType(plain.forward, owner), bare=False)
        if compiled._quilt_forward is not None:
            replacement: Callable[..., Any] = compiled._quilt_forward
            return replacement
        model = compiled._quilt_dispatcher.tracer.model
        like = model.forward if isinstance(model, torch.nn.Module) else model
        if torch.compiler.is_dynamo_compiling():
            return like
        return types.MethodType(_running_the_model(like, is_asked_by_model(compiled)), compiled)

    def __set__(self, compiled: Any, replacement: Callable[..., Any] | None) -> None:
        # Trainers wrap forward. On the original, the wrapper would end up calling itself.
        is_ours = getattr(getattr(replacement, "__func__", None), "__code__", None) is _OUR_CODE
        put_back = is_ours and getattr(replacement, "__self__", None) is compiled
        object.__setattr__(compiled, "_quilt_forward", None if put_back else replacement)

    def __delete__(self, compiled: Any) -> None:
        self.__set__(compiled, None)


def _running_the_model(like: Callable[..., Any], bare: bool) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._quilt_dispatcher
        if torch.compiler.is_dynamo_compiling():
            model = dispatcher.tracer.model
            return (model.forward if isinstance(model, torch.nn.Module) else model)(*args, **kwargs)
        if bare or self._quilt_forward is not None:
            return dispatcher.forward(args, kwargs)
        return dispatcher(args, kwargs)

    with contextlib.suppress(TypeError, ValueError):
        given = inspect.signature(like)
        first = inspect.Parameter("_compiled", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = given.replace(
            parameters=[first, *given.parameters.values()]
        )
    return forward


_OUR_CODE = _running_the_model(len, bare=False).__code__
