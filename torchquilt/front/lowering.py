"""From one torch-level graph, through autograd and the passes, to a callable."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from torchquilt._compat import autograd, dynamo
from torchquilt.front.aliasing import Aliasing
from torchquilt.front.inline import inline_blocks, lower_blocks
from torchquilt.front.unused import UnusedOutputs
from torchquilt.regions.port import NAME, ORIGIN, Origin
from torchquilt.regions.program import Direction, Program
from torchquilt.regions.tidy import tidy
from torchquilt.transforms.pipeline import Pipeline


class Lowering:
    """Takes one traced program through AOTAutograd, and what comes out through the pipeline."""

    def __init__(self, traced: Program, pipeline: Pipeline) -> None:
        self.traced = traced
        self.pipeline = pipeline
        #: The overlaps that the graph is valid for; None if it changes no input.
        self.aliasing: Aliasing | None = None
        #: The correction for unused outputs; None unless several outputs have gradients.
        self.unused: UnusedOutputs | None = None
        self._saved_outputs = 0
        self._mutated: list[bool] = []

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
            lower_blocks(self.traced, self.pipeline)
            compiled: Callable[..., Any] = backend(self.traced.graph_module, inputs)
        if self.unused is not None:
            compiled = self.unused.around(compiled)
        for transform in self.pipeline:
            compiled = transform.enclose(self.traced, compiled)
        if not any(self._mutated):
            return compiled
        # Where autograd has merged inputs or added some, its positions are not ours.
        aligned = len(self._mutated) == len(inputs)
        mutated = {i for i in range(len(inputs)) if not aligned or self._mutated[i]}
        self.aliasing = Aliasing.of(inputs, mutated)
        return _checked(compiled, self.aliasing, self.traced)

    def _split(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        forward, backward = autograd.min_cut(joint, inputs, **options)
        returned = len(forward.graph.output_node().args[0])
        self._saved_outputs = returned - options["num_fwd_outputs"]
        taken = backward.graph.find_nodes(op="placeholder")
        if sum(node.name.startswith("tangents") for node in taken) > 1:
            self.unused = UnusedOutputs()
        return forward, backward

    def _compile(self, direction: Direction, graph_module: GraphModule) -> Callable[..., Any]:
        scope, given = self.traced.scope, self.traced.placeholders
        if direction != "bwd":
            described = autograd.TracingContext.get().fw_metadata.input_info
            self._mutated = [each.mutates_data for each in described]
        for node in graph_module.graph.find_nodes(op="placeholder"):
            _describe(node, given, direction)
        inline_blocks(graph_module)
        tidy(graph_module.graph)
        graph_module.recompile()
        program = Program(f"{self.traced.name}.{direction}", direction, graph_module, scope)
        program.saved_outputs = self._saved_outputs if direction == "fwd" else 0
        with dynamo.lazy_graph_modules(False):
            program = self.pipeline.apply(program)
        if direction == "bwd":
            forward = scope.programs[f"{self.traced.name}.fwd"]
            _pair(forward, program)
            if self.unused is not None:
                self.unused.learn(forward.graph_module.graph, program.graph_module.graph)
        scope.programs[program.name] = program
        for observer in scope.observers:
            observer.on_program(program)
        run = program.link()
        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def _checked(
    compiled: Callable[..., Any], aliasing: Aliasing, traced: Program
) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        if aliasing.holds(inputs):
            return compiled(*inputs)
        reason = "an input that it changes in place overlaps another, unlike when it was traced"
        traced.scope.fall_back(traced.name, reason)
        return traced.graph_module(*inputs)

    return run


def _describe(node: Node, given: Sequence[Node], direction: Direction) -> None:
    """Give an ATen placeholder the user's name for it, and its origin."""
    described = node.meta.get("desc")
    while isinstance(described, autograd.SubclassGetAttrAOTInput):
        described = described.base
    if isinstance(described, autograd.PlainAOTInput):
        meta = given[described.idx].meta
        node.meta.update({key: meta[key] for key in (NAME, ORIGIN) if key in meta})
    elif described is not None and (described.is_param() or described.is_buffer()):
        node.meta[ORIGIN] = Origin.PARAMETER if described.is_param() else Origin.BUFFER
    if direction == "bwd" and node.meta.get(ORIGIN) not in (Origin.PARAMETER, Origin.BUFFER):
        node.meta[ORIGIN] = Origin.GRADIENT if node.name.startswith("tangents") else Origin.SAVED


def _pair(forward: Program, backward: Program) -> None:
    """Tell each backward region which forward regions made the values that it reads."""
    maker = {port.node: r.name for r in forward.regions.values() for port in r.outputs}
    saved = forward.results[len(forward.results) - forward.saved_outputs :]
    # A backward takes its sizes first; a forward returns them last.
    tensors = [node for node in saved if hasattr(node.meta.get("val"), "shape")]
    taken = [node for node in backward.placeholders if hasattr(node.meta.get("val"), "shape")]
    source = {there: maker.get(here) for there, here in zip(taken, tensors, strict=False)}
    innermost: dict[Any, list[str]] = {}
    for region in forward.regions.values():
        for call in region.modules[-1:]:
            innermost.setdefault(call, []).append(region.name)
    for region in backward.regions.values():
        names = [name for call in region.modules for name in innermost.get(call, ())]
        names = names or [name for port in region.inputs if (name := source.get(port.node))]
        region.forward = tuple(dict.fromkeys(names)) or tuple(forward.regions)[-1:]
