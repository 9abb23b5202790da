"""Notice when an input lies elsewhere in memory than a graph takes for granted.

Traced code assumes the overlaps that it saw between an input which it changes in place and the
others, and ``as_strided`` assumes where an input starts. No guard of Dynamo's checks either.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from torchquilt._compat import autograd, core, dynamo
from torchquilt.regions.effects import BY_ADDRESS, memory_of, packet_of

#: Two inputs by position, and how many bytes the second starts after the first.
Overlap = tuple[int, int, int]


def plain_tensors(inputs: Sequence[Any]) -> list[int]:
    """The positions of the inputs that have memory of their own to compare."""
    return [
        i
        for i, value in enumerate(inputs)
        if isinstance(value, torch.Tensor)
        and (isinstance(value, core.FakeTensor) or _is_plain(type(value)))
        and value.layout is torch.strided
        and not value.is_meta
    ]


def addressed_inputs(graph: Graph) -> set[int]:
    """The positions of the inputs whose storage an ATen graph indexes directly."""
    readers = (node for node in graph.nodes if packet_of(node) in BY_ADDRESS)
    described = (memory_of(node.all_input_nodes[0]).meta.get("desc") for node in readers)
    return {each.idx for each in described if isinstance(each, autograd.PlainAOTInput)}


def _is_plain(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


@dataclass(frozen=True)
class Aliasing:
    """The overlaps that a graph was traced with."""

    tensors: list[int]
    mutated: Collection[int]
    overlaps: Sequence[Overlap] = ()
    #: Inputs by position, and where in its storage each must start.
    offsets: Sequence[Sequence[int]] = ()

    @classmethod
    def of(
        cls, inputs: Sequence[Any], mutated: Collection[int], addressed: Collection[int]
    ) -> "Aliasing":
        """The overlaps that involve a mutated input, and the offsets of the ``addressed`` ones."""
        tensors = plain_tensors(inputs)
        with core.disable_current_modes():
            overlaps = cls(tensors, mutated)._overlaps(inputs, traced=True)
        fixed = {*addressed, *(i for overlap in overlaps for i in overlap[:2])}
        starts = [(i, inputs[i].storage_offset()) for i in tensors if i in fixed]
        return cls(tensors, mutated, overlaps, [each for each in starts if type(each[1]) is int])

    def ignore(self, positions: Collection[int]) -> None:
        """Stop comparing some inputs, which have no memory."""
        self.tensors[:] = [position for position in self.tensors if position not in positions]

    def holds(self, inputs: Sequence[Any]) -> bool:
        """Whether the compiled graph is valid for ``inputs``."""
        for position, offset in self.offsets:
            if inputs[position].storage_offset() != offset:
                return False
        if self.overlaps:
            return self._overlaps(inputs, traced=True) == list(self.overlaps)
        addresses = set(map(dynamo.data_address, map(inputs.__getitem__, self.tensors)))
        return len(addresses) == len(self.tensors) or not self._overlaps(inputs, traced=False)

    def _overlaps(self, inputs: Sequence[Any], traced: bool) -> list[Overlap]:
        """While tracing, autograd ties together even the inputs that only share a storage."""
        sharing = defaultdict(list)
        for i in self.tensors:
            if not isinstance(inputs[i], core.FakeTensor) and inputs[i].numel():
                sharing[dynamo.data_address(inputs[i])].append(i)
        found = []
        for group in sharing.values():
            spans = {i: span_of(inputs[i]) for i in group} if len(group) > 1 else {}
            found += [
                (a, b, spans[b][0] - spans[a][0])
                for a in spans
                if a in self.mutated
                for b in spans
                if a != b and (traced or (spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1]))
            ]
        return sorted(found)


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Where in its storage a tensor starts and ends, in bytes."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + (last + 1) * tensor.element_size()
