"""Make the tensors that passes added to a graph inputs of it, as the model's weights are.

They are then static in captures, and blocks that differ only in their values are still equal.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import autograd, core, saving
from torchquilt._compat.fields import copy_weights_sources, dynamo_source_of, set_dynamo_source
from torchquilt.errors import TransformError
from torchquilt.regions.port import NAME, ORIGIN, Origin
from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.derive import ASKED, Asked, stand_in
from torchquilt.transforms.toolkit.derived.derivation import Derived, as_tuple, without_autocast
from torchquilt.transforms.toolkit.derived.store import Store, has_values, is_dense
from torchquilt.transforms.toolkit.derived.supply import Owned
from torchquilt.transforms.toolkit.inline import OneCall
from torchquilt.transforms.toolkit.propagate import faking, kind_text, value_of


class Lifted(NamedTuple):
    """A graph that holds no tensor of a pass's, and a value for each of its inputs."""

    program: Program
    inputs: Sequence[Any]
    owned: Owned


def lift(traced: Program, inputs: Sequence[Any]) -> Lifted:
    """The graph for autograd. ``traced`` keeps its inputs, and computes what was derived itself."""
    module = traced.graph_module
    asked: Asked = module.meta.pop(ASKED, Asked([]))
    held = _added(module) if traced.history else {}
    if not held:
        return Lifted(traced, inputs, Owned())
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for node in traced.placeholders:
        set_dynamo_source(copies[node], dynamo_source_of(node))
    _open_module_calls(graph, module, held)
    _copy_returned(graph, asked)
    readers: dict[str, list[Node]] = {}
    for node in graph.find_nodes(op="get_attr"):
        if node.target in held and node.users:
            readers.setdefault(node.target, []).append(node)
        elif node.target in held:
            graph.erase_node(node)
    names = sorted(readers, key=lambda name: name in asked.by_attribute)
    for name in names:
        _make_input(graph, name, readers[name], held[name])
    lifted = saving.LazyGraphModule(module, graph)
    lifted.meta.update(module.meta)
    copy_weights_sources(module, lifted)
    owned = Owned(
        tensors=[held[name] for name in names if name not in asked.by_attribute],
        derived=[asked.by_attribute[name] for name in names if name in asked.by_attribute],
        differentiable=asked.differentiable,
    )
    _follow(owned, traced, inputs)
    _spell_out(traced, asked)
    program = Program(traced.name, "traced", lifted, traced.scope)
    with autograd.TracingContext.get().fake_mode:
        return Lifted(program, [*inputs, *(stand_in(held[name]) for name in names)], owned)


def refuse_in_a_step(traced: Program) -> None:
    """Raise if the passes need autograd's own backward. The step is then traced without its."""
    module, inputs = traced.graph_module, traced.placeholders
    if traced.history and any("recompute" in node.meta for node in module.graph.nodes):
        raise TransformError("a pass has chosen what its backward computes again")
    for derivation, _ in module.meta.get(ASKED, Asked([])).by_attribute.values():
        if any(value_of(inputs[position]).requires_grad for position in derivation.positions):
            raise derivation.error("whose weight is trained")


def check_unwritten(owned: Owned, traced: Program, written: Collection[int] | None) -> None:
    """Refuse a graph that writes to what it derives. None: autograd cannot say what it writes."""
    inputs = traced.placeholders
    if written is None:
        written = {i for i, node in enumerate(inputs) if getattr(value_of(node), "_version", 0)}
    changed = [value_of(inputs[i]) for i in written if i < len(inputs)] if owned.derived else []
    memories = {value.untyped_storage() for value in changed if is_dense(value)}
    for position, (derivation, _) in enumerate(owned.derived, len(inputs) + len(owned.tensors)):
        weights = (value_of(inputs[each]) for each in derivation.positions)
        if position in written or any(each.untyped_storage() in memories for each in weights):
            raise derivation.error(
                f"but {traced.name} writes to it or to its weight, so it would be out of date "
                "within a call. Compute it with ordinary nodes."
            )


