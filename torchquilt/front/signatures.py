"""A model's traced calls as its signatures: what each takes, and why none takes a given call."""

from __future__ import annotations

import inspect
import threading
import types
from collections.abc import Iterator
from typing import Any, Literal

import torch

from torchquilt.errors import GuardError, QuiltError
from torchquilt.front.names import Names
from torchquilt.front.tracer import Tracer
from torchquilt.front.tracing.frame import Call, Frame
from torchquilt.guards.check import Failure, first_failure
from torchquilt.guards.matcher import SignatureMatcher
from torchquilt.guards.paths import LOCALS, MODEL, Locals, Values, expression, local_path
from torchquilt.guards.spelling import ARGS, KWARGS
from torchquilt.regions.canonical import code_digest

OnMiss = Literal["raise", "compile"]
_MODEL = local_path(MODEL)
_TRAINING = (*_MODEL, "{0}.training")


def is_strict(on_miss: OnMiss) -> bool:
    """Whether the user's ``on_miss`` forbids tracing."""
    if on_miss not in ("raise", "compile"):
        raise QuiltError(f'on_miss={on_miss!r} is not understood. Use "raise" or "compile".')
    return on_miss == "raise"


class Signatures:
    """The outermost frames of one model. Only ``enforce`` has an effect on its calls."""

    def __init__(self, tracer: Tracer, outermost: types.CodeType) -> None:
        self.tracer, self._outermost = tracer, outermost
        #: Set by ``enforce``.
        self.matcher: SignatureMatcher | None = None
        self._running = threading.local()

    def enforce(self) -> None:
        """From now on a call fits in any spelling, and a sealed model refuses one that does not."""
        self.matcher, self.tracer.on_miss = SignatureMatcher(self.tracer.model), self._miss

    @property
    def frames(self) -> list[Frame]:
        """The signatures, in the order of their graphs."""
        frames = reversed(self.tracer.frames.get(self._outermost, ()))
        return sorted(frames, key=lambda f: min((int(g[1:]) for g in f.graphs.values()), default=0))

    def accepts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a signature's guards hold. Behind a graph break, only the first are checked."""
        given = {MODEL: self.tracer.model, "args": args, "kwargs": kwargs}
        for frame in self.frames:
            again = self.respelled(frame, given)
            for local in (given,) if again is given else (given, again):
                if frame.guards.holds(local) and (not frame.broken or self._starts_well(local)):
                    return True
        return self._outermost in self.tracer.skipped and self._starts_well(given)

    def respelled(self, frame: Frame, local: Locals) -> Locals:
        """The call as ``frame`` spells it, if spellings count as the same."""
        return self.matcher.respelled(frame.guards, local) if self.matcher else local

    def outdated(self) -> Failure | None:
        """What has changed in the model, if no signature fits it in train or in eval mode."""
        values, failure = Values({LOCALS: {MODEL: self.tracer.model}}), None
        for frame in self.frames:
            own = (g for g in frame.guards.guards if g.path[:2] == _MODEL and g.kind != "same")
            failure = first_failure((g for g in own if g.path[-1] != _TRAINING[-1]), values)
            if failure is None:
                return None
        names = Names.of_call(self.tracer.model, {MODEL: None})
        return failure and failure._replace(what=names(failure.what))

    def describe(self, frame: Frame) -> dict[str, Any]:
        """What a signature takes, for people."""
        names = Names.of_call(self.tracer.model, {MODEL: None})
        settings = frame.guards.ambient.expected
        inputs = {
            names(expression(path)): repr(expected)
            for path, kind, expected in frame.guards.guards
            if path[:2] in (ARGS, KWARGS)
            and (kind == "tensor" or (kind, len(path)) == ("equals", 3))
        }
        return {
            "inputs": inputs,
            "grad_mode": settings.get("grad_mode"),
            "autocast": {
                k: v for k, v in settings.items() if k.endswith(" autocast") and v != "False"
            },
            "training": next(
                (g.expected for g in frame.guards.guards if g.path == _TRAINING), None
            ),
            "graphs": list(frame.graphs.values()),
            "graph_break": str(frame.broken[1]) if frame.broken else None,
        }

    def note_start(self, local: Locals) -> None:
        """A call begins that may reach frames which were not compiled."""
        given = (*local["args"], *local["kwargs"].values())
        self._running.tensors = {id(each) for each in given if isinstance(each, torch.Tensor)}

    def _miss(self, call: Call) -> Frame | None:
        """Serve a function whose lines have moved, or refuse the call if nothing may be traced."""
        tracer = self.tracer
        if call.code not in tracer.frames and self._adopt(call):
            frame = tracer.find(call.code, call.locals)
            if frame is not None or call.code in tracer.skipped:
                return frame
        if not tracer.sealed:
            return None
        frames = tracer.frames.get(call.code, ())
        if call.code == self._outermost or (frames and self._is_start(call)):
            raise self._refusal(call)
        # Part of the call has run, so an error now would leave it half done.
        what = tracer.refusal(frames[0], call).what if frames else None
        reason = f"{what} is not what was compiled" if what else "no example reached it"
        tracer.backend.scope.run_as_python(call.code.co_qualname, f"it runs as Python: {reason}")
        return None

    def _adopt(self, call: Call) -> bool:
        """File under ``call.code`` what was stored for the same code at other lines."""
        tracer, code = self.tracer, call.code

        def is_same(other: types.CodeType) -> bool:
            return other.co_qualname == code.co_qualname and code_digest(other) == code_digest(code)

        for other in filter(is_same, list(tracer.skipped)):
            tracer.skipped[code] = tracer.skipped[other]
            return True
        for other in filter(is_same, list(tracer.frames)):
            if tracer.frames[other][0].globals is call.globals:
                for frame in reversed(tracer.frames.pop(other)):
                    frame.original = code
                    tracer.add(frame)
                return True
        return False

    def _is_start(self, call: Call) -> bool:
        """Whether ``call`` is the model's own function, or is handed the model's arguments."""
        if call.code.co_varnames == self._outermost.co_varnames:  # that of a compiled method
            return True
        if any(call.code == function.__code__ for function in self._functions()):
            return True
        given = getattr(self._running, "tensors", ())
        is_continuation = "resume_in_" in call.code.co_name
        return not is_continuation and any(id(value) in given for value in call.locals.values())

    def _functions(self) -> Iterator[types.FunctionType]:
        """The model's function and those that it wraps."""
        model = self.tracer.model
        function = model.forward if isinstance(model, torch.nn.Module) else model
        function = getattr(function, "__func__", function)
        while isinstance(function, types.FunctionType):
            yield function
            function = getattr(function, "__wrapped__", None)

    def _starts_well(self, local: Locals) -> bool:
        """Whether the frames of the model's own functions accept these arguments."""
        model = self.tracer.model
        owner: list[Any] = [model] if isinstance(model, torch.nn.Module) else []
        owner = [model.__self__] if inspect.ismethod(model) else owner
        for depth, function in enumerate(self._functions()):
            try:
                signature = inspect.signature(function, follow_wrapped=False)
                bound = signature.bind(*owner, *local["args"], **local["kwargs"])
            except TypeError:
                return False
            given = {k: v for k, v in bound.arguments.items() if isinstance(v, torch.Tensor)}
            bound.apply_defaults()
            inner = {**inspect.getclosurevars(function).nonlocals, **bound.arguments}
            frames = self.tracer.frames.get(function.__code__, ())
            # A wrapper may change the other arguments on the way in.
            fits = (_fits(f, given) if depth else f.guards.holds(inner) for f in frames)
            if frames and not any(fits):
                return False
        return True

    def _refusal(self, call: Call) -> GuardError:
        lines = []
        outermost = call.code == self._outermost
        for number, frame in enumerate(self.frames if outermost else self.tracer.frames[call.code]):
            local, takes = call.locals, call.code.co_qualname
            if outermost:
                local, inputs = self.respelled(frame, local), self.describe(frame)["inputs"]
                takes = "; ".join(f"{k}: {v.partition(' on ')[0]}" for k, v in inputs.items())
            why = self.tracer.refusal(frame, call._replace(locals=local))
            lines.append(f"\n  signature {number} ({takes}): {why}")
        return GuardError(
            f"No compiled signature accepts this call.{''.join(lines) or ' There are none.'}\n"
            'Compile it ahead too, or pass on_miss="compile" to tq.load or tq.aot_compile.'
        )


def _fits(frame: Frame, tensors: Locals) -> bool:
    paths = set(map(local_path, tensors))
    guards = [
        guard for guard in frame.guards.guards if guard.path in paths and guard.kind != "same"
    ]
    return first_failure(guards, Values({LOCALS: tensors})) is None
