"""Take each repeated block through autograd once, and put its ATen graph at every call."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchquilt._compat import autograd
from torchquilt.front.blocks.op import Block, Site, op, site_of
from torchquilt.front.lowering.partition import split_joint
from torchquilt.front.lowering.unused import tie_constant_gradients
from torchquilt.regions.effects import memory_of, written_by
from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.pipeline import Pipeline

_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


def lower_blocks(traced: Program, pipeline: Pipeline) -> None:
    """Give every block that ``traced`` calls its REWRITE passes and its ATen graphs."""
    blocks: dict[Block, None] = {}
    for node in traced.graph_module.graph.nodes:
        if isinstance(node.target, Site):
            node.target.stack = node.meta.get("nn_module_stack", {})
            blocks[node.target.block] = None
    for index, block in enumerate(blocks):
        if not block.rewritten:
            program = Program(
                f"{traced.name}.block{index}", "traced", block.graph_module, traced.scope
            )
            with block.modes.entered():
                program = pipeline.apply(program)
            traced.scope.blocks[program.name] = program
            block.graph_module, block.rewritten = program.graph_module, True
        _differentiate(block)


def _differentiate(block: Block) -> None:
    def keep(forward: GraphModule, backward: GraphModule | None) -> None:
        block.forward, block.backward = forward, backward
        raise _Enough

    tie_constant_gradients(block.graph_module)
    mode = autograd.TracingContext.get().fake_mode
    with mode:
        inputs = [layout.empty().requires_grad_(layout.requires_grad) for layout in block.inputs]
    context = autograd.TracingContext(mode)
    try:
        with autograd.tracing(context), block.modes.entered():
            autograd.aot_module_simplified(
                block.graph_module,
                inputs,
                fw_compiler=lambda forward, _: keep(forward, None),
                partition_fn=lambda *args, **options: keep(*split_joint(*args, **options)),
                keep_inference_input_mutations=True,
            )
    except _Enough:
        block.opaque = _is_pure(block)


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
    if not all(node and isinstance(node.meta.get("val"), torch.Tensor) for node in results):
        return False
    memory = {memory_of(node) for node in outputs if node}
    tangents = sum(layout.requires_grad for layout in block.outputs)
    takes = block.backward.graph.find_nodes(op="placeholder") if block.backward else []
    return (
        len(graph.find_nodes(op="placeholder")) == len(block.inputs)
        and len(takes) == len(saved) + tangents
        and len(memory) == len(block.outputs)
        and all(node.op != "placeholder" for node in memory)
        and not any(written_by(node) for node in graph.nodes)
    )


def inline_blocks(graph_module: GraphModule) -> None:
    """Replace each of the op's nodes by the graph that it stands for."""
    graph = graph_module.graph
    attributes: dict[tuple[GraphModule, str], str] = {}
    for call in graph.find_nodes(op="call_function", target=op()):
        site, backward = site_of(call), bool(call.args[2])
        inner = site.block.backward if backward else site.block.forward
        assert inner is not None
        given: Any = call.args[0]
        copies = dict(zip(inner.graph.find_nodes(op="placeholder"), given, strict=True))
        stacks: dict[tuple[str, ...], dict[str, Any]] = {}
        with graph.inserting_before(call):
            for node in inner.graph.nodes:
                if node.op in ("placeholder", "output"):
                    continue
                target = node.target
                if node.op == "get_attr":
                    target = attributes.setdefault((inner, target), f"_block{len(attributes)}")
                    setattr(graph_module, target, getattr(inner, node.target))
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                name = node.name.rstrip("0123456789_")
                copies[node] = graph.create_node(node.op, target, args, kwargs, name)
                copies[node].meta.update(node.meta)
                _place(copies[node], site, backward, stacks)
        made = site.block.made(backward)
        for item in list(call.users):
            item.replace_all_uses_with(copies[made[item.args[1]]])
            graph.erase_node(item)
        graph.erase_node(call)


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
