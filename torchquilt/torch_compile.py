"""The backend for ``torch.compile``."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.fx import GraphModule

from torchquilt._compat import autograd, dynamo
from torchquilt._compat.fields import GLOBAL_HOOKS
from torchquilt.errors import QuiltError
from torchquilt.front.backend import Backend
from torchquilt.front.names import Names
from torchquilt.front.tracing.frame import line_of, summary
from torchquilt.plugins import registry
from torchquilt.regions.scope import Trace
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.views.observers import DumpDir, observers
from torchquilt.views.report import Report


class TorchBackend(Backend):
    """A backend for ``torch.compile``. Keep it, to see what was built.

    It has ``regions``, ``stats``, ``pipeline`` and ``explain()``, as a ``Compiled`` does.
    """

    def __init__(self, pipeline: Pipeline, dump_dir: DumpDir = None) -> None:
        super().__init__(pipeline, observers(dump_dir))
        self.__name__ = "torchquilt"

    def explain(self) -> Report:
        """What was built and why: print it, show it in a notebook, or call ``to_dict()``."""
        return Report(self.scope, self.pipeline)

    def __call__(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        _guard_hooks()
        root = {"L['self']": "", "L['fn']": "", "L['fn'].__self__": ""}
        try:
            run, name = self.compile(graph_module, inputs, Names(root))
            self.scope.history.note("trace", name, "torch.compile traced it")
            ended = getattr(graph_module, "compile_subgraph_reason", None)
            if ended is not None and ended.graph_break:
                why = summary(ended.reason), line_of(ended.user_stack)
                self.scope.traces.append(Trace("break", name, *why))
            # torch.compile does not tell us when a call ends. A graph with no break may end one.
            elif ended is not None:
                self.pipeline.check_call(self.scope)
        except QuiltError as error:
            return _raising(error)
        return run


def backend(transforms: registry.Transforms = None) -> TorchBackend:
    """A backend for ``torch.compile`` that runs ``transforms``, or the default stack."""
    return TorchBackend(registry.pipeline_of(transforms))


def default_backend(
    graph_module: GraphModule, inputs: Sequence[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What ``torch.compile(backend="torchquilt")`` finds."""
    options = dict(options or {})
    try:
        chosen = TorchBackend(
            registry.pipeline_of(options.pop("transforms", None)), options.pop("dump_dir", None)
        )
        if options:
            raise QuiltError(f"Unknown option {min(options)!r}. Use 'transforms' or 'dump_dir'.")
    except QuiltError as error:
        return _raising(error)
    return chosen(graph_module, inputs)


def _raising(error: QuiltError) -> Callable[..., NoReturn]:
    """Dynamo wraps what a backend raises, but not what the backend's result raises."""

    def run(*_: Any) -> NoReturn:
        raise error

    return run


def _guard_hooks() -> None:
    """Make ``torch.compile`` notice a hook that is added later, which by default it does not."""
    context = autograd.TracingContext.try_get()
    guards: Any = context.guards_context.dynamo_guards if context else ()
    for guard in list(guards):
        if guard.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT":
            guards.add(guard.originating_source.make_guard(dynamo.GuardBuilder.SEQUENCE_LENGTH))
    if context:
        output = dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        home = output.root_tx.import_source("torch.nn.modules.module")
        for name in GLOBAL_HOOKS:
            hooks = dynamo.source.AttrSource(home, name)
            guards.add(hooks.make_guard(dynamo.GuardBuilder.SEQUENCE_LENGTH))
