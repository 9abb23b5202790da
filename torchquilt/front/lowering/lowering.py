"""Take one torch-level graph through AOTAutograd, and keep what saving it will need."""

import contextlib
import copy
import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import autograd, dynamo
from torchquilt._compat.fields import boxed
from torchquilt.errors import GuardError
from torchquilt.front.lowering.aliasing import Aliasing, addressed_inputs
from torchquilt.front.lowering.aot_wrappers import Runtime, noting
from torchquilt.front.lowering.backward import Backward, Boxed
from torchquilt.front.lowering.draws import draw_as_unpadded
from torchquilt.front.lowering.owned import Lifted, check_unwritten
from torchquilt.front.lowering.partition import split_joint
from torchquilt.front.lowering.rerun import Recipe
from torchquilt.front.lowering.returned import related_outputs
from torchquilt.front.lowering.saved import ban_recomputing_from_callers_tensors, copy_exposed
from torchquilt.front.lowering.step_graph import streamline
from torchquilt.front.lowering.unused import Ports, UnusedOutputs
from torchquilt.regions.port import NAME, ORIGIN, Origin
from torchquilt.regions.program import Direction, Program, results_of
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.regions.source import modules_of, source_of
from torchquilt.regions.tidy import tidy
from torchquilt.runners.padding.plan import WRITTEN
from torchquilt.transforms.toolkit.derived.supply import Owned
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage

#: The key of a traced graph's ``meta`` that says that only its inputs were loaded.
OUTLINE = "quilt_outline"
#: The key that says that it takes a training step, for an optimizer that no file holds.
HOLDS_STEP = "quilt_holds_step"
_HOLDS_ACTIVATIONS = "traced with activations"


class Unwrapped(NamedTuple):
    """A program as it was before its WRAP passes, which is what a file holds."""

    callables: dict[Region, RegionCallable | None]
    passes: int
    #: The regions that nothing had kept out of captures yet.
    capturable: set[Region]


