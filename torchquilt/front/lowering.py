"""From one torch-level graph, through autograd and the passes, to a callable."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from torchquilt._compat import autograd
from torchquilt.regions.port import NAME, ORIGIN, Origin
from torchquilt.regions.program import Direction, Program
from torchquilt.regions.tidy import tidy
from torchquilt.transforms.pipeline import Pipeline


class Lowering:
    """Takes one traced program through AOTAutograd, and what comes out through the pipeline."""

    def __init__(self, traced: Program, pipeline: Pipeline) -> None:
        self.traced = traced
        self.pipeline = pipeline
        self._saved_outputs = 0

    def run(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        """The callable for the whole graph. Its backward is compiled when first needed."""
        backend = autograd.aot_autograd(
            inference_compiler=lambda graph, _: self._compile("inf", graph),
            fw_compiler=lambda graph, _: self._compile("fwd", graph),
            bw_compiler=lambda graph, _: self._compile("bwd", graph),
            partition_fn=self._split,
            keep_inference_input_mutations=True,
        )
        # AOTAutograd's cache does not know our passes. Donated buffers forbid retain_graph.
        with autograd.config.patch(enable_autograd_cache=False, donated_buffer=False):
            compiled: Callable[..., Any] = backend(self.traced.graph_module, inputs)
        for transform in self.pipeline:
            compiled = transform.enclose(self.traced, compiled)
        return compiled

    def _split(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        forward, backward = autograd.min_cut(joint, inputs, **options)
        returned = len(forward.graph.output_node().args[0])
        self._saved_outputs = returned - options["num_fwd_outputs"]
        return forward, backward

    def _compile(self, direction: Direction, graph_module: GraphModule) -> Callable[..., Any]:
        scope, given = self.traced.scope, self.traced.placeholders
        for node in graph_module.graph.find_nodes(op="placeholder"):
            _describe(node, given, direction)
        tidy(graph_module.graph)
        program = Program(f"{self.traced.name}.{direction}", direction, graph_module, scope)
        program.saved_outputs = self._saved_outputs if direction == "fwd" else 0
        program = self.pipeline.apply(program)
        scope.programs[program.name] = program
        for observer in scope.observers:
            observer.on_program(program)
        run = program.link()
        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def _describe(node: Node, given: Sequence[Node], direction: Direction) -> None:
    """Give an ATen placeholder the user's name for it, and its origin."""
    described = node.meta.get("desc")
    if isinstance(described, autograd.PlainAOTInput):
        node.meta.update(
            {k: v for k, v in given[described.idx].meta.items() if k in (NAME, ORIGIN)}
        )
    if direction == "bwd" and node.meta.get(ORIGIN) not in (Origin.PARAMETER, Origin.BUFFER):
        node.meta[ORIGIN] = Origin.GRADIENT if node.name.startswith("tangents") else Origin.SAVED
