"""Have a block's kernels built while autograd is still at work on the graph around it.

The block's region is only guessed here. The real one takes that code if its structure is equal.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import saving
from torchquilt.front.blocks.inline import calls_in
from torchquilt.front.blocks.op import Block
from torchquilt.regions.effects import packet_of
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.regions.repeats.modules import call_tree, is_stack
from torchquilt.regions.tidy import tidy
from torchquilt.runners.policy.verdicts import why_not
from torchquilt.transforms.inductor import Inductor
from torchquilt.transforms.inductor.early import start_early
from torchquilt.transforms.share_repeats import ShareRepeats
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage


def compile_early(traced: Program, pipeline: Pipeline) -> None:
    """Start on the blocks that ``traced`` calls, where nothing is likely to cut them otherwise."""
    match [each for each in pipeline if each.stage in (Stage.PARTITION, Stage.COMPILE)]:
        case [ShareRepeats(), Inductor(skip=()) as compiler, *_]:
            pass
        case _:
            return
    calls: dict[Block, list[Node]] = defaultdict(list)
    for node, site in calls_in(traced.graph_module).items():
        calls[site.block].append(node)
    blocks = [block for block, nodes in calls.items() if _is_left_whole(block, nodes)]
    if blocks:
        forwards = [_region(block, backward=False) for block in blocks]
        backwards = [_region(block, backward=True) for block in blocks if block.backward]
        start_early(compiler, traced.scope, forwards, backwards)


def _is_left_whole(block: Block, calls: Sequence[Node]) -> bool:
    """Whether each call but the last will be one region, with no other node in it."""
    if block.sizes or block.forward is None or len(calls) < 2:
        return False
    first, second = calls[:2]
    between, node = [], first.next
    while node is not second:
        between.append(node)
        node = node.next
    used = [item for item in first.users if item.users]
    nodes = list(block.forward.graph.nodes)
    return (
        all(node.target is operator.getitem for node in between)
        and len(used) == len(block.outputs)
        and len(set(second.args)) == len(second.args)
        and not any(why_not(n) or packet_of(n) is torch.ops.aten.convolution for n in nodes)
        and not is_stack(call_tree(node for node in nodes if node.op == "call_function"))
    )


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
