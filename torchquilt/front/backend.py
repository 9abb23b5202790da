"""The backend that Dynamo hands its graphs to."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from torchquilt.front.lowering import Lowering
from torchquilt.front.names import Names
from torchquilt.plugins import registry
from torchquilt.regions.program import Program
from torchquilt.regions.scope import Scope
from torchquilt.transforms.pipeline import Pipeline
from torchquilt.views import observers as views


class Backend:
    """Takes each graph that Dynamo traces through one pipeline."""

    def __init__(self, pipeline: Pipeline, dump_dir: Any = None) -> None:
        self.pipeline = pipeline
        self.scope = Scope([*registry.observers(), *views.observers(dump_dir)])
        self.names = Names({"L['self']": ""})

    def __call__(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.names.label(graph_module, inputs)
        program = Program(f"g{len(self.scope.traced)}", "traced", graph_module, self.scope)
        self.scope.traced[program.name] = program
        self.scope.stats.traces += 1
        return Lowering(self.pipeline.apply(program), self.pipeline).run(inputs)


def backend(transforms: registry.Transforms = None) -> Backend:
    """A backend for ``torch.compile`` that runs ``transforms``, or the default stack."""
    return Backend(registry.pipeline_of(transforms))


def default_backend(
    graph_module: GraphModule, inputs: Sequence[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What ``torch.compile(backend="torchquilt")`` finds."""
    return backend((options or {}).get("transforms"))(graph_module, inputs)