def _added(module: GraphModule) -> dict[str, Tensor]:
    """The module's tensors that are not the tracer's, by their paths."""
    found: dict[str, Any] = {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }
    for node in module.graph.find_nodes(op="get_attr"):
        found[node.target] = functools.reduce(getattr, node.target.split("."), module)
    tracers = getattr(module, "_param_name_to_source", {})
    return {k: v for k, v in found.items() if isinstance(v, Tensor) and k not in tracers}


def _open_module_calls(graph: Graph, module: GraphModule, held: Collection[str]) -> None:
    """Have each call of a module that a pass added take that module's tensors as arguments."""
    for node in graph.find_nodes(op="call_module"):
        prefix = f"{node.target}."
        if paths := [path for path in held if path.startswith(prefix)]:
            with graph.inserting_before(node):
                tensors = {path.removeprefix(prefix): graph.get_attr(path) for path in paths}
                called = functools.partial(_call_module, module.get_submodule(node.target))
                call = graph.call_function(OneCall(called), (tensors, node.args, node.kwargs))
            node.replace_all_uses_with(call, propagate_meta=True)
            graph.erase_node(node)


def _call_module(module: torch.nn.Module, tensors: Any, args: Any, kwargs: Any) -> Any:
    return torch.func.functional_call(module, dict(tensors), args, dict(kwargs), tie_weights=False)


def _copy_returned(graph: Graph, asked: Asked) -> None:
    """A derived tensor is made again in place, so the caller must get no view of it."""
    nodes = graph.find_nodes(op="get_attr")
    derived = [value_of(node) for node in nodes if node.target in asked.by_attribute]
    output = graph.output_node()
    for node in output.all_input_nodes:
        value = value_of(node)
        if isinstance(value, Tensor) and any(core.is_alias_of(value, each) for each in derived):
            with graph.inserting_before(output):
                copy = graph.call_method("clone", (node,))
            copy.meta.update(node.meta, example_value=value.clone())
            output.replace_input_with(node, copy)


def _make_input(graph: Graph, path: str, readers: Sequence[Node], value: Tensor) -> None:
    first = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first):
        node = graph.placeholder(f"owned_{path.replace('.', '_')}")
    node.target = node.name
    set_dynamo_source(node, None)
    node.meta[NAME] = readers[0].meta.get(NAME, path)
    node.meta[ORIGIN] = Origin.PARAMETER if isinstance(value, torch.nn.Parameter) else Origin.BUFFER
    node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    with faking(list(graph.find_nodes(op="placeholder"))[:-1]):
        node.meta["example_value"] = stand_in(value)
    for reader in readers:
        reader.replace_all_uses_with(node)
        graph.erase_node(reader)


def _follow(owned: Owned, traced: Program, inputs: Sequence[Any]) -> None:
    """Keep the derived tensors that the graph reads, and note which weights it reads as well."""
    store, nodes = Store.of(traced.scope), traced.placeholders
    for derivation in dict.fromkeys(each.derivation for each in owned.derived):
        kept = store.current(derivation, inputs)
        kept.is_read, owned.kinds[derivation] = True, kind_text(kept.values)
    store.drop_unread()
    results = [value for value in map(value_of, traced.results) if isinstance(value, Tensor)]
    owned.also_read = [
        position
        for position in sorted({i for each in owned.kinds for i in each.positions})
        if nodes[position].users
        and has_values(inputs[position])
        and not any(core.is_alias_of(value_of(nodes[position]), each) for each in results)
    ]


def _spell_out(traced: Program, asked: Asked) -> None:
    """Put the calls in place of the derived attributes, which would go out of date."""
    module, graph, inputs = traced.graph_module, traced.graph_module.graph, traced.placeholders

    def computed(source: int | Derived) -> Node:
        if isinstance(source, int):
            return inputs[source]
        function = OneCall(functools.partial(without_autocast, source.derivation.function))
        call = graph.call_function(function, tuple(map(computed, source.derivation.sources)))
        results = graph.call_function(as_tuple, (call,))
        return graph.call_function(operator.getitem, (results, source.item))

    for node in graph.find_nodes(op="get_attr"):
        if derived := asked.by_attribute.get(node.target):
            if node.users:
                with graph.inserting_before(node):
                    node.replace_all_uses_with(computed(derived), propagate_meta=True)
            graph.erase_node(node)
    for name in asked.by_attribute:
        if hasattr(module, name):
            delattr(module, name)
    module.recompile()
