"""Have Dynamo trace one frame, and keep the result as a ``Frame``."""

import contextlib
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchquilt._compat import core, dynamo
from torchquilt._compat.fields import STATIC_MARK
from torchquilt._compat.lock import compile_lock
from torchquilt.front.tracing.custom_functions import custom_rules_kept
from torchquilt.front.tracing.shortcuts import shortcuts
from torchquilt.guards.check import Guards
from torchquilt.guards.paths import Locals
from torchquilt.regions.source import SourceLine, users_line
from torchquilt.runners.collector import collector_paused

#: Dynamo leaves these guards out to save time. Ours cost too little for that.
_GUARD_EVERYTHING = {"skip_guards_on_constant_func_defaults": False}
#: Without it, the bytecode of every call opens and closes a profiler range.
_NO_RANGES = {"record_runtime_overhead": False}


class Call(NamedTuple):
    """A Python frame that is about to run."""

    code: types.CodeType
    globals: dict[str, Any]
    locals: Locals
    closure: Any = ()


@dataclass(eq=False)
class Frame:
    """One traced version of one function: new bytecode, and the guards that it is valid under."""

    #: The function's own code, and the bytecode that runs in its place.
    original: types.CodeType
    code: types.CodeType
    guards: Guards
    globals: dict[str, Any]
    #: What the bytecode needs among its globals: compiled graphs, continuations, constants.
    installed: dict[str, Any] = field(default_factory=dict)
    #: The modules that it needs there, by the name that it calls them.
    imports: dict[str, str] = field(default_factory=dict)
    #: The name of the graph that each installed callable runs.
    graphs: dict[str, str] = field(default_factory=dict)
    #: The code of every function that the trace went through.
    traced_code: tuple[types.CodeType, ...] = ()
    #: Why the trace ended before the function did, and where; None if it reached the end.
    broken: tuple[str, SourceLine | None] | None = None


def run_dynamo(call: Call, backend: Callable[..., Any], *, whole: bool) -> Any:
    """Dynamo's ``DynamoOutput`` for ``call``. With ``whole``, a graph break raises."""
    convert = dynamo.convert_frame
    context = dynamo.CompileContext(convert.get_compile_id({}))
    with (
        dynamo.compile_context(context),
        dynamo.lazy_graph_modules(True),
        dynamo.replaced(convert, "initial_global_state", dynamo.GlobalStateGuard()),
    ):
        builtins = call.globals.get("__builtins__", __builtins__)
        builtins = builtins if isinstance(builtins, dict) else vars(builtins)
        return convert.compile_frame(
            *(call.code, call.globals, call.locals, builtins, call.closure, backend, whole, set()),
            frame_state={},
        )


@contextlib.contextmanager
def tracing(sizes_seen: Any, dynamic: bool | None) -> Iterator[None]:
    """The state that Dynamo needs around a trace.

    ``sizes_seen`` is Dynamo's memory of which sizes have changed. It is per model here, where
    torch has one for the process, so that one model's shapes do not make another's dynamic.
    """
    options = {
        None: {},
        True: {"assume_static_by_default": False},
        False: {"assume_static_by_default": True, "automatic_dynamic_shapes": False},
    }[dynamic]
    dynamo.TorchPatcher.patch()
    with (
        compile_lock(),
        core.disable_current_modes(),
        dynamo.config.patch(options | _GUARD_EVERYTHING | _NO_RANGES),
        dynamo.replaced(dynamo.pgo, "_CODE_STATE", sizes_seen),
        dynamo.utils.chromium_event_timed("dynamo", reset_event_log_on_exit=True),
        dynamo.utils.get_metrics_context(),
        shortcuts(),
        # It does not guard a class that it reached through a closure.
        dynamo.replaced(dynamo.builder, "is_from_closure_source", lambda source: False),
        _true_globals(),
        custom_rules_kept(),
        collector_paused(),
        dynamo.compile_session(),
    ):
        try:
            yield
        finally:
            dynamo.TensorifyState.clear()


def modes_set_aside() -> Any:
    """Hand the torch function modes to Dynamo. In torch 2.11 it takes them by itself."""
    around_trace = dynamo.convert_frame.preserve_global_state(lambda: None).__code__
    takes_them = "torch_function_mode_stack_state_mgr" in around_trace.co_names
    return contextlib.nullcontext() if takes_them else dynamo.mode_stack_state


@contextlib.contextmanager
def _true_globals() -> Iterator[None]:
    """Before torch 2.14, Dynamo finds a function's globals by importing their ``__name__``.

    That fails, or finds another module's, for code from ``exec``, ``runpy`` or a doctest. And
    it takes the standard library's globals for constants, which the environment is not.
    """
    inliner = dynamo.symbolic_convert.InliningInstructionTranslator
    by_name = inliner.get_globals_source_and_value

    def find(tx: Any, name: str) -> Any:
        space = tx.f_globals
        if getattr(sys.modules.get(space.get("__name__")), "__dict__", None) is space:
            found, variable, source = by_name(tx, name)
            is_environment = tx.f_globals.get(name) is os.environ
            if is_environment and isinstance(source, dynamo.source.SkipGuardSource):
                source = source.base
            return found, variable, source
        source = dynamo.source.GlobalSource(
            tx.output.install_global_by_id("___unnamed_scope", space)
        )
        variable = dynamo.builder.VariableBuilder(tx, source)(space)
        return space, variable, dynamo.source.DictGetItemSource(source, name)

    with dynamo.replaced(inliner, "get_globals_source_and_value", find):
        yield


@contextlib.contextmanager
def left_unmarked(model: Any) -> Iterator[None]:
    """Take off again the mark that Dynamo puts on each weight that it reads."""
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    unmarked = [tensor for tensor in tensors if STATIC_MARK not in vars(tensor)]
    try:
        yield
    finally:
        for tensor in unmarked:
            vars(tensor).pop(STATIC_MARK, None)


@contextlib.contextmanager
def methods_noted(names: set[str]) -> Iterator[None]:
    """Add to ``names`` each method of a tensor that is traced, in a block or a subgraph too."""
    add = dynamo.OutputGraph.create_proxy

    def create_proxy(output: Any, kind: str, target: Any, *rest: Any, **named: Any) -> Any:
        if kind == "call_method":
            names.add(target)
        return add(output, kind, target, *rest, **named)

    with dynamo.replaced(dynamo.OutputGraph, "create_proxy", create_proxy):
        yield


def line_of(stack: list[traceback.FrameSummary] | None) -> SourceLine | None:
    """The user's line in one of Dynamo's stacks."""
    return users_line(SourceLine(f.filename, f.lineno or 0, f.line or "") for f in stack or ())


def summary(reason: object) -> str:
    """The gist of one of Dynamo's long messages."""
    lines = [line.strip() for line in str(reason).strip().splitlines()] or [repr(reason)]
    details = [line for line in lines if line.startswith("Explanation: ")][:1]
    return ": ".join([lines[0].rstrip("."), *(d.removeprefix("Explanation: ") for d in details)])[
        :400
    ]
