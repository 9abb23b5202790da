"""The way in: pick the traced code for a call, have it traced if there is none, and run it."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt._compat.fields import GLOBAL_HOOKS
from torchquilt._compat.lock import compile_lock
from torchquilt.front.names import parameter_names
from torchquilt.front.signatures import Signatures
from torchquilt.front.tracer import FrameHook, Tracer
from torchquilt.front.tracing.frame import Call, Frame
from torchquilt.guards.check import first_accepting, is_untraceable
from torchquilt.guards.paths import MODEL, Locals
from torchquilt.plugins.events import dynamic_sizes
from torchquilt.regions.scope import Trace
from torchquilt.transforms.buckets import parting

_NOTHING = "it breaks the graph wherever it computes, so nothing was compiled"


# Saved files know this function by its name and code, its docstring included. Leave all as is.
def enter(quilt_model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The outermost frame of every trace."""
    return quilt_model(*args, **kwargs)


OUTERMOST = enter.__code__


class Dispatcher:
    """Runs one model through its traces. When it is dropped, so is all that the model holds."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        #: The outermost frame's globals. Dynamo adds to them, so each model has its own.
        self.globals: dict[str, Any] = {"__name__": __name__, "__builtins__": __builtins__}
        self.signatures = Signatures(tracer, OUTERMOST)
        #: Whether a call's guards are checked.
        self.checking = True
        #: Each compiled method has an outermost frame of its own, and so its own traces.
        self._starts = {n: OUTERMOST.replace(co_name=n, co_qualname=n) for n in tracer.methods}
        self._bound: dict[str, Callable[..., Any]] = {}
        self._history = tracer.backend.scope.history
        self._hook = FrameHook(tracer)
        self._part = parting(tracer.backend.pipeline, parameter_names(tracer.model))
        #: The skipped functions that ``explain()`` already lists.
        self.reported: set[types.CodeType] = set()
        for start in (OUTERMOST, *self._starts.values()):
            dynamo.skip_code(start)

    def __call__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        model: Any = None,
        start: types.CodeType = OUTERMOST,
    ) -> Any:
        """Call the model, or the method of it that is given as ``model``."""
        model = self.tracer.model if model is None else model
        self._history.call += 1
        outer_hook = dynamo.set_eval_frame(None)
        try:
            if self._part:
                args, kwargs = self._part(args, kwargs)
            local = {MODEL: model, "args": args, "kwargs": kwargs}
            frames = self.tracer.frames.get(start, [])
            is_checked = self.checking or start is not OUTERMOST
            frame = first_accepting(frames, local) if is_checked else None
            if frame is None:
                if is_untraceable():
                    return self._run_eagerly(model, args, kwargs)
                if start is OUTERMOST:
                    frame, local = self._match(local)
            elif frame is not frames[0]:
                self.tracer.try_first(frame)
            if frame is None or frame.broken:
                return self._run_tracing(frame, Call(start, self.globals, local))
            run = types.FunctionType(frame.code, self.globals)
            return run(model, local["args"], local["kwargs"])
        finally:
            dynamo.set_eval_frame(outer_hook)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a module's ``forward`` alone, without the hooks that a call puts around it."""
        model = self.tracer.model
        if not isinstance(model, torch.nn.Module) or _only_runs_forward(model):
            return self(args, kwargs)
        return self.method("forward", model.forward, args, kwargs)

    def method(
        self, name: str, bound: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call ``bound``, which is the model's method of that name."""
        # The guards are quickest for an object that they have seen, and a bound method is new.
        if self._bound.get(name) != bound:
            self._bound[name] = bound
        return self(args, kwargs, self._bound[name], self._starts.get(name, OUTERMOST))

    def __del__(self) -> None:
        self.tracer.backend.scope.close()

    def frame_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        """The outermost frame's version for these arguments, traced now if need be."""
        if is_untraceable():
            return None
        args, kwargs = self._part(args, kwargs) if self._part else (args, kwargs)
        local = {MODEL: self.tracer.model, "args": args, "kwargs": kwargs}
        return self._match(local)[0] or self._frame_for(Call(OUTERMOST, self.globals, local))

    def _match(self, local: Locals) -> tuple[Frame | None, Locals]:
        """For a loaded model, the signature that a call fits otherwise than to the letter."""
        matcher, frames = self.signatures.matcher, self.tracer.frames.get(OUTERMOST, ())
        if matcher is None:
            return None, local
        frame, local = (None, local) if self.checking else matcher.unchecked(frames, local)
        return (frame, local) if frame else matcher.in_other_spelling(frames, local)

    def _frame_for(self, call: Call) -> Frame | None:
        with compile_lock(), self._marked_dynamic(call.locals):
            return self.tracer.frame_for(call._replace(locals=dict(call.locals)))

    def _run_eagerly(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason = "it was called under a dispatch mode, a torch.func transform or forward-mode AD"
        reason = "it was called under torch.jit.trace" if dynamo.is_jit_tracing() else reason
        self.tracer.backend.scope.run_as_python("the model", reason)
        return model(*args, **kwargs)

    def _run_tracing(self, frame: Frame | None, call: Call) -> Any:
        """Run a call that may need tracing, at its start or after a graph break."""
        tracer, scope, local = self.tracer, self.tracer.backend.scope, call.locals
        traces, skipped = scope.stats.traces, set(tracer.skipped)
        self.signatures.note_start(local)
        if frame is None:
            frame = self._frame_for(call)
        run = types.FunctionType(frame.code if frame else call.code, self.globals)
        hooked = frame.broken if frame else call.code in tracer.skipped
        try:
            dynamo.set_eval_frame(self._hook if hooked and not tracer.fullgraph else None)
            try:
                result = run(local[MODEL], local["args"], local["kwargs"])
            finally:
                dynamo.set_eval_frame(None)
        except BaseException:
            # What could not be traced was this call's fault. The next call may be fine.
            for code in set(tracer.skipped) - skipped:
                del tracer.skipped[code]
            raise
        self._report_skipped()
        if scope.stats.traces != traces:
            tracer.backend.pipeline.check_call(scope)
        return result

    def _report_skipped(self) -> None:
        scope = self.tracer.backend.scope
        for code, (reason, line, failed) in list(self.tracer.skipped.items()):
            where = "the model" if code == OUTERMOST else code.co_qualname
            if failed:
                scope.run_as_python(where, reason, line)
            elif reason and code not in self.reported:
                self.reported.add(code)
                scope.traces.append(Trace("break", where, reason, line))
        if not scope.programs and not scope.fallbacks.keys() - {("the model", _NOTHING)}:
            first = next((trace for trace in scope.traces if trace.kind == "break"), None)
            if first is not None:
                scope.run_as_python("the model", _NOTHING, first.source)

    @contextlib.contextmanager
    def _marked_dynamic(self, local: Locals) -> Iterator[None]:
        """Mark the dimensions that are dynamic at once, and leave the tensors as they were."""
        by_position = zip(parameter_names(local[MODEL]), local["args"], strict=False)
        given = {**dict(by_position), **local["kwargs"]}
        before: list[tuple[torch.Tensor, dict[str, Any]]] = []
        asked = self.tracer.backend.pipeline.dynamic_dims().items()
        marks = [(given.get(name), dim) for name, dims in asked for dim in dims]
        expected, numbers = dynamic_sizes(given) if self.tracer.dynamic is None else ([], [])
        for tensor, dim in [*marks, *expected]:
            if isinstance(tensor, torch.Tensor) and -tensor.ndim <= dim < tensor.ndim:
                before.append((tensor, dict(vars(tensor))))
                dynamo.maybe_mark_dynamic(tensor, dim % tensor.ndim)
        config: Any = torch.compiler.config
        sources = [config.dynamic_sources, *(rf".*\.{name}$" for name in numbers)]
        try:
            with config.patch(dynamic_sources=",".join(filter(None, sources))):
                yield
        finally:
            for tensor, members in reversed(before):
                vars(tensor).clear()
                vars(tensor).update(members)


def _only_runs_forward(module: torch.nn.Module) -> bool:
    """Whether calling ``module`` is the same as calling its ``forward``."""
    shared, own = vars(torch.nn.modules.module), vars(module)
    hooked = any(shared[name] or own[name.removeprefix("_global")] for name in GLOBAL_HOOKS)
    return not hooked and type(module).__call__ is torch.nn.Module.__call__
