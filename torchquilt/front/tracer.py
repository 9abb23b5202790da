"""Find the traced code for a call, and trace it if there is none."""

import collections
import contextlib
import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchquilt._compat import dynamo, optim
from torchquilt._compat.fields import active_ddp, undisabled
from torchquilt._compat.lock import compile_lock
from torchquilt.errors import QuiltWarning
from torchquilt.front.backend import Backend
from torchquilt.front.blocks.calls import BlockTracer
from torchquilt.front.names import Names, parameter_names
from torchquilt.front.steps.optimizers import is_step_for_dynamo
from torchquilt.front.steps.tracer import StepTracer
from torchquilt.front.tracing.attributes import AttributesRead, attributes_noted
from torchquilt.front.tracing.failures import Skipped, Unguardable, skipped_for
from torchquilt.front.tracing.frame import (
    Call,
    Frame,
    left_unmarked,
    line_of,
    methods_noted,
    modes_set_aside,
    run_dynamo,
    summary,
    tracing,
)
from torchquilt.front.tracing.handlers import handlers_honoured
from torchquilt.front.tracing.identity import identity_noted
from torchquilt.front.tracing.mistraced import meanings_kept
from torchquilt.front.tracing.python_state import break_graph, python_state_followed
from torchquilt.front.tracing.recurrent import recurrent_layers_unrolled
from torchquilt.guards.check import Failure, first_accepting, is_untraceable, settings
from torchquilt.guards.extract import Extraction, in_order
from torchquilt.guards.identity import identity_guards
from torchquilt.guards.lookups import lookup_guards
from torchquilt.guards.paths import LOCALS, MODEL, Locals, Values
from torchquilt.regions.scope import Trace, log
from torchquilt.runners import stamps
from torchquilt.runners.collector import collected_once

#: How many versions of one function are traced. Calls that fit none of them then run eagerly.
MAX_VERSIONS = 32


