"""The backend that Dynamo hands its graphs to."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.fx import GraphModule

from torchquilt._compat import autograd, dynamo, warn_if_untested
from torchquilt.errors import QuiltError
from torchquilt.front.lowering.lowering import Lowering
from torchquilt.front.names import Names
from torchquilt.guards.lookups import GLOBAL_HOOKS
from torchquilt.plugins import registry
from torchquilt.regions.program import Program
from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.views import observers as views

DumpDir = str | os.PathLike[str] | None


class Backend:
    """Takes each graph that Dynamo traces through one pipeline."""

    def __init__(self, pipeline: Pipeline, dump_dir: DumpDir = None) -> None:
        warn_if_untested()
        self.__name__ = "torchquilt"
        self.pipeline = pipeline
        self.scope = Scope([*registry.observers(), *views.observers(dump_dir)])
        self.scope.state["pipeline"] = pipeline
        #: How each finished graph was lowered, by its name.
        self.lowerings: dict[str, Lowering] = {}

    def compile(
        self, graph_module: GraphModule, inputs: Sequence[Any], names: Names
    ) -> tuple[Callable[..., Any], str]:
        """The callable for one of Dynamo's graphs, and the graph's name."""
        scope = self.scope
        name = f"g{len(scope.traced)}"
        names.label(graph_module, inputs)
        try:
            scope.traced[name] = self.pipeline.apply(Program(name, "traced", graph_module, scope))
            lowering = Lowering(scope.traced[name], self.pipeline)
            # Without this, torch removes a draw whose result is unused, and later draws differ.
            with autograd.inductor_config.patch(fallback_random=True):
                run = lowering.run(inputs)
        except BaseException:
            # Dynamo may trace the frame again, and that graph should get this name.
            scope.traced.pop(name, None)
            raise
        self.lowerings[name] = lowering
        scope.stats.traces += 1
        return run, name

    def __call__(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        _guard_hooks()
        root = {"L['self']": "", "L['fn']": "", "L['fn'].__self__": ""}
        try:
            run, _ = self.compile(graph_module, inputs, Names(root))
            # torch.compile does not tell us when a call ends. A graph with no break may end one.
            if not getattr(
                getattr(graph_module, "compile_subgraph_reason", None), "graph_break", True
            ):
                self.pipeline.check_call(self.scope)
        except QuiltError as error:
            return _raising(error)
        return run


def backend(transforms: registry.Transforms = None) -> Backend:
    """A backend for ``torch.compile`` that runs ``transforms``, or the default stack."""
    return Backend(registry.pipeline_of(transforms))


def default_backend(
    graph_module: GraphModule, inputs: Sequence[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What ``torch.compile(backend="torchquilt")`` finds."""
    options = dict(options or {})
    try:
        chosen = Backend(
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
