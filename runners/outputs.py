"""A capture's outputs: copy them out, lend them, or point them back at the caller's tensors."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat import capture as private
from torchquilt.runners.memory import (
    Layout,
    Spans,
    address,
    alias,
    by_dtype,
    extent,
    is_dense,
    start_of,
    storage_id,
)
from torchquilt.runners.plan import Exit

_ALIGNMENT = 16


class Loan:
    """Outputs that leave without a copy, and the means to tell whether anyone still holds one.

    They leave on storages of their own, over the same memory. Every tensor on such a storage
    counts as a use of it, whatever view, hook or autograd node has made or kept that tensor.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        real = {storage_id(tensor): tensor.untyped_storage() for tensor in tensors}
        self._fronts = {key: storage[0 : storage.nbytes()] for key, storage in real.items()}
        self.tensors = [alias(tensor, self._fronts[storage_id(tensor)]) for tensor in tensors]
        #: The storage behind each lent one, by the latter's id.
        self.behind = {front._cdata: real[key] for key, front in self._fronts.items()}
        self._unused = self._uses()
        self._abandoned: list[weakref.ref[torch.UntypedStorage]] = []

    def _uses(self) -> int:
        return sum(map(private.storage_use_count, self.behind))

    def is_open(self) -> bool:
        """Whether anyone still holds a lent tensor."""
        if self._abandoned:
            return any(front() is not None for front in self._abandoned)
        return self._uses() > self._unused

    def abandon(self) -> None:
        """Leave the memory to those who still hold it."""
        self._abandoned += map(weakref.ref, self._fronts.values())
        self.behind, self._fronts, self.tensors = {}, {}, []


class Outputs:
    """Turns what a recording holds after a replay into one call's results."""

    def __init__(
        self, recorded: Sequence[Any], exits: Sequence[Exit], inputs: Sequence[Any]
    ) -> None:
        self._constants = [None if isinstance(value, Tensor) else value for value in recorded]
        self._aliases: list[tuple[int, int, Layout | None, int]] = []
        own = self._set_aliases_apart(recorded, inputs)
        dense, self._clusters = [(i, t) for i, t in own.items() if not t.numel()], []
        self._lent_at: list[int] = []
        self._viewed_at: list[int] = []
        for cluster in Spans(own.items()).clusters():
            ways, first = {exits[i] for i in cluster}, own[cluster[0]]
            if ways == {Exit.LEND}:
                self._lent_at += cluster
            elif ways == {Exit.VIEW}:
                self._viewed_at += cluster
            elif len(cluster) == 1 and is_dense(first) and not (first.is_conj() or first.is_neg()):
                dense.append((cluster[0], first))
            else:
                self._clusters.append(_Cluster({i: own[i] for i in cluster}))
        self._dense = by_dtype(dense)
        self._viewed = [alias(own[i]) for i in self._viewed_at]
        self.loan = Loan([own[i] for i in self._lent_at]) if self._lent_at else None
        #: The bytes that each call copies out.
        self.copied_bytes = sum(tensor.nbytes for _, tensor in dense) + sum(
            cluster.bytes.nbytes for cluster in self._clusters
        )

    def _set_aliases_apart(
        self, recorded: Sequence[Any], inputs: Sequence[Any]
    ) -> dict[int, Tensor]:
        """Note the outputs that are views of inputs, and return the other tensors."""
        given = Spans((i, value) for i, value in enumerate(inputs) if isinstance(value, Tensor))
        same = {id(value): i for i, value in enumerate(inputs)}
        own = {}
        for i, value in enumerate(recorded):
            if not isinstance(value, Tensor):
                continue
            start, size = address(value), extent(value)
            if id(value) in same:
                self._aliases.append((i, same[id(value)], None, 0))
            elif size and (source := given.around(start, start + size)) is not None:
                shift = start - address(inputs[source])
                self._aliases.append((i, source, Layout.of(value), shift))
            else:
                own[i] = value
        return own

    def hand_out(self, args: Sequence[Any]) -> list[Any]:
        """The results of the replay that has just run on ``args``."""
        results = self._constants.copy()
        for indices, tensors in self._dense:
            for i, copy in zip(indices, _copies(tensors), strict=True):
                results[i] = copy
        for cluster in self._clusters:
            cluster.copy_to(results)
        if self.loan:
            for i, tensor in zip(self._lent_at, self.loan.tensors, strict=True):
                results[i] = tensor.detach()
        if self._viewed:
            # If autograd has kept an earlier view, it now raises instead of using the new values.
            torch.autograd.graph.increment_version(self._viewed)
            for i, tensor in zip(self._viewed_at, self._viewed, strict=True):
                results[i] = tensor.detach()
        for i, source, layout, shift in self._aliases:
            results[i] = args[source] if layout is None else _view(args[source], layout, shift)
        return results


class _Cluster:
    """Outputs that overlap or have gaps. One copy of their bytes keeps strides and aliasing."""

    def __init__(self, members: dict[int, Tensor]) -> None:
        first = next(iter(members.values()))
        margin = start_of(first) % _ALIGNMENT
        start = address(first) - margin
        size = max(address(tensor) + extent(tensor) for tensor in members.values()) - start
        flat = Layout(torch.Size([size]), (1,), torch.uint8, conj=False, neg=False)
        self.bytes = flat.on(first.untyped_storage(), start_of(first) - margin)
        self._members = [(i, Layout.of(t), address(t) - start) for i, t in members.items()]

    def copy_to(self, results: list[Any]) -> None:
        storage = self.bytes.clone().untyped_storage()
        for i, layout, start in self._members:
            results[i] = layout.on(storage, start)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) == 1 or tensors[0].is_cpu:
        return list(map(Tensor.clone, tensors))
    copies = list(map(torch.empty_like, tensors))
    private.foreach_copy_(copies, tensors)
    return copies


def _view(base: Tensor, layout: Layout, shift: int) -> Tensor:
    if layout.dtype is base.dtype and (layout.conj, layout.neg) == (base.is_conj(), base.is_neg()):
        offset = base.storage_offset() + shift // layout.dtype.itemsize
        return base.as_strided(layout.shape, layout.strides, offset)
    return layout.on(base.untyped_storage(), start_of(base) + shift)
