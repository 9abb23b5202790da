"""Which regions stay ATen ops, because Inductor's code would be wrong there."""

import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from torchquilt.regions.effects import BY_ADDRESS, memory_of, packet_of, viewed_by, written_by
from torchquilt.regions.region import Region
from torchquilt.regions.symbols import depends_on_data

aten = torch.ops.aten
#: Their results are contiguous, but a trace gives them the strides of an argument.
_SAMPLERS = ("normal", "poisson", "_standard_gamma")


def why_unsafe(region: Region) -> str | None:
    """A reason why compiled code could differ from ``region``, or None."""
    given = [port.node for port in region.inputs if port.node is not None]
    for node in [*given, *(port.node for port in region.outputs if port.node is not None)]:
        if not _is_plain(node.meta.get("val")):
            return f"{node.name} is neither a plain strided tensor nor a size"
    if region.is_dynamic and any(map(depends_on_data, region.nodes)):
        return "a size or a number in it depends on the data"
    shared = Counter(map(memory_of, given))
    if any(p.mutated and p.node and shared[memory_of(p.node)] > 1 for p in region.inputs):
        return "it changes an input that shares memory with another"
    inputs = set(given)
    written: set[Node] = set()
    for node in region.nodes:
        if written and any(memory_of(read) in written for read in node.all_input_nodes):
            return f"{node.name} reads an input after it was changed in place"
        if targets := written_by(node):
            if node.target is not aten.copy_.default or targets[0] not in inputs:
                return f"{node.name} works in place"
            written.add(memory_of(targets[0]))
        if packet_of(node) in BY_ADDRESS and _reaches_outside(node, inputs):
            return f"{node.name} addresses memory that its input does not cover"
        if _is_sampler(node) and not _is_contiguous(node.meta["val"]):
            return f"{node.name} gives other strides than it was traced with"
        if getattr(node.target, "__name__", None) == "with_effects":
            return f"{node.name} has a side effect"
    return None


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, torch.SymInt | int) and not isinstance(value, bool)
    return value.layout is torch.strided and not (
        value.is_conj() or value.is_neg() or value.is_nested or value.device.type == "meta"
    )


def _is_sampler(node: Node) -> bool:
    return getattr(packet_of(node), "__name__", None) in _SAMPLERS


def _is_contiguous(value: torch.Tensor) -> bool:
    """Compared as text, which adds no guard on a dynamic size."""
    return str(value.stride()) == str(value.new_empty(value.shape).stride())


def _reaches_outside(node: Node, inputs: set[Node]) -> bool:
    """Whether an offset into a storage would be taken from the start of a view of it instead."""
    base: Node | None = node.all_input_nodes[0]
    while base is not None and base not in inputs:
        base = viewed_by(base)
    if base is None:
        return False
    is_view = viewed_by(base) is not None or base.target is operator.getitem
    return is_view or str(base.meta["val"].storage_offset()) != "0"
