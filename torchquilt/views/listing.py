"""A graph as Python-like text, with each region's name and the user's source lines."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from torchquilt.regions.effects import is_op
from torchquilt.regions.port import NAME, users_names
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.regions.source import source_of
from torchquilt.views.wording import printable

_NOT_A_NAME = re.compile(r"[^\w.]")


def of_program(program: Program) -> str:
    """The whole graph as it is now."""
    nodes = [n for n in program.graph_module.graph.nodes if n.op not in ("placeholder", "output")]
    starts = {region.nodes[0]: region for region in program.regions.values() if region.nodes}
    return _function(program.name, program.placeholders, nodes, program.results, starts)


def of_region(region: Region) -> str:
    """One region, as a function from its inputs to its outputs."""
    inputs = [port.node for port in region.inputs if port.node is not None]
    starts = {part.nodes[0]: part for part in region.parts}
    return _function(region.name, inputs, region.nodes, [p.node for p in region.outputs], starts)


def op_name(node: Node) -> str:
    """What ``node`` calls, briefly: ``addmm``."""
    target: Any = node.target
    return str(getattr(target.overloadpacket if is_op(target) else target, "__name__", target))


def type_of(node: Node) -> str:
    """``float32[2, 8]``; empty for anything but a tensor."""
    value = node.meta.get("val", node.meta.get("example_value"))
    if not isinstance(value, torch.Tensor):
        return ""
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


class _Variable(str):
    """A node's name, which shows without quotes among its user's arguments."""

    def __repr__(self) -> str:
        return str(self)


def _variables(inputs: Sequence[Node], nodes: Sequence[Node]) -> dict[Node, _Variable]:
    """What to call each node: an input by the model's name for it, made an identifier."""
    names = {node: _Variable(node.name) for node in [*inputs, *nodes]}
    known, taken = users_names(inputs), set(map(str, names.values()))
    for node in (node for node in inputs if known.get(node.name, node.name) != node.name):
        name = "_".join(re.findall(r"\w+", known[node.name], re.ASCII))
        name = name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"
        while name in taken:
            name += "_"
        taken.add(name)
        names[node] = _Variable(name)
    return names


def _function(
    name: str,
    inputs: Sequence[Node],
    nodes: Sequence[Node],
    results: list[Any],
    starts: Mapping[Node, Region],
) -> str:
    names = _variables(inputs, nodes)

    def named(value: Any) -> Any:
        return map_arg(value, lambda node: names.get(node, node))

    def declared(node: Node) -> str:
        return f'{names[node]}: "{kind}"' if (kind := type_of(node)) else names[node]

    lines = [f"def {re.sub(r'[^A-Za-z0-9]', '_', name)}("]
    for node in inputs:
        known = node.meta.get(NAME, node.name)
        lines.append(f"    {declared(node)}," + f"  # {printable(known)}" * (known != names[node]))
    lines.append("):")
    current = None
    for node in nodes:
        if region := starts.get(node):
            cut = region.cut and f": {printable(region.cut)}"
            lines += ["", f"    # ---- {region.name}{cut}"]
        if (source := source_of(node)) and source != current:
            current = source
            lines.append(f"    # {printable(source)}  {printable(source.code)}".rstrip())
        call = _call(node, named(node.args), named(node.kwargs))
        lines.append(f"    {declared(node)} = {printable(call)}")
    return "\n".join([*lines, f"    return {list(named(results))}", ""])


def _call(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    target: Any = node.target
    given = [*map(_value, args), *(f"{key}={_value(v)}" for key, v in kwargs.items())]
    if node.op == "get_attr":
        return f"getattr(self, {target!r})"
    if node.op == "call_module":
        callee = f"self.get_submodule({target!r})"
    elif node.op == "call_method":
        callee = f"{given.pop(0)}.{target}"
    elif is_op(target):
        callee = _NOT_A_NAME.sub("_", str(target))
    else:
        module = str(getattr(target, "__module__", None) or "torch").lstrip("_")
        callee = _NOT_A_NAME.sub("_", f"{module}.{op_name(node)}")
    return f"{callee}({', '.join(given)})"


def _value(value: Any) -> str:
    shown = repr(value)
    return repr(shown) if shown.startswith("<") else shown
