"""Notice when an input that a graph changes in place shares memory with another input.

Traced code assumes the overlaps that it saw while tracing, and no guard of Dynamo's checks them.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt._compat import core, dynamo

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


def _is_plain(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


@dataclass(frozen=True)
class Aliasing:
    """The overlaps that a graph was traced with."""

    tensors: Sequence[int]
    mutated: Collection[int]
    overlaps: Sequence[Overlap] = ()

    @classmethod
    def of(cls, inputs: Sequence[Any], mutated: Collection[int]) -> "Aliasing":
        """The overlaps among ``inputs`` that involve a mutated one."""
        tensors = plain_tensors(inputs)
        with core.disable_current_modes():
            return cls(tensors, mutated, cls(tensors, mutated)._overlaps(inputs, traced=True))

    def holds(self, inputs: Sequence[Any]) -> bool:
        """Whether the compiled graph is valid for ``inputs``."""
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
            spans = {i: _span(inputs[i]) for i in group} if len(group) > 1 else {}
            found += [
                (a, b, spans[b][0] - spans[a][0])
                for a in spans
                if a in self.mutated
                for b in spans
                if a != b and (traced or (spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1]))
            ]
        return sorted(found)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + (last + 1) * tensor.element_size()
