"""Have a block's kernels built while Dynamo or autograd is still at work on the graph around it.

The block's region is only guessed here. The real one takes that code if its structure is equal.
"""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import autograd, saving
from torchquilt.front.blocks.idle_dropout import skip_idle_dropouts
from torchquilt.front.blocks.inline import calls_in, differentiate
from torchquilt.front.blocks.op import Block, Site
from torchquilt.front.blocks.opening import rewriters
from torchquilt.front.lowering.lowering import autograd_settings
from torchquilt.regions.effects import packet_of
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.regions.repeats.modules import call_tree, is_stack
from torchquilt.regions.scope import Scope, log
from torchquilt.regions.tidy import tidy
from torchquilt.runners.policy.verdicts import why_not
from torchquilt.transforms.inductor import Inductor
from torchquilt.transforms.inductor.early import start_early
from torchquilt.transforms.share_repeats import ShareRepeats
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage


def compile_early(traced: Program, pipeline: Pipeline) -> None:
    """Start on the blocks that ``traced`` calls, where nothing is likely to cut them otherwise."""
    if (compiler := _compiler(pipeline)) is None:
        return
    calls: dict[Block, list[Node]] = defaultdict(list)
    for node, site in calls_in(traced.graph_module).items():
        calls[site.block].append(node)
    whole = (block for block, nodes in calls.items() if _stands_alone(block, nodes))
    blocks = list(filter(_is_left_whole, whole))
    if blocks:
        forwards = [_region(block, backward=False) for block in blocks]
        backwards = [_region(block, backward=True) for block in blocks if block.backward]
        start_early(compiler, traced.scope, forwards, backwards)


def compile_while_tracing(graph: Graph, block: Block, pipeline: Pipeline, scope: Scope) -> None:
    """The same for a block of inference, once Dynamo's unfinished ``graph`` has called it twice.

    It goes through autograd once more for this, since Dynamo's fake tensors do not last.
    """
    compiler = None if block.modes.grad or rewriters(pipeline) else _compiler(pipeline)
    calls = [n for n in graph.nodes if isinstance(n.target, Site) and n.target.block is block]
    on_cpu = all(each.device.type == "cpu" and not each.requires_grad for each in block.outputs)
    if compiler and on_cpu and _stands_alone(block, calls):
        try:
            skip_idle_dropouts(block.graph_module)
            with autograd.inductor_config.patch(fallback_random=True), autograd_settings():
                differentiate(guess := dataclasses.replace(block))
                if _is_left_whole(guess):
                    start_early(compiler, scope, [_region(guess, backward=False)], ())
        except Exception:  # it comes again, where it can be reported
            log.debug("a block was not compiled early", exc_info=True)


def _compiler(pipeline: Pipeline) -> Inductor | None:
    match [each for each in pipeline if each.stage in (Stage.PARTITION, Stage.COMPILE)]:
        case [ShareRepeats(), Inductor(skip=()) as compiler, *_]:
            return compiler
    return None


def _stands_alone(block: Block, calls: Sequence[Node]) -> bool:
    """Whether the region of each call but the last will have no other node in it."""
    if block.sizes or len(calls) < 2:
        return False
    first, second = calls[:2]
    between, node = [], first.next
    while node is not second:
        between.append(node)
        node = node.next
    used = [item for item in first.users if item.users]
    return (
        all(node.target is operator.getitem for node in between)
        and len(used) == len(block.outputs)
        and len(set(second.args)) == len(second.args)
    )


def _is_left_whole(block: Block) -> bool:
    if block.forward is None:
        return False
    nodes = list(block.forward.graph.nodes)
    is_cut = any(why_not(n) or packet_of(n) is torch.ops.aten.convolution for n in nodes)
    return not is_cut and not is_stack(call_tree(n for n in nodes if n.op == "call_function"))


def _region(block: Block, backward: bool) -> Region:
    inner = block.backward if backward else block.forward
    assert inner is not None
    graph, copies = Graph(), dict[Node, Node]()
    graph.graph_copy(inner.graph, copies)
    graph.output(tuple(copies[node] for node in block.made(backward)))
    tidy(graph)
    owner: GraphModule = saving.LazyGraphModule(inner, graph)
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    return Region.around("a block", owner, body, {})
