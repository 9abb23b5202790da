"""Take a region through Inductor's stages as far as source code.

The region is functional ATen already, so Inductor's own AOTAutograd pass, with its run-time
wrappers, is left out. So is the building of kernels, which it would do one at a time.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import inductor
from torchquilt.regions.effects import draws, is_random, memory_of
from torchquilt.regions.region import Region
from torchquilt.transforms.inductor.losses import with_fused_losses
from torchquilt.transforms.inductor.shortcuts import shortcuts
from torchquilt.transforms.inductor.tracing import alone, settings_for
from torchquilt.transforms.inductor.writes import KEPT_COPY, has_foreach, with_reads_copied

aten = torch.ops.aten
_DRAW = "quilt_draw"


class Unfaithful(Exception):
    """Inductor's code would not do what the region does."""


def lower(region: Region, options: Mapping[str, Any]) -> tuple[str, dict[str, torch.Tensor]]:
    """The source that Inductor generates for ``region``, and the constants that it names."""
    settings = {
        "graph_partition": False,
        "comprehensive_padding": False,
        "benchmark_harness": False,
        "alignment_asserts": False,
        # A kernel sizes its partial sums by the number of threads, so that is written into it.
        **({} if inductor.config.cpp.threads > 0 else {"cpp.threads": torch.get_num_threads()}),
        **settings_for(region, options),
    }
    with (
        shortcuts(),
        alone(region, settings) as (mode, inputs),
        inductor.V.set_fake_mode(mode),
        inductor.lazy_graph_modules(True),
        inductor.DebugContext(),
    ):
        lowering = _lowering_class()  # first, since decompositions use modules that this imports
        exact = inductor.config.fallback_random
        graph_module = _decomposed(region, mode, inputs, exact)
        drawn = [node for node in graph_module.graph.nodes if exact and draws(node)]
        for position, node in enumerate(drawn):
            node.meta[_DRAW] = position
        graph_module = _optimised(graph_module, inputs, fuse_attention=not drawn)
        graph = lowering(
            graph_module, example_inputs=inputs, shape_env=mode.shape_env, is_inference=True
        )
        graph.traced = [port.node for port in region.outputs if port.node is not None]
        graph.own = set(region.nodes)
        graph.freeze_runtime_asserts()
        with inductor.V.set_graph_handler(graph), inductor.V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            module = graph.codegen()[0].value
        _check_draws(graph, len(drawn))
    if graph.torchbind_constants:
        raise Unfaithful("it holds an object that is not a tensor")
    return module, dict(graph.constants)


def _decomposed(region: Region, mode: Any, inputs: Sequence[Any], exact: bool) -> GraphModule:
    table = with_fused_losses(inductor.decompositions())
    if exact:
        for node in filter(draws, region.nodes):
            table.pop(node.target, None)
    forward = with_reads_copied(region.graph_module).forward
    with mode:
        graph_module: GraphModule = inductor.make_fx(lambda *args: forward(*args), table)(*inputs)
    graph = graph_module.graph
    # Inductor looks for the writes to inputs at the end, where AOTAutograd leaves them.
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        graph.output_node().prepend(write)
    _keep_round_trips(graph)
    graph.eliminate_dead_code(lambda node: is_random(node) or node.is_impure())
    return graph_module


def _keep_round_trips(graph: Graph) -> None:
    """On a GPU, Inductor would merge a cast to a narrower float with the cast back."""
    cast = torch.ops.prims.convert_element_type.default
    for node in graph.find_nodes(op="call_function", target=cast):
        narrow, wide = node.all_input_nodes[0], node.meta["val"]
        value = narrow.meta["val"]
        rounds = memory_of(narrow).target is cast and value.is_floating_point()
        if rounds and wide.is_cuda and value.itemsize < wide.itemsize:
            with graph.inserting_before(node):
                kept = graph.call_function(KEPT_COPY, (narrow,))
            kept.meta = dict(narrow.meta)
            node.replace_input_with(narrow, kept)


def _optimised(graph_module: GraphModule, inputs: Sequence[Any], fuse_attention: bool) -> Any:
    graph_module.recompile()
    if _needs_joint_passes(graph_module, fuse_attention):
        graph_module = inductor.joint_passes(graph_module)
        inductor.fake_tensor_prop(graph_module, inputs)
    output = graph_module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
    inductor.view_to_reshape(graph_module)
    inductor.record_strides(graph_module)
    inductor.post_grad_passes(graph_module, is_inference=True)
    return graph_module


def _needs_joint_passes(graph_module: GraphModule, fuse_attention: bool) -> bool:
    """They take long to set up. On a CPU their one gain is the fusing of attention."""
    nodes, config = graph_module.graph.nodes, inductor.config
    if any(getattr(node.meta.get("val"), "is_cuda", False) for node in nodes):
        return True
    if config.joint_custom_pre_pass or config.joint_custom_post_pass:
        return True
    if not config.fallback_random and any(map(is_random, nodes)):
        return True  # they put Inductor's own generator in place
    return fuse_attention and {aten.bmm.default, aten.amax.default} <= {n.target for n in nodes}


def _check_draws(graph: Any, count: int) -> None:
    origins = [getattr(step.node, "fx_node", None) for step in graph.scheduler.nodes]
    order = [node.meta[_DRAW] for node in origins if node is not None and _DRAW in node.meta]
    if list(dict.fromkeys(order)) != list(range(count)):
        raise Unfaithful("it would drop or reorder a random draw")


@functools.cache
def _lowering_class() -> Any:
    class ExactLowering(inductor.GraphLowering):
        """Draws with eager's own kernels, and gives outputs their traced strides and memory."""

        #: The region's outputs, and all its nodes.
        traced: Sequence[Node]
        own: set[Node]

        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            node: Node = self.current_node
            if target is KEPT_COPY and not has_foreach(node.graph):
                copy = super().call_function(aten.clone.default, args, {})
                copy.realize()
                return copy
            if not (inductor.config.fallback_random and target is node.target and draws(node)):
                return super().call_function(target, args, kwargs)
            # Numbers are dealt in memory order, so the input's layout is part of the result.
            args, kwargs = inductor.constrain_to_fx_strides(node, *args, **kwargs)
            return inductor.fallback_handler(target, add_to_fallback_set=False)(*args, **kwargs)

        def output(self, target: Any, args: Any, kwargs: Any) -> Any:
            pairs = zip(args[0], self.traced, strict=True)
            return super().output(target, ([self._as_traced(*pair) for pair in pairs],), kwargs)

        def _as_traced(self, result: Any, node: Node) -> Any:
            traced = node.meta["val"]
            if not isinstance(traced, torch.Tensor):
                return result
            # Inductor may turn `x * 1` into `x`, which a later region may then change.
            name = result.maybe_get_name() if memory_of(node) in self.own else None
            if name in self.graph_inputs and name not in self.mutated_inputs:
                result = inductor.ExternKernel.copy_input(result)
            strides = [n.node.expr if isinstance(n, torch.SymInt) else n for n in traced.stride()]
            return (
                inductor.ExternKernel.require_exact_strides(result, strides) if strides else result
            )

    return ExactLowering