class Tracer:
    """Keeps one compiled model's traced frames. It shares none with torch or another model."""

    def __init__(
        self,
        model: Any,
        backend: Backend,
        *,
        dynamic: bool | None,
        fullgraph: bool,
        methods: Sequence[str] = (),
    ) -> None:
        self.model = model
        self.backend = backend
        self.dynamic = dynamic
        self.fullgraph = fullgraph
        #: The methods that are compiled besides ``forward``.
        self.methods = list(methods)
        #: The versions of each function. Code objects compare by content.
        self.frames: dict[types.CodeType, list[Frame]] = {}
        #: The functions that run as Python.
        self.skipped: dict[types.CodeType, Skipped] = {}
        #: Asked before anything is traced. It may raise, or return a frame from elsewhere.
        self.on_miss: Callable[[Call], Frame | None] | None = None
        #: Whether nothing more may be traced. What ``on_miss`` lets pass then runs as Python.
        self.sealed = False
        #: Whether the user has asked for an optimizer's own code to be traced.
        self.traces_optimizer = is_step_for_dynamo(model)
        #: What its traces asked of the model's objects. Another model must be equal in that.
        self.attributes_read: AttributesRead = {}
        self._sizes_seen: Any = None
        #: What the latest trace did that may give another result than eager's.
        self._doubts: dict[str, None] = {}
        callables = [model, *(getattr(model, name) for name in methods)]
        names = (name for each in callables for name in parameter_names(each, keywords=True))
        backend.scope.parameters = tuple(dict.fromkeys(names))
        backend.scope.on_close(self._uninstall)

    @property
    def options(self) -> dict[str, Any]:
        """What a copy of this model is made with."""
        methods = {"methods": self.methods} if self.methods else {}
        return {"dynamic": self.dynamic, "fullgraph": self.fullgraph, **methods}

    def find(self, code: types.CodeType, local: Locals) -> Frame | None:
        """The version of ``code`` that accepts these locals."""
        frame = first_accepting(frames := self.frames.get(code, []), local)
        if frame is not None and frame is not frames[0]:
            self.try_first(frame)
        return frame

    def try_first(self, frame: Frame) -> None:
        """Put ``frame`` before its function's other versions."""
        others = (each for each in self.frames.get(frame.original, ()) if each is not frame)
        self.frames[frame.original] = [frame, *others]

    def frame_for(self, call: Call) -> Frame | None:
        """The version to run for ``call``, traced now if need be. None means: run it as it is."""
        if call.code in self.skipped:
            return None
        with compile_lock():
            frame = self.find(call.code, call.locals)
            if frame is not None and frame.globals is not call.globals:
                return None  # equal code in another module
            if frame is None and self.on_miss is not None:
                frame = self.on_miss(call)
            if frame is None and call.code not in self.skipped and not self.sealed:
                frame = self._trace_or_give_up(call)
            return frame

    def add(self, frame: Frame) -> None:
        """Keep ``frame``, to be tried first."""
        if MODEL in frame.original.co_varnames and not frame.broken:
            # No frame hook is set while it runs, so its graphs need not be hidden from one.
            for name in frame.graphs.keys() & frame.installed.keys():
                frame.globals[name] = undisabled(frame.installed[name])
        self.try_first(frame)

    def refusal(self, frame: Frame, call: Call) -> Failure:
        """Why ``frame`` did not accept ``call``, in the user's names."""
        unsteady = Failure("a value", "it to stay the same", "one that changes as it is read")
        what, expected, got = frame.guards.failure(call.locals) or unsteady
        names = Names.of_call(self.model, call.locals)
        return Failure(names(what), names(expected), got)

    def _trace_or_give_up(self, call: Call) -> Frame | None:
        scope, where = self.backend.scope, self._where(call)
        scope.build_deferred()
        earlier = self.frames.get(call.code, ())
        changed = self.refusal(earlier[0], call) if earlier else None
        if changed and len(earlier) >= MAX_VERSIONS:
            what = changed.what
            scope.run_as_python(where, f"traced {MAX_VERSIONS} times, and {what} has changed again")
            return None
        try:
            with collected_once():
                frame = self._trace(call)
        except Exception as error:
            # If the fault is the model's, Python raises it when it runs the function.
            self.skipped[call.code] = skipped_for(error, fullgraph=self.fullgraph)
            log.info("%s runs as Python", where, exc_info=error)
            return None
        name = next(iter(frame.graphs.values()), where)
        for graph in frame.graphs.values():
            scope.history.note("trace", graph, str(changed or f"the first call of {where}"))
        if changed:
            scope.traces.append(Trace("retrace", name, str(changed)))
        if frame.broken and all(frame.broken != (t.reason, t.source) for t in scope.traces):
            scope.traces.append(Trace("break", name, *frame.broken))
        self.add(frame)
        for doubt in self._doubts:
            advice = "One graph cannot do that, so the result may differ. Leave out fullgraph=True."
            warnings.warn(f"{doubt}. {advice}", QuiltWarning, stacklevel=2)
        return frame

    def _trace(self, call: Call) -> Frame:
        names = Names.of_call(self.model, call.locals)
        earlier = self.frames.get(call.code, ())
        blocks = BlockTracer(self.backend.pipeline, self.backend.scope, names, earlier)
        steps = StepTracer(call)
        while True:
            try:
                return self._trace_with(blocks, steps, call, names)
            except Exception as error:
                if not (steps.learns_from(error) or blocks.retreat(error) or steps.retreat(error)):
                    raise

    def _trace_with(
        self, blocks: BlockTracer, steps: StepTracer, call: Call, names: Names
    ) -> Frame:
        stamps.library.prepare()
        self._doubts.clear()
        if self._sizes_seen is None:
            self._sizes_seen = collections.defaultdict(dynamo.pgo.CodeState)
        graphs: dict[str, str] = {}
        tensor_methods: set[str] = set()
        containers: set[type] = set()

        def compile_graph(graph_module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            run, name = self.backend.compile(graph_module, inputs, names)
            graphs[graph_module.meta.get("backend_id", name)] = name
            return run

        modes = settings()
        with tracing(self._sizes_seen, self.dynamic), left_unmarked(self.model):
            with (
                modes_set_aside(),
                python_state_followed(self._object),
                handlers_honoured(self._object),
                meanings_kept(self._object),
                methods_noted(tensor_methods),
                identity_noted(containers, self._object),
                attributes_noted(self.attributes_read),
                recurrent_layers_unrolled(),
                contextlib.nullcontext() if self.traces_optimizer else steps.intercepting(),
                blocks.intercepting(),
            ):
                backend = steps.around(_split_for_ddp(compile_graph))
                traced = run_dynamo(call, backend, whole=self.fullgraph)
            output = traced.tracer_output.output_graph
            with dynamo.compile_context(dynamo.CompileContext(output.dynamo_compile_id)):
                guards = Extraction(output).guards(traced, call.code, modes)
        block_guards, objects, block_code = blocks.outcome(output)
        guards.guards = in_order([*guards.guards, *block_guards])
        guards.roots["objects"].update(objects)
        traced_code = tuple({*output.tracing_context.traced_code, *block_code})
        values = Values({**guards.roots, LOCALS: call.locals})
        lookups = lookup_guards(guards.guards, values, traced_code, tensor_methods)
        ties, guards.distinct = identity_guards(guards.guards, values, containers)
        guards.guards = in_order([*guards.guards, *lookups, *ties])
        output.local_scope = {}
        if not guards.holds(call.locals):
            failure = guards.failure(call.locals)
            raise Unguardable(
                f"{names(failure.what) if failure else 'a value'} changes as it is read"
            )
        self.backend.scope.traces += blocks.report()
        ended = output.compile_subgraph_reason
        dynamo.skip_code(traced.bytecode)
        return Frame(
            *(call.code, traced.bytecode, guards, call.globals),
            installed={name: call.globals[name] for name in output.installed_globals},
            imports=dict(output.import_sources),
            graphs=graphs,
            traced_code=traced_code,
            broken=(summary(ended.reason), line_of(ended.user_stack))
            if ended.graph_break
            else None,
        )

    def _object(self, tx: Any, reason: str) -> None:
        """Leave a line to Python. With ``fullgraph`` it is traced all the same, with a warning."""
        if not self.fullgraph:
            break_graph(tx, reason)
        line = line_of(dynamo.TracingContext.extract_stack())
        self._doubts[f"{reason} ({line})"] = None

    def _where(self, call: Call) -> str:
        if MODEL not in call.locals:
            return call.code.co_qualname
        called = call.locals[MODEL]
        return str(getattr(called, "__qualname__", type(called).__name__))

    def _uninstall(self) -> None:
        for frame in (frame for frames in self.frames.values() for frame in frames):
            for name in frame.installed:
                frame.globals.pop(name, None)
        self.frames.clear()


def _split_for_ddp(backend: Callable[..., Any]) -> Callable[..., Any]:
    """Under DDP, compile a graph per gradient bucket, so that reducing overlaps the backward."""
    parallel = active_ddp()
    if parallel is None or dynamo.utils.get_optimize_ddp_mode() != "ddp_optimizer":
        return backend
    cap = parallel.bucket_bytes_cap
    first = min(cap, dynamo.FIRST_BUCKET_BYTES)
    split: Callable[..., Any] = dynamo.DDPOptimizer(cap, backend, first).compile_fn
    return split


class FrameHook:
    """What Python calls for each new frame after a graph break, while the hook is set."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        # Dynamo's cache keeps its entries apart by this, and holds it for good.
        self._torchdynamo_orig_backend = object()
        self._managers: list[Any] = []
        #: A function with no tensors comes here at every call, and torch's rules are slow to ask.
        self._traceable: set[tuple[str, types.CodeType]] = set()
        tracer.backend.scope.on_close(self._forget)

    def __call__(self, python_frame: Any, _cache_entry: Any, _frame_state: Any) -> Any:
        code = python_frame.f_code
        is_beside = optim.is_optimizers_code(code) and not self._tracer.traces_optimizer
        if is_beside or code in self._tracer.skipped:
            return dynamo.ConvertFrameReturn(apply_to_code=False)
        dynamo.convert_frame.input_codes.add(code)
        if (code.co_filename, code) not in self._traceable and _never_traced(python_frame):
            return dynamo.ConvertFrameReturn()
        self._traceable.add((code.co_filename, code))
        call = Call(code, python_frame.f_globals, python_frame.f_locals, python_frame.closure or ())
        worthwhile = not is_untraceable() and (
            code in self._tracer.frames or dynamo.convert_frame.has_tensor_in_frame(python_frame)
        )
        frame = self._tracer.frame_for(call) if worthwhile else None
        if frame is None:
            return dynamo.ConvertFrameReturn(apply_to_code=False)
        alive = weakref.ref(frame.guards)
        manager = dynamo.guard_manager(lambda local: bool((g := alive()) and g.holds(local)))
        self._managers.append(manager)
        # torch.compile looks here for each entry of the cache, ours too, when it adds its own.
        dynamo.utils.orig_code_map[frame.code] = code
        compile_id = dynamo.convert_frame.get_compile_id({})
        return dynamo.wrap_guarded_code(dynamo.GuardedCode(frame.code, manager, compile_id))

    def _forget(self) -> None:
        while self._managers:
            dynamo.forget(self._managers.pop())


def _never_traced(python_frame: Any) -> bool:
    """Generators, generated code, setters, and what torch lists as not to be traced."""
    code = python_frame.f_code
    return bool(
        code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        or code.co_name in ("__setattr__", "<module>")
        or (code.co_filename == "<string>" and code.co_name in ("<lambda>", "__new__"))
        or code.co_filename.startswith("<quilt")
        or dynamo.trace_rules.check(code)
    )
