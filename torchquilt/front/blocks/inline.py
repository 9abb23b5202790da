"""Take each repeated block through autograd once, and put its ATen graph at every call."""

import contextlib
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node

from torchquilt._compat import autograd
from torchquilt.front.blocks.gradients import leave_out_unused, overwrites_saved
from torchquilt.front.blocks.op import Block, Site, holds_tensor, op, site_of
from torchquilt.front.lowering.custom_backwards import tie_constant_gradients
from torchquilt.front.lowering.partition import split_joint
from torchquilt.front.lowering.saved import ban_recomputing_from_callers_tensors
from torchquilt.regions.effects import memory_of, written_by
from torchquilt.regions.program import Program, results_of
from torchquilt.regions.scope import Trace
from torchquilt.regions.symbols import symbols_of

_STACKS = ("nn_module_stack", "fwd_nn_module_stack")
_IMPURE = "it does more than make fresh tensors"
#: The name in the outer graph of each attribute of a block's graph.
_Attributes = dict[tuple[GraphModule, str], str]


def lower_blocks(traced: Program) -> bool:
    """Give every block that ``traced`` calls its ATen graphs. False if a call had to be opened."""
    graph_module = traced.graph_module
    calls = calls_in(graph_module)
    for index, block in enumerate(dict.fromkeys(site.block for site in calls.values())):
        name = f"{traced.name}.block{index}"
        traced.scope.blocks[name] = Program(name, "traced", block.graph_module, traced.scope)
    leave_out_unused(graph_module.graph)
    for block in dict.fromkeys(site.block for site in calls.values()):
        differentiate(block)
        block.opaque = _is_pure(block)
    in_place = {n: s for n, s in calls.items() if not s.block.opaque or overwrites_saved(s)}
    if in_place:
        put_in_place(graph_module, in_place)
        site = next(iter(in_place.values()))
        why = "the caller writes to its input or result" if site.block.opaque else _IMPURE
        path = next(reversed(site.stack.values()), ("",))[0]
        traced.scope.traces.append(Trace("block refused", path, f"autograd sees each call: {why}"))
    return not in_place


def calls_in(graph_module: GraphModule) -> dict[Node, Site]:
    """The calls of blocks in a torch-level graph. Each is told which modules are around it."""
    calls = {n: n.target for n in graph_module.graph.nodes if isinstance(n.target, Site)}
    for node, site in calls.items():
        site.stack = node.meta.get("nn_module_stack", {})
    return calls


def put_in_place(graph_module: GraphModule, calls: dict[Node, Site]) -> None:
    """Replace each of ``calls`` by its block's torch-level ops."""
    attributes: _Attributes = {}
    for node, site in calls.items():
        inner = site.block.graph_module
        copies = copy_in(graph_module, node, site, inner, node.args, attributes)
        _replace(node, [copies[result] for result in results_of(inner.graph) if result])
    graph_module.recompile()


def differentiate(block: Block) -> None:
    """Give ``block`` its ATen graphs."""

    def keep(forward: GraphModule, backward: GraphModule | None) -> None:
        block.forward, block.backward = forward, backward
        raise _Enough

    def split(joint: GraphModule, given: Any, **options: Any) -> None:
        every = range(len(block.sizes) + len(block.inputs))
        ban_recomputing_from_callers_tensors(joint.graph, options["num_fwd_outputs"], every)
        keep(*split_joint(joint, given, **options))

    tie_constant_gradients(block.graph_module)
    mode = autograd.TracingContext.get().fake_mode
    with mode:
        inputs = [layout.empty().requires_grad_(layout.requires_grad) for layout in block.inputs]
    context = autograd.TracingContext(mode)
    with contextlib.suppress(_Enough), autograd.tracing(context), block.modes.entered():
        autograd.aot_module_simplified(
            block.graph_module,
            [*block.sizes, *inputs],
            fw_compiler=lambda forward, _: keep(forward, None),
            partition_fn=split,
            keep_inference_input_mutations=True,
        )


