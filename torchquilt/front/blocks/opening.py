"""Show the REWRITE passes the whole model, and afterwards share the blocks that are still equal.

A pass thus gets the graph that it would get without ``ShareRepeats``, with the model's own paths.
"""

import copy
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import core, saving
from torchquilt._compat.fields import version_of
from torchquilt.front.blocks.arguments import is_static_tensor
from torchquilt.front.blocks.inline import calls_in, put_in_place
from torchquilt.front.blocks.op import Block, Layout, Modes, Site
from torchquilt.front.blocks.refusal import Refused
from torchquilt.regions.canonical import node_lines
from torchquilt.regions.port import NAME
from torchquilt.transforms.buckets import Buckets
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.propagate import faking, propagate, value_of, with_modes
from torchquilt.transforms.toolkit.transform import Stage, Transform

#: The modes of each call that may be closed again, by its key in ``nn_module_stack``.
Opened = Mapping[str, Modes]


def rewriters(pipeline: Pipeline) -> list[Transform]:
    """The passes that work on torch-level graphs. ``Buckets`` only stands around them."""
    return [each for each in pipeline if each.stage is Stage.REWRITE and type(each) is not Buckets]


def open_blocks(graph_module: GraphModule, pipeline: Pipeline) -> Opened:
    """Put the torch-level ops of each block in place of its call, if a pass will read them."""
    if not rewriters(pipeline) or not (calls := calls_in(graph_module)):
        return {}
    graph = graph_module.graph
    before = set(graph.nodes)
    closable = [site for site in calls.values() if not _may_lose_saved(site)]
    put_in_place(graph_module, calls)
    made = [node for node in graph.nodes if node not in before]
    _unshare_bodies(graph_module, made)
    _trace_values(graph_module, [node for node in made if value_of(node) is not None])
    return {next(reversed(site.stack)): site.block.modes for site in closable}


def _may_lose_saved(site: Site) -> bool:
    """Whether the caller writes to an input or a result, which the block's backward might read."""
    return site.block.modes.grad and any(
        version_of(tensor) != version for tensor, version in site.versions
    )


def _unshare_bodies(graph_module: GraphModule, nodes: Sequence[Node]) -> None:
    """A pass may edit the body of a checkpoint in one layer alone."""
    shared = set()
    for node in nodes:
        if node.op == "get_attr" and isinstance(
            body := getattr(graph_module, str(node.target)), GraphModule
        ):
            shared.add(str(node.target))
            node.target = f"_body_{node.name}"
            graph_module.add_module(node.target, copy.deepcopy(body))
    for name in shared:
        delattr(graph_module, name)
    if shared:
        graph_module.recompile()


def _trace_values(graph_module: GraphModule, nodes: Sequence[Node]) -> None:
    """The copies came with the values of the block's own trace, which do not mix with these."""
    propagate(graph_module, set(nodes), traced=True)
    with faking(list(graph_module.graph.find_nodes(op="placeholder"))) as mode:
        values = core.pytree.tree_leaves(list(map(value_of, nodes)))
    if any(getattr(v, "fake_mode", None) is not mode for v in values if torch.is_tensor(v)):
        raise Refused("the passes cannot be shown its ops")


@dataclass
class _Run:
    """The nodes of one call of a block, as the passes left them."""

    #: The modules around them, the block last.
    stack: dict[str, Any]
    modes: Modes
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]

    def within(self, node: Node) -> dict[str, Any]:
        """The modules around ``node`` inside the block, by paths that start there."""
        prefix = f"{next(reversed(self.stack.values()))[0]}."
        inner = list(node.meta["nn_module_stack"].items())[len(self.stack) :]
        return {key: (path.removeprefix(prefix), kind) for key, (path, kind) in inner}

    def key(self, owner: GraphModule) -> Any:
        """Equal for two runs only if one graph, with one's sources and tags, serves both."""
        groups: dict[Any, int] = {}
        tags = [
            (
                tuple(self.within(node).values()),
                *map(repr, map(node.meta.get, ("stack_trace", "recompute", "custom"))),
                groups.setdefault(node.meta.get("ac_graph_id"), len(groups)),
            )
            for node in self.nodes
        ]
        layouts = [Layout.of(value_of(node)) for node in (*self.inputs, *self.outputs)]
        lines = node_lines(owner, self.nodes, self.inputs)
        return self.modes, *lines, *tags, *layouts, *map(self.nodes.index, self.outputs)