@contextlib.contextmanager
def autograd_settings() -> Iterator[None]:
    """How AOTAutograd must be set while it lowers a graph of ours."""
    # Its cache does not know our passes. It forbids retain_graph unless it has looked for
    # buffers to donate to the backward and found none. Under autocast it would cast the backward
    # of what the forward keeps in float32.
    with (
        autograd.config.patch(
            enable_autograd_cache=False, donated_buffer=True, backward_pass_autocast="off"
        ),
        dynamo.replaced(autograd.graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        autograd.linalg_checks_kept(),
    ):
        yield


class Lowering:
    """One traced program, the ATen programs that AOTAutograd makes of it, and what joins them."""

    _compile: Callable[[Direction, GraphModule], Boxed]

    def __init__(self, traced: Program, pipeline: Pipeline) -> None:
        self.traced = traced
        self.pipeline = pipeline
        #: The overlaps that the graph is valid for; None if any will do.
        self.aliasing: Aliasing | None = None
        #: What the backward does about unused outputs. Known once it is compiled.
        self.unused = UnusedOutputs()
        self.backward = Backward(self._prepare_backward)
        #: What autograd put around the compiled code.
        self.runtime: Runtime | None = None
        self.unwrapped: dict[Direction, Unwrapped] = {}
        #: The inputs that passes have added, and the program that takes those too.
        self.owned = Owned()
        self._lifted = traced
        self._linked: dict[Direction, Boxed] = {}
        self._saved_outputs = 0
        self._mutated: list[bool] = []
        self._addressed: set[int] = set()
        self._ports = Ports({}, [])
        self._forward = Graph()

    def through_autograd(
        self, lifted: Lifted, compile_aten: Callable[[Direction, GraphModule], Boxed]
    ) -> Callable[..., Any]:
        """The callable for the whole graph. Its backward is compiled when first needed."""
        self._compile, self.owned = compile_aten, lifted.owned
        self._lifted = lifted.program
        inputs = lifted.inputs[: len(self.traced.placeholders)]
        backend = autograd.aot_autograd(
            inference_compiler=lambda graph, _: compile_aten("inf", graph),
            fw_compiler=lambda graph, _: compile_aten("fwd", graph),
            bw_compiler=lambda graph, _: self._linked.get("bwd") or compile_aten("bwd", graph),
            partition_fn=self._split,
            keep_inference_input_mutations=True,
        )
        with noting(lambda runtime: setattr(self, "runtime", runtime), self.backward):
            compiled: Callable[..., Any] = backend(lifted.program.graph_module, lifted.inputs)
        if any(isinstance(each, torch.Tensor) and not each.is_leaf for each in inputs):
            self.traced.scope.state[_HOLDS_ACTIVATIONS] = True
        self.traced.graph_module.meta[WRITTEN] = []
        if any(self._mutated) or self._addressed:
            # Where autograd has merged inputs or added some, its positions are not ours.
            aligned = len(self._mutated) == len(lifted.inputs)
            written = {i for i in range(len(lifted.inputs)) if not aligned or self._mutated[i]}
            check_unwritten(self.owned, self.traced, written if aligned else None)
            own = set(range(len(inputs)))
            self.aliasing = Aliasing.of(inputs, written & own, self._addressed & own)
            self.traced.graph_module.meta[WRITTEN] = sorted(written & own)
        if "fwd" in self._linked:
            self._plan_reruns(len(lifted.inputs))
        return compiled

    def enclose(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Put what stands outside autograd around ``compiled``."""
        if "fwd" in self._linked:
            compiled = self.backward.around(compiled)
        compiled = self.owned.around(compiled, self.traced.scope, trains="fwd" in self._linked)
        compiled = self.pipeline.enclose(self.traced, compiled)
        return _checked(compiled, self.aliasing, self.traced) if self.aliasing else compiled

    def compile_backward(self) -> None:
        """Compile the backward now, if there is one and no gradient has asked for it yet."""
        if self.runtime and "fwd" in self._linked and "bwd" not in self._linked:
            with self.runtime.compiling_backward() as graph_module:
                self._compile("bwd", copy.deepcopy(graph_module))

    def finish(self, program: Program) -> Boxed:
        """Run the WRAP passes on a compiled or loaded program, and link its regions."""
        callables = {region: vars(region).get("callable") for region in program.regions.values()}
        capturable = {region for region in callables if "no_capture" not in region.data}
        self.unwrapped[program.direction] = Unwrapped(callables, len(program.history), capturable)
        self.pipeline.run_stages(program, Stage.WRAP)
        program.scope.programs[program.name] = program
        for observer in program.scope.observers:
            observer.on_program(program)
        run = self._linked[program.direction] = boxed(program.link())
        return run

    def _plan_reruns(self, count: int) -> None:
        """Unless autograd has merged inputs, or a pass has added state of the graph's own."""
        assert self.runtime is not None
        own = self.runtime.arguments["aot_config"].num_params_buffers
        described = self.runtime.arguments["fw_metadata"].input_info
        if len(described) == own + count and not any(
            each.mutates_data or each.requires_grad for each in described[:own]
        ):
            mutated = {i for i, each in enumerate(described[own:]) if each.mutates_data}
            self.backward.recipe = Recipe(self._lifted, self._forward, mutated)
            self.backward.outputs = list(self._ports.outputs)

    def _prepare_backward(self) -> tuple[Boxed, UnusedOutputs]:
        self.compile_backward()
        # Dynamo's garbage holds the arguments that it traced with, and so their autograd graph.
        # While that lives, a weight keeps its node there, which remembers the weight's shape.
        if self.traced.scope.state.pop(_HOLDS_ACTIVATIONS, False):
            gc.collect()
        return self._linked["bwd"], self.unused

    def _split(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        outputs = options["num_fwd_outputs"]
        self._ports = Ports.of(joint.graph, outputs)
        weights = options.get("static_lifetime_input_indices") or ()
        ban_recomputing_from_callers_tensors(joint.graph, outputs, reusable=weights)
        forward, backward = split_joint(joint, inputs, **options)
        self._saved_outputs = len(results_of(forward.graph)) - outputs
        return forward, backward

    def program_of(self, direction: Direction, graph_module: GraphModule) -> Program:
        """One of AOTAutograd's graphs, made ready for the passes."""
        scope, given = self.traced.scope, self._lifted.placeholders
        if direction != "bwd":
            described = autograd.TracingContext.get().fw_metadata.input_info
            self._mutated = [i.mutates_data or i.mutates_storage_metadata for i in described]
        self._addressed |= addressed_inputs(graph_module.graph)
        if direction == "fwd":
            outputs = autograd.TracingContext.get().fw_metadata.output_info
            self._forward = graph_module.graph
            self.backward.related = related_outputs(self._forward, self._ports.results, outputs)
            copy_exposed(graph_module.graph, self._saved_outputs)
        elif direction == "bwd":
            self.unused = UnusedOutputs.dropped_from(graph_module.graph, self._ports)
        for node in graph_module.graph.find_nodes(op="placeholder"):
            _describe(node, given, direction)
        if direction == "inf" and self.traced.graph_module.meta.get(HOLDS_STEP):
            streamline(graph_module.graph)
        if direction != "bwd":
            draw_as_unpadded(graph_module.graph, self.traced, self.pipeline)
        tidy(graph_module.graph)
        graph_module.recompile()
        program = Program(f"{self.traced.name}.{direction}", direction, graph_module, scope)
        program.saved_outputs = self._saved_outputs if direction == "fwd" else 0
        return program


def _checked(
    compiled: Callable[..., Any], aliasing: Aliasing, traced: Program
) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        if aliasing.holds(inputs):
            return compiled(*inputs)
        reason = (
            "an input that it changes in place overlaps another, or one that it reads with "
            "as_strided starts elsewhere in its storage, unlike when it was traced"
        )
        if traced.graph_module.meta.get(OUTLINE):
            raise GuardError(f"{traced.name} cannot run: {reason}. Pass a clone of that input.")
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


def pair_with_forward(backward: Program) -> None:
    """Tell each backward region which forward regions its gradients are of, the main one first."""
    if backward.direction != "bwd":
        return
    forward = backward.scope.programs[backward.name.removesuffix("bwd") + "fwd"]

    def place(node: Node) -> tuple[Any, ...]:
        return modules_of(node)[-1:], source_of(node)

    homes: dict[tuple[Any, ...], dict[str, None]] = defaultdict(dict)
    for region in forward.regions.values():
        for node in region.nodes:
            homes[place(node)][region.name] = None
    homes.pop(((), None), None)
    for region in backward.regions.values():
        votes = Counter(name for node in region.nodes for name in homes.get(place(node), ()))
        region.forward = tuple(name for name, _ in votes.most_common()) or (*forward.regions,)[-1:]
