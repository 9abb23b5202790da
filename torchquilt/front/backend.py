"""A compile: take one of Dynamo's graphs through every stage, to a callable."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torchquilt._compat import autograd, dynamo, warn_if_untested
from torchquilt.front.blocks.early import compile_early
from torchquilt.front.blocks.idle_dropout import skip_idle_dropouts
from torchquilt.front.blocks.inline import inline_blocks, lower_blocks
from torchquilt.front.blocks.opening import close_blocks, open_blocks, rewriters
from torchquilt.front.blocks.stitch import stitched
from torchquilt.front.lowering.backward import Boxed
from torchquilt.front.lowering.custom_backwards import tie_constant_gradients
from torchquilt.front.lowering.lowering import (
    HOLDS_STEP,
    Lowering,
    autograd_settings,
    pair_with_forward,
)
from torchquilt.front.lowering.owned import lift, refuse_in_a_step
from torchquilt.front.names import Names
from torchquilt.plugins import registry
from torchquilt.regions.display import Table
from torchquilt.regions.program import Direction, Program
from torchquilt.regions.region import Region
from torchquilt.regions.scope import Observer, Scope, Stats
from torchquilt.runners.collector import collected_once
from torchquilt.transforms.toolkit.blame import blamed_for_edits
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage


class Backend:
    """Takes each graph that Dynamo traces through one pipeline."""

    def __init__(self, pipeline: Pipeline, observers: Iterable[Observer]) -> None:
        warn_if_untested()
        self.pipeline = pipeline
        self.scope = Scope([*registry.observers(), *observers])
        self.scope.state["pipeline"] = pipeline
        self.scope.rewriters = tuple(str(each.name) for each in rewriters(pipeline))
        #: How each finished graph was lowered, by its name.
        self.lowerings: dict[str, Lowering] = {}

    @property
    def regions(self) -> Mapping[str, Region]:
        """Name to region, in execution order. Read-only."""
        scope = self.scope
        return Table("the regions", lambda: {region.name: region for region in scope.regions()})

    @property
    def stats(self) -> Stats:
        """The counters, as they are now."""
        return copy.copy(self.scope.stats)

    def compile(
        self, graph_module: GraphModule, inputs: Sequence[Any], names: Names
    ) -> tuple[Callable[..., Any], str]:
        """The callable for one of Dynamo's graphs, and the graph's name."""
        scope = self.scope
        name = f"g{len(scope.traced)}"
        names.label(graph_module, inputs)
        traced = scope.traced[name] = Program(name, "traced", graph_module, scope)
        lowering = Lowering(traced, self.pipeline)
        try:
            run = run_stages(lowering, inputs)
        except BaseException:
            # Dynamo may trace the frame again, and that graph should get this name.
            del scope.traced[name]
            raise
        self.lowerings[name] = lowering
        scope.stats.traces += 1
        return run, name


def run_stages(lowering: Lowering, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The stages of a compile, in their order."""
    traced, pipeline = lowering.traced, lowering.pipeline

    def compile_aten(direction: Direction, graph_module: GraphModule) -> Boxed:
        """Called for the forward at once, and for the backward when that is first needed."""
        with collected_once():
            inline_blocks(graph_module)
            program = lowering.program_of(direction, graph_module)
            with dynamo.lazy_graph_modules(False):
                pipeline.run_stages(program, Stage.PARTITION, Stage.COMPILE)
                pair_with_forward(program)
                return lowering.finish(program)  # WRAP, where a loaded program joins in

    is_edited = skip_idle_dropouts(traced.graph_module)
    opened = open_blocks(traced.graph_module, pipeline)
    traced.examples = inputs
    pipeline.run_stages(traced, Stage.REWRITE)
    traced.examples = ()
    if is_step := traced.graph_module.meta.get(HOLDS_STEP):
        refuse_in_a_step(traced)
    # A failure with a step or with shared blocks is tried again without, before a pass is blamed.
    editors = [] if is_step or opened else list(pipeline)
    # Without this, torch removes a draw whose result is unused, and later draws differ.
    with autograd.inductor_config.patch(fallback_random=True):
        with autograd_settings(), blamed_for_edits(editors, traced):
            lifted = lift(traced, inputs)
            tie_constant_gradients(lifted.program.graph_module)
            close_blocks(lifted.program.graph_module, opened)
            are_closed = lower_blocks(lifted.program)
            compile_early(lifted.program, pipeline)
            # A node that was edited or copied may not have the value that it would be traced with.
            is_as_traced = are_closed and not (is_step or is_edited or rewriters(pipeline))
            with stitched(lifted) if is_as_traced else contextlib.nullcontext(lifted) as given:
                compiled = lowering.through_autograd(given, compile_aten)
        return lowering.enclose(compiled)