def close_blocks(graph_module: GraphModule, opened: Opened) -> None:
    """Make calls of one block again of those that the passes have treated alike."""
    if not opened:
        return
    alike: dict[Any, list[_Run]] = defaultdict(list)
    for run in _runs(graph_module.graph, opened):
        alike[run.key(graph_module)].append(run)
    blocks = [(runs, _block(graph_module, runs[0])) for runs in alike.values() if len(runs) > 1]
    replaced: dict[Node, Node] = {}
    pairs = ((run, block) for runs, block in blocks for run in runs)
    for run, block in sorted(pairs, key=lambda pair: pair[0].nodes[0]):
        _call(run, block, replaced)
    graph_module.recompile()


def _runs(graph: Graph, opened: Opened) -> Iterator[_Run]:
    def call_of(node: Node) -> str | None:
        keys = node.meta.get("nn_module_stack", ()) if node.op != "output" else ()
        return next((key for key in keys if key in opened), None)

    body = [node for node in graph.nodes if node.op != "placeholder"]
    with closing(with_modes(body)) as ordered:
        modes = {node: Modes.now() for node in ordered}
    for key, grouped in itertools.groupby(body, call_of):
        nodes = list(grouped)
        computing = [i for i, node in enumerate(nodes) if node in modes]
        if key is None or not computing:
            continue
        nodes = nodes[computing[0] : computing[-1] + 1]
        inside = set(nodes)
        inputs = list({a: None for node in nodes for a in node.all_input_nodes if a not in inside})
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        are_tensors = all(is_static_tensor(value_of(node)) for node in (*inputs, *outputs))
        if outputs and are_tensors and modes[nodes[0]] == modes[nodes[-1]]:
            stack = list(nodes[0].meta["nn_module_stack"].items())
            around = dict(stack[: [name for name, _ in stack].index(key) + 1])
            mode = modes[nodes[0]]._replace(attention=opened[key].attention)
            yield _Run(around, mode, nodes, inputs, outputs)


def _block(owner: GraphModule, run: _Run) -> Block:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in run.inputs}
    for node in run.inputs:
        copies[node].meta = {k: v for k, v in node.meta.items() if k in (NAME, "example_value")}
    for node in run.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta["nn_module_stack"] = run.within(node)
    graph.output(tuple(copies[node] for node in run.outputs))
    inputs, outputs = ([Layout.of(value_of(n)) for n in each] for each in (run.inputs, run.outputs))
    return Block(saving.LazyGraphModule(owner, graph), inputs, outputs, run.modes)


def _call(run: _Run, block: Block, replaced: dict[Node, Node]) -> None:
    """Put a call of ``block`` in place of ``run``. ``replaced`` has the results of earlier ones."""
    graph, site = run.nodes[0].graph, _CheckedSite(block)
    values = [value_of(node) for node in (*run.inputs, *run.outputs)]
    site.versions = [(value, version_of(value)) for value in values]
    with graph.inserting_before(run.nodes[0]):
        call = graph.call_function(site, tuple(replaced.get(node, node) for node in run.inputs))
        call.meta.update(nn_module_stack=run.stack, example_value=tuple(values[len(run.inputs) :]))
        for index, node in enumerate(run.outputs):
            item = replaced[node] = graph.call_function(operator.getitem, (call, index))
            item.meta.update(nn_module_stack=run.stack, example_value=value_of(node))
            node.replace_all_uses_with(item)
    for node in reversed(run.nodes):
        graph.erase_node(node)


class _CheckedSite(Site):
    """A block's layouts were read from values that a pass may have left out of date."""

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        for given, layout in zip(map(Layout.of, tensors), self.block.inputs, strict=True):
            loses_gradient = given.requires_grad > layout.requires_grad and torch.is_grad_enabled()
            if loses_gradient or _memory(given) != _memory(layout):
                raise Refused("after the passes, its inputs are not as they were traced")
        return super().__call__(*tensors)


def _memory(layout: Layout) -> Any:
    strides = [step for size, step in zip(layout.shape, layout.strides, strict=True) if size > 1]
    return layout.shape, strides, layout.dtype