class _Enough(Exception):
    """The graphs are all that is wanted of AOTAutograd."""


def _is_pure(block: Block) -> bool:
    """Whether the block only makes fresh tensors from its inputs, as the op claims to."""
    assert block.forward is not None
    graph, results = block.forward.graph, block.results(backward=False)
    outputs, saved = results[: len(block.outputs)], results[len(block.outputs) :]
    described = graph.output_node().meta.get("desc") or ()
    if not all(isinstance(d, autograd.PlainAOTOutput) for d in described[: len(outputs)]):
        return False
    if not all(node and holds_tensor(node) for node in outputs):
        return False
    sizes = [node.meta.get("val") for node in saved if node and not holds_tensor(node)]
    symbols = {each.node.expr for each in block.sizes}
    if not all(type(each) is torch.SymInt and symbols >= {*symbols_of(each)} for each in sizes):
        return False
    memory = {memory_of(node) for node in outputs if node}
    tangents = sum(layout.requires_grad for layout in block.outputs)
    takes = block.backward.graph.find_nodes(op="placeholder") if block.backward else []
    return (
        len(graph.find_nodes(op="placeholder")) == len(block.sizes) + len(block.inputs)
        and len(takes) == len(saved) + tangents
        and len(memory) == len(block.outputs)
        and all(node.op != "placeholder" for node in memory)
        and not any(written_by(node) for node in graph.nodes)
    )


def inline_blocks(graph_module: GraphModule) -> None:
    """Replace each of the op's nodes by the graph that it stands for."""
    attributes: _Attributes = {}
    for call in graph_module.graph.find_nodes(op="call_function", target=op()):
        site, backward = site_of(call), bool(call.args[2])
        inner = site.block.backward if backward else site.block.forward
        assert inner is not None
        tensors, _, _, sizes = cast(Any, call.args)
        given = site.block.taken(backward, tensors, sizes)
        copies = copy_in(graph_module, call, site, inner, given, attributes)
        _replace(call, [copies[node] for node in site.block.made(backward)])


def copy_in(
    owner: GraphModule,
    call: Node,
    site: Site | None,
    inner: GraphModule,
    given: Any,
    names: _Attributes,
) -> dict[Node, Node]:
    """Put the nodes of ``inner`` before ``call``, and return the copy of each."""
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), given, strict=True))
    stacks: dict[tuple[str, ...], dict[str, Any]] = {}
    with owner.graph.inserting_before(call):
        for node in inner.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            target = node.target
            if node.op in ("get_attr", "call_module"):
                target = names.setdefault((inner, target), f"_block{len(names)}")
                setattr(owner, target, getattr(inner, node.target))
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            name = node.name.rstrip("0123456789_")
            copies[node] = owner.graph.create_node(node.op, target, args, kwargs, name)
            copies[node].meta.update(node.meta)
            if site is not None:
                _place(copies[node], site, inner is site.block.backward, stacks)
    return copies


def _replace(call: Node, results: list[Node]) -> None:
    for item in list(call.users):
        index: Any = item.args[1]
        item.replace_all_uses_with(results[index])
        call.graph.erase_node(item)
    call.graph.erase_node(call)


def _place(node: Node, site: Site, backward: bool, stacks: dict[Any, dict[str, Any]]) -> None:
    """Put ``node`` among the modules of this call, not of the call that was traced."""
    inner: dict[str, Any] = next(
        (stack for key in _STACKS if (stack := node.meta.pop(key, None))), {}
    )
    key = tuple(inner)
    if key not in stacks:
        prefix = next(reversed(site.stack.values()), ("",))[0]
        stacks[key] = site.stack | {
            f"{site.number}.{name}": (f"{prefix}.{path}", kind)
            for name, (path, kind) in inner.items()
            if path
        }
    node.meta[_STACKS[backward]] = stacks[key]
