"""An fx graph as JSON, and back."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import saving
from torchquilt.artifact.shapes import Fakes, outline
from torchquilt.artifact.values import Decoder, Encoder, Table, Unstorable
from torchquilt.front.blocks.op import Site
from torchquilt.regions.canonical import dotted_name
from torchquilt.regions.port import NAME, ORIGIN, Origin
from torchquilt.regions.source import source_of

_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


def graph_data(
    owner: GraphModule, encode: Encoder, part: tuple[Sequence[Node], ...] | None = None
) -> dict[str, Any]:
    """``owner``'s graph; or, as a graph of its own, the ``part``: inputs, nodes and outputs."""
    inputs, nodes, outputs = part or ((), owner.graph.nodes, None)
    targets, values, places, calls = Table(), Table(), Table(), Table()
    symbols: dict[str, Any] = {}
    attributes: dict[str, Any] = {}

    def attribute(name: str, value: Any) -> str:
        if name not in attributes:
            is_graph = isinstance(value, GraphModule)
            attributes[name] = {"graph": graph_data(value, encode)} if is_graph else encode(value)
        return name

    def call(key: str, path: str, kind: Any) -> int:
        name = kind if isinstance(kind, str) else dotted_name(kind)
        return calls.position((key, path, name), lambda: [key, path, name])

    def row(node: Node, is_input: bool) -> list[Any]:
        op, target = ("placeholder", node.name) if is_input else (node.op, node.target)
        args, kwargs, meta = *(((), {}) if is_input else (node.args, node.kwargs)), node.meta
        if op in ("get_attr", "call_module"):
            attribute(str(target), functools.reduce(getattr, str(target).split("."), owner))
        elif isinstance(target, Site):
            block = target.block.graph_module
            op, target = "call_module", attribute(f"block_{id(block)}", block)
        value = outline(meta.get("val", meta.get("example_value")), symbols)
        stacks = [[call(k, *entry) for k, entry in (meta.get(s) or {}).items()] for s in _STACKS]
        place = [meta.get("stack_trace"), *stacks]
        return [
            node.name,
            targets.position((op, target), lambda: [op, encode(target)]),
            encode(list(args)),
            {key: encode(item) for key, item in kwargs.items()},
            values.position(json.dumps(value), lambda: value),
            places.position(repr(place), lambda: place),
            *([meta.get(NAME), meta.get(ORIGIN)] if NAME in meta or ORIGIN in meta else []),
        ]

    rows = []
    for position, node in enumerate([*inputs, *nodes]):
        try:
            rows.append(row(node, position < len(inputs)))
        except Unstorable as error:
            raise Unstorable(f"at {source_of(node) or node.name}, {error}") from error
    traces = Table()
    for place in places.entries:
        place[0] = traces.position(place[0], functools.partial(place.__getitem__, 0))
    tables = {"targets": targets, "values": values, "places": places, "calls": calls}
    return {
        "nodes": rows,
        "outputs": None if outputs is None else [node.name for node in outputs],
        **{name: table.entries for name, table in {**tables, "traces": traces}.items()},
        "symbols": symbols,
        "attributes": attributes,
    }


def graph_from(data: dict[str, Any], decode: Decoder, *, for_compiler: bool = False) -> GraphModule:
    """The graph again. Nodes of one shape share one fake value, unless it is ``for_compiler``."""
    owner: GraphModule = saving.LazyGraphModule(torch.nn.Module(), Graph())
    for name, value in data["attributes"].items():
        is_graph = isinstance(value, dict) and "graph" in value
        held = graph_from(value["graph"], decode, for_compiler=True) if is_graph else decode(value)
        _attach(owner, name, held)
    fake = Fakes(data["symbols"])
    values = list(map(fake, data["values"]))
    targets = [(op, decode(target)) for op, target in data["targets"]]
    calls = [(key, (path, kind)) for key, path, kind in data["calls"]]
    places = []
    for trace, *stacks in data["places"]:
        place = {k: dict(map(calls.__getitem__, s)) for k, s in zip(_STACKS, stacks, strict=True)}
        places.append(
            {k: v for k, v in {**place, "stack_trace": data["traces"][trace]}.items() if v}
        )
    graph, decode.nodes = owner.graph, {}
    for name, target, args, kwargs, value, place, *label in data["nodes"]:
        kwargs = kwargs and {key: decode(item) for key, item in kwargs.items()}
        op, target = targets[target]
        node = graph.create_node(op, target, tuple(map(decode, args)), kwargs, name)
        node.name, decode.nodes[name] = name, node
        meta = node.meta
        meta.update(places[place])
        meta["val"] = fake(data["values"][value]) if for_compiler else values[value]
        if label and label[0] is not None:
            meta[NAME] = label[0]
        if label and label[1] is not None:
            meta[ORIGIN] = Origin(label[1])
    if data["outputs"] is not None:
        graph.output(tuple(decode.nodes[name] for name in data["outputs"]))
    owner.recompile()
    return owner


def _attach(owner: torch.nn.Module, path: str, value: Any) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(owner, parent):
            owner.add_module(parent, torch.nn.Module())
        owner = getattr(owner, parent)
    if type(value) is torch.Tensor:
        owner.register_buffer(name, value)
    else:
        setattr(owner, name, value)
