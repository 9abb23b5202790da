"""Compile several signatures before the first real call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt.artifact.model import module_in
from torchquilt.artifact.state import random_state_kept, state_kept
from torchquilt.compiled import Compiled, compile, wrap
from torchquilt.covering import check_model, cover
from torchquilt.errors import QuiltError
from torchquilt.front.bounds import Generate
from torchquilt.front.dispatch import OUTERMOST, Dispatcher
from torchquilt.front.signatures import OnMiss, is_strict
from torchquilt.front.tracing.frame import Frame
from torchquilt.plugins import registry
from torchquilt.regions.port import ORIGIN, Origin
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.views.observers import DumpDir
from torchquilt.views.progress import tracked

_MODES = ("train", "eval")
_CONTEXTS = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "inference_mode": torch.inference_mode,
}
#: A first call may set attributes that the second reads, so that each needs its own trace.
_MAX_RUNS = 3


@dataclass(frozen=True, init=False, eq=False)
class Example:
    """One call to compile.

    Args:
        args: the positional arguments. A lone tensor is one argument.
        kwargs: the keyword arguments.
        contexts: what the call runs under: context managers such as ``torch.no_grad()`` and
            ``torch.autocast("cpu")``, functions that make one, and ``"train"`` or ``"eval"``.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    contexts: tuple[Any, ...]

    def __init__(
        self,
        args: Sequence[Any] | torch.Tensor = (),
        kwargs: Mapping[str, Any] | None = None,
        contexts: Any = (),
    ) -> None:
        args = (args,) if isinstance(args, torch.Tensor) else args or ()
        if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
            raise QuiltError(
                "An Example takes a tuple of arguments, then a dict of keyword arguments: "
                'tq.Example((x,), {"mask": mask}, [torch.no_grad()]).'
            )
        contexts = (
            contexts if isinstance(contexts, tuple | list) else [contexts] * (contexts is not None)
        )
        for each in contexts:
            named = isinstance(each, str) and each in (*_MODES, *_CONTEXTS)
            if not (named or callable(each) or hasattr(each, "__enter__")):
                raise QuiltError(
                    f"{each!r} is not a context. Give a context manager such as torch.no_grad(), "
                    f"or one of {', '.join(map(repr, (*_MODES, *_CONTEXTS)))}."
                )
        vars(self).update(args=tuple(args), kwargs=dict(kwargs or {}), contexts=tuple(contexts))


def aot_compile(
    model: Callable[..., Any],
    examples: Iterable[Example | Generate | tuple[Any, ...] | dict[str, Any] | torch.Tensor]
    | Example
    | Generate,
    transforms: registry.Transforms = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    dump_dir: DumpDir = None,
    on_miss: OnMiss = "raise",
) -> Compiled:
    """Compile a signature for each example, with its backward if it needs gradients.

    Each example is run, and weights, buffers, arguments and random state are then put back.

    Args:
        model, transforms, fullgraph, dump_dir: as for ``tq.compile``.
        examples: ``Example`` and ``Generate`` objects. A tuple, a dict or a tensor stands for an
            ``Example`` with no contexts.
        dynamic: True traces all sizes as dynamic. Otherwise only marked ones are.
        on_miss: for a call that no signature accepts, ``"raise"`` a ``GuardError``, or
            ``"compile"`` it.
    """
    strict, listed = is_strict(on_miss), _examples(examples)
    compiled = compile(model, transforms, dynamic=dynamic, fullgraph=fullgraph, dump_dir=dump_dir)
    dispatcher, module = compiled._dispatcher, module_in(compiled.original)
    if module is not None and any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise QuiltError("The model has lazy weights. Call it once, then compile it ahead of time.")
    for bounds in (each for each in listed if isinstance(each, Generate)):
        check_model(compiled.original, bounds)
    tracer = dispatcher.tracer
    dispatcher.signatures.enforce()
    tracer.dynamic = bool(dynamic)
    for number, example in enumerate(tracked(listed, "compiling ahead", "example")):
        try:
            with random_state_kept():
                if isinstance(example, Generate):
                    cover(dispatcher, example)
                else:
                    _compile(dispatcher, example)
        except Exception as error:
            error.add_note(f"This happened in example {number} of tq.aot_compile.")
            raise
    with random_state_kept():
        for lowering in tracer.backend.lowerings.values():
            lowering.compile_backward()
    tracer.backend.pipeline.check_call(compiled._scope)
    if captures := compiled._scope.state.get(ModelCaptures):
        captures.clear()
    tracer.dynamic, tracer.sealed = dynamic, strict
    return wrap(dispatcher)  # its class depends on whether bounds were declared


def _examples(examples: Any) -> list[Example | Generate]:
    examples = [examples] if isinstance(examples, Example | Generate) else examples
    is_list = isinstance(examples, Iterable) and not isinstance(examples, torch.Tensor | Mapping)
    if not is_list or not (examples := list(examples)):
        raise QuiltError("tq.aot_compile needs a list of examples, such as [tq.Example((x,))].")
    return [
        each
        if isinstance(each, Example | Generate)
        else Example((), each)
        if isinstance(each, Mapping)
        else Example(each)
        for each in examples
    ]


@contextlib.contextmanager
def entered(example: Example, module: torch.nn.Module | None) -> Iterator[None]:
    """The contexts of ``example``. The modes of ``module`` are put back afterwards."""
    modes = [(each, each.training) for each in module.modules()] if module is not None else []
    try:
        with contextlib.ExitStack() as stack:
            for context in example.contexts:
                if context in _MODES and module is None:
                    raise QuiltError(f"The context {context!r} needs a module, not a function.")
                if context in _MODES:
                    context = getattr(module, context)
                elif isinstance(context, str):
                    context = _CONTEXTS[context]
                made = context if hasattr(type(context), "__enter__") else context()
                if not isinstance(made, torch.nn.Module):  # model.train and model.eval return one
                    stack.enter_context(made)
            yield
    finally:
        for each, training in modes:
            each.training = training


def _compile(dispatcher: Dispatcher, example: Example) -> None:
    with entered(example, module_in(dispatcher.tracer.model)):
        for _ in range(_MAX_RUNS):
            _run(dispatcher, example)
            if dispatcher.signatures.accepts(example.args, example.kwargs):
                break


def _run(dispatcher: Dispatcher, example: Example) -> None:
    """Trace first: that runs nothing, and shows whether the weights need a spare copy."""
    frame = dispatcher.frame_for(example.args, example.kwargs)
    given = example.args, example.kwargs
    with state_kept(
        dispatcher.tracer.model, given, parameters=_may_write_weights(dispatcher, frame)
    ):
        if frame is None:  # so that the call that fails is what marks the model as untraceable
            dispatcher.tracer.skipped.pop(OUTERMOST, None)
        dispatcher(*given)


def _may_write_weights(dispatcher: Dispatcher, frame: Frame | None) -> bool:
    if frame is None or frame.broken:
        return True
    for name in frame.graphs.values():
        lowering = dispatcher.tracer.backend.lowerings[name]
        inputs = lowering.traced.placeholders
        written = lowering.aliasing.mutated if lowering.aliasing else ()
        if any(inputs[i].meta.get(ORIGIN) is Origin.PARAMETER for i in written):
            return True
    return False
