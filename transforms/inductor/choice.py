"""Which regions stay ATen ops, because Inductor would be wrong there or would not pay."""

import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from torchquilt.regions.effects import memory_of, viewed_by, written_by
from torchquilt.regions.region import Region
from torchquilt.regions.repeats_modules import works
from torchquilt.regions.symbols import depends_on_data

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
_BY_ADDRESS = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy)
# Round figures for what fusing one op away saves: a dispatch, and a trip through memory.
_SECONDS_PER_OP = 1.5e-6
_SECONDS_PER_BYTE = 1e-10
# And for what the CPU's native products save. A thin one takes as long as one of eight rows.
_SECONDS_PER_MULTIPLY = 1.5e-11
_MIN_ROWS = 8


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
        if _packet(node) in _BY_ADDRESS and _reaches_outside(node, inputs):
            return f"{node.name} addresses memory that its input does not cover"
        if getattr(node.target, "__name__", None) == "with_effects":
            return f"{node.name} has a side effect"
    return None


def saving(region: Region) -> float:
    """Roughly how many seconds compiling would take off one call. Unbounded if sizes vary."""
    if region.is_dynamic:
        return float("inf")
    return sum(map(_saving, filter(works, region.nodes)))


def _saving(node: Node) -> float:
    result = node.meta.get("val")
    values = [result, *(each.meta.get("val") for each in node.all_input_nodes)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if _packet(node) in _PRODUCTS:
        rows = max(tensors[0].shape[-2], _MIN_ROWS)
        return _SECONDS_PER_MULTIPLY * rows * tensors[-1].numel() * tensors[0].is_cpu
    # The largest tensor of a look-up is a table that it hardly reads.
    touched = tensors[:1] if _packet(node) is aten.embedding else tensors
    largest = max((each.numel() * each.element_size() for each in touched), default=0)
    return _SECONDS_PER_OP + _SECONDS_PER_BYTE * largest


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, torch.SymInt | int) and not isinstance(value, bool)
    return value.layout is torch.strided and not (
        value.is_conj() or value.is_neg() or value.is_nested or value.device.type == "meta"
    )


def _reaches_outside(node: Node, inputs: set[Node]) -> bool:
    """Whether an offset into a storage would be taken from the start of a view of it instead."""
    base: Node | None = node.all_input_nodes[0]
    while base is not None and base not in inputs:
        base = viewed_by(base)
    if base is None:
        return False
    is_view = viewed_by(base) is not None or base.target is operator.getitem
    return is_view or str(base.meta["val"].storage_offset()) != "0"
