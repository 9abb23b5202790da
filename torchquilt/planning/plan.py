"""What a model would get on CUDA, worked out with no GPU and no weights."""

import copy
import dataclasses
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchquilt._compat import core
from torchquilt.compiled import Compiled, compile
from torchquilt.errors import QuiltError
from torchquilt.plugins import registry
from torchquilt.regions.scope import Scope, Trace
from torchquilt.regions.source import SourceLine
from torchquilt.transforms.toolkit.transform import Stage, Transform
from torchquilt.views.report import Report


def plan(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    transforms: registry.Transforms = None,
    *,
    dynamic: bool | None = None,
) -> Report:
    """The regions, masks and reasons that ``model(*args, **kwargs)`` would get on CUDA.

    It needs no GPU and allocates no weights: the model and its inputs may be on any device,
    ``meta`` included, and are not changed. With gradients enabled the backward is planned too.
    COMPILE passes are left out.

    Args:
        model: a module, a function, or a ``Compiled``, whose passes are then the default.
        args: a tuple of positional arguments, or a single one.
        kwargs: keyword arguments.
        transforms, dynamic: as for ``tq.compile``.
    """
    if isinstance(model, Compiled):
        model, transforms = model.original, model.pipeline if transforms is None else transforms
    if isinstance(model, type) or not callable(model):
        raise QuiltError(f"tq.plan takes a module or a function, not {model!r:.80}.")
    if not isinstance(kwargs, Mapping | None):
        raise QuiltError(
            f"kwargs must be a dict, not a {type(kwargs).__name__}. Put the positional "
            "arguments in one tuple: tq.plan(model, (x, y))."
        )
    passes = [each for each in registry.pipeline_of(transforms) if each.stage != Stage.COMPILE]
    call = (model, tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))
    try:
        scope = _trace(call, passes, dynamic, "meta")
    except QuiltError:
        raise
    except Exception as error:
        line = _line_of(error)
        if _is_about_cuda(error, line):
            raise QuiltError(
                f"tq.plan cannot follow code that names the CUDA device itself ({line}). "
                "Take the device from a tensor there: device=x.device."
            ) from error
        # Some code refuses the meta device, as autocast does. If the fault is the model's own,
        # it comes again.
        scope = _trace(call, passes, dynamic, "cpu")
        why = f"it cannot run on the meta device: {_first_line(error)}"
        scope.traces = [trace for trace in scope.traces if trace.kind != "block refused"]
        scope.traces.append(Trace("cpu stand-in", "the model", why, line))
    return Report(scope, passes, planned="cuda")


def _is_about_cuda(error: Exception, line: SourceLine | None) -> bool:
    """Whether ``torch.cuda`` raised ``error``, or the user's line names that device."""
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return torch.cuda.__file__ in files or (line is not None and "cuda" in line.code.lower())


def _trace(call: Any, passes: list[Transform], dynamic: bool | None, device: str) -> Scope:
    from torchquilt.planning.fake_cuda import Planning
    from torchquilt.planning.stand_in import StandIn, allowing_meta_constants

    stand_in = StandIn(device)
    try:
        model, (args, kwargs) = stand_in.copy(call[0], call[1:])
    except (TypeError, RuntimeError, copy.Error) as error:
        raise QuiltError(
            f"tq.plan works on a copy of the model and its inputs, and cannot make one: "
            f"{_first_line(error)}. Remove what copy.deepcopy refuses."
        ) from error
    # Copies, so that the user's runner does not list the plan's regions as its own.
    pipeline = Planning([copy.copy(each) for each in passes])
    pipeline.stand_in = stand_in
    planned = compile(model, pipeline, dynamic=dynamic, dump_dir="")
    scope = planned._scope
    with allowing_meta_constants(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # Attention on the meta device warns of gradients' values, and a plan has none.
        warnings.filterwarnings("ignore", ".*an autograd kernel was not registered")
        try:
            _backward(planned(*args, **kwargs))
        except Exception as error:
            if isinstance(error, QuiltError) or not stand_in.guesses:
                raise
            why = f"with made-up values, {_first_line(error)}"
            scope.traces.append(Trace("stopped", "the model", why, _line_of(error)))
    for line in dict.fromkeys(_placed(line, scope) for line in stand_in.guesses if line):
        if not line.file.startswith("<eval_with_key>"):  # inside a graph, none matters
            scope.traces.append(Trace("guess", "the model", "it takes them to be ones", line))
    return scope


def _placed(line: SourceLine, scope: Scope) -> SourceLine:
    """On Python 3.13, the test that Dynamo leaves at a break has its function's first line."""
    if not line.code.lstrip().startswith(("def ", "@")):
        return line
    breaks = (trace.source for trace in scope.traces if trace.kind == "break" and trace.source)
    return min((at for at in breaks if at.file == line.file and at.line > line.line), default=line)


def _backward(result: Any) -> None:
    """Differentiate ``result``, with no gradient left on any tensor."""
    outputs = [each for each in _tensors(result) if each.grad_fn is not None]
    nodes = {each.grad_fn for each in outputs}
    waiting, leaves = list(nodes), []
    while waiting:
        node: Any = waiting.pop()
        leaves += [node.variable] if hasattr(node, "variable") else []
        following = {each for each, _ in node.next_functions if each is not None} - nodes
        nodes |= following
        waiting += following
    if leaves:
        gradients = [torch.ones_like(each) for each in outputs]
        torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)


def _tensors(result: Any) -> list[torch.Tensor]:
    found = []
    for leaf in core.pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += _tensors([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _line_of(error: Exception) -> SourceLine | None:
    from torchquilt.planning.stand_in import line_among

    return line_among(traceback.extract_tb(error.__traceback__))
