"""What compiling a CPU region is expected to save, to decide whether that pays."""

import torch
from torch.fx import Node

from torchquilt.regions.effects import packet_of
from torchquilt.regions.region import Region
from torchquilt.regions.repeats.modules import works

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
# Round figures for what fusing one op away saves: a dispatch, and a trip through memory.
_SECONDS_PER_OP = 1.5e-6
_SECONDS_PER_BYTE = 1e-10
# And for what the CPU's native products save. A thin one takes as long as one of eight rows.
_SECONDS_PER_MULTIPLY = 1.5e-11
_MIN_ROWS = 8


def saving(region: Region) -> float:
    """Roughly how many seconds compiling would take off one call. Unbounded if sizes vary."""
    if region.is_dynamic:
        return float("inf")
    return sum(map(_saving, filter(works, region.nodes)))


def _saving(node: Node) -> float:
    result = node.meta.get("val")
    values = [result, *(each.meta.get("val") for each in node.all_input_nodes)]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if packet_of(node) in _PRODUCTS:
        rows = max(tensors[0].shape[-2], _MIN_ROWS)
        return _SECONDS_PER_MULTIPLY * rows * tensors[-1].numel()
    # The largest tensor of a look-up is a table that it hardly reads.
    touched = tensors[:1] if packet_of(node) is aten.embedding else tensors
    largest = max((each.numel() * each.element_size() for each in touched), default=0)
    return _SECONDS_PER_OP + _SECONDS_PER_BYTE * largest
