"""A capture's outputs: copy them out, lend them, or point them back at the caller's tensors."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat.fields import identity_of
from torchquilt.runners.buffers.layout import (
    Batch,
    Layout,
    Spans,
    address,
    alias,
    batches,
    extent,
    is_dense,
    related,
    start_of,
    storage_at,
    storage_id,
    view_of,
)
from torchquilt.runners.buffers.loans import ReplayLoan
from torchquilt.runners.buffers.memory import Lendable, PoolMemory
from torchquilt.runners.policy.plan import OutputMode

_ALIGNMENT = 16
Storages = weakref.WeakSet[torch.UntypedStorage]


class Outputs:
    """Turns what a recording holds after a replay into one call's results.

    Args:
        copied: the positions that are copied out, whatever their mode.
        shields: whether autograd must not take a lent result for a ``.grad`` of its own.
    """

    def __init__(
        self,
        region: str,
        recorded: Sequence[Any],
        modes: Sequence[OutputMode],
        inputs: Sequence[Any],
        memory: PoolMemory,
        copied: Collection[int],
        shields: bool,
    ) -> None:
        self._constants = [None if isinstance(value, Tensor) else value for value in recorded]
        self._aliases: list[tuple[int, int, Layout | None, int]] = []
        self._shields = shields
        groups: dict[int, dict[int, Tensor]] = {}
        for i, tensor in self._set_aliases_apart(recorded, inputs).items():
            groups.setdefault(storage_id(tensor), {})[i] = tensor
        lent: dict[bool, list[tuple[Lendable, dict[int, Tensor]]]] = {}
        to_copy: dict[int, Tensor] = {}
        self._viewed: dict[int, Tensor] = {}
        #: The pool's blocks that are only ever copied from.
        self.blocks: list[torch.UntypedStorage] = []
        for outputs in groups.values():
            block, ways = (
                next(iter(outputs.values())).untyped_storage(),
                {modes[i] for i in outputs},
            )
            is_result = ways != {OutputMode.LEND}
            may_leave = block.nbytes() and not any(i in copied for i in outputs)
            may_leave = may_leave and (memory.lends_results or not is_result)
            if ways == {OutputMode.VIEW} and not any(i in copied for i in outputs):
                self._viewed.update((i, alias(tensor)) for i, tensor in outputs.items())
            elif may_leave and (lendable := memory.lendable(block, outputs.values())):
                lent.setdefault(is_result, []).append((lendable, outputs))
            else:
                self.blocks.append(block)
                bare = storage_at(block.data_ptr(), block.nbytes(), block.device)
                to_copy.update((i, alias(tensor, bare)) for i, tensor in outputs.items())
        self.loans = [ReplayLoan(region, kind, each, memory) for kind, each in lent.items()]
        self._plan_copies(to_copy)

    def _plan_copies(self, outputs: Mapping[int, Tensor]) -> None:
        dense, self._clusters = [(i, t) for i, t in outputs.items() if not t.numel()], []
        for cluster in Spans(outputs.items()).clusters():
            first = outputs[cluster[0]]
            if len(cluster) == 1 and is_dense(first) and not (first.is_conj() or first.is_neg()):
                dense.append((cluster[0], first))
            else:
                self._clusters.append(_Cluster({i: outputs[i] for i in cluster}))
        self._dense = batches(dense)
        #: The bytes that each call copies out.
        self.copied_bytes = sum(tensor.nbytes for _, tensor in dense) + sum(
            cluster.bytes.nbytes for cluster in self._clusters
        )

    def _set_aliases_apart(
        self, recorded: Sequence[Any], inputs: Sequence[Any]
    ) -> dict[int, Tensor]:
        """Note the outputs that are views of inputs, and return the other tensors."""
        given = Spans((i, value) for i, value in enumerate(inputs) if isinstance(value, Tensor))
        same = {id(value): i for i, value in enumerate(inputs) if value is not None}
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
        for batch in self._dense:
            for i, copy in zip(batch.positions, _copies(batch), strict=True):
                results[i] = copy
        for cluster in self._clusters:
            cluster.copy_to(results)
        for loan in self.loans:
            lent = list(map(Tensor.detach, loan.tensors))
            loan.shielded = lent if self._shields and loan.is_result else []
            for i, tensor in zip(loan.positions, lent, strict=True):
                results[i] = tensor
        if self._viewed:
            # If autograd has kept an earlier view, it now raises instead of using the new values.
            torch.autograd.graph.increment_version(self._viewed.values())
            for i, tensor in self._viewed.items():
                results[i] = tensor.detach()
        for i, source, layout, shift in self._aliases:
            results[i] = args[source] if layout is None else view_of(args[source], layout, shift)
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
        self._members, self._shift = members, margin - start_of(first)

    def copy_to(self, results: list[Any]) -> None:
        copies = related(self.bytes.clone().untyped_storage(), self._members.values(), self._shift)
        for i, copy in zip(self._members, copies, strict=True):
            results[i] = copy


def storages_of(args: Sequence[Any]) -> Storages:
    """The storages of ``args``, without keeping them alive."""
    tensors = (arg for arg in args if isinstance(arg, Tensor) and arg.layout is torch.strided)
    return weakref.WeakSet(tensor.untyped_storage() for tensor in tensors)


def by_storage(results: Sequence[Any], given: Storages) -> list[dict[int, Tensor]]:
    """The ``results`` that are not in ``given``, by position, grouped by their storage."""
    groups: dict[int, dict[int, Tensor]] = {}
    for i, value in enumerate(results):
        if type(value) is Tensor and value.untyped_storage().nbytes():
            groups.setdefault(storage_id(value), {})[i] = value
    for storage in given:
        groups.pop(identity_of(storage), None)
    return list(groups.values())


def moved_out(tensors: Collection[Tensor]) -> list[Tensor]:
    """``tensors``, which share a storage, in a copy of it."""
    return related(next(iter(tensors)).untyped_storage().clone(), tensors)


def _copies(batch: Batch) -> list[Tensor]:
    if len(batch.tensors) == 1 or batch.tensors[0].is_cpu:
        return list(map(Tensor.clone, batch.tensors))
    copies = list(map(torch.empty_like, batch.tensors))
    batch.copy(copies, batch.tensors)
    return copies
