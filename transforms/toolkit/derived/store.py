"""Keep one compiled model's derived tensors, for all its graphs, and keep them up to date."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat import core
from torchquilt.regions.scope import Scope
from torchquilt.transforms.toolkit.derived import writes
from torchquilt.transforms.toolkit.derived.absent import memory_of
from torchquilt.transforms.toolkit.derived.derivation import Derivation, Inputs, as_tuple
from torchquilt.transforms.toolkit.propagate import kind_text


@dataclass(eq=False)
class Kept:
    """The results of one function for some weights. Empty once one of those weights is gone."""

    values: tuple[Tensor, ...] = ()
    is_tuple: bool = False
    #: Whether a graph reads it. One that only fed another derivation is not kept.
    is_read: bool = False
    generations: list[int] = field(default_factory=list)
    #: Of the weights and then the values, which a caller may have been handed a view of.
    versions: list[int] = field(default_factory=list)
    #: How often it was made again and came out the same.
    made_in_vain: int = 0
    memories: list[weakref.ref[torch.UntypedStorage]] = field(default_factory=list)


class Store:
    """Derived tensors by their function and their weights' memory."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Kept] = {}

    @classmethod
    def of(cls, scope: Scope) -> Store:
        """The store of a compiled model."""
        if cls not in scope.state:
            scope.state[cls] = cls()
            scope.on_close(scope.state[cls].clear)
        store: Store = scope.state[cls]
        return store

    def current(self, derivation: Derivation, inputs: Inputs) -> Kept:
        """The results for these inputs, made now if their weights are new or have changed."""
        weights = [inputs[position] for position in derivation.positions]
        if not all(map(has_values, weights)):
            with torch.no_grad(), core.detect_fake_mode(weights) or contextlib.nullcontext():
                return _first(derivation.call(inputs), derivation)
        with writes.LOCK, _plainly():
            generations = list(map(writes.generation, weights))
            kept = self._kept.get(key := derivation.key(inputs))
            if kept is None:
                kept = _first(_returned(derivation, inputs), derivation)
                self._keep(key, kept, weights)
            elif kept.versions != _versions(weights, kept):
                _renew(kept, as_tuple(_returned(derivation, inputs)), derivation)
            elif kept.generations != generations:
                _renew_if_changed(kept, as_tuple(_returned(derivation, inputs)), derivation)
            kept.generations, kept.versions = generations, _versions(weights, kept)
        return kept

    def adopt(self, derivation: Derivation, inputs: Inputs, kept: Kept) -> None:
        """Take results that were made elsewhere from the same values of the weights."""
        weights = [inputs[position] for position in derivation.positions]
        with writes.LOCK, _plainly():
            kept.generations = list(map(writes.generation, weights))
            kept.versions = _versions(weights, kept)
            self._keep(derivation.key(inputs), kept, weights)

    @property
    def bytes(self) -> int:
        """The size of all that is kept."""
        return sum(value.nbytes for kept in list(self._kept.values()) for value in kept.values)

    def drop_unread(self) -> None:
        """Free what no graph reads."""
        for key, kept in list(self._kept.items()):
            if not kept.is_read:
                self._drop(key)

    def clear(self) -> None:
        """Free everything."""
        for key in list(self._kept):
            self._drop(key)

    def _keep(self, key: Hashable, kept: Kept, weights: Sequence[Tensor]) -> None:
        self._kept[key] = kept
        kept.memories = [
            weakref.ref(memory_of(weight), lambda _: self._drop(key)) for weight in weights
        ]

    def _drop(self, key: Hashable) -> None:
        if kept := self._kept.pop(key, None):
            kept.values, kept.memories = (), []


def has_values(weight: Tensor) -> bool:
    """False for the stand-ins that a plan is made with."""
    return not isinstance(weight, core.FakeTensor) and not weight.is_meta


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """What is made here outlives the call, so none of the caller's modes may leave a mark on it."""
    with core.disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _versions(weights: Sequence[Tensor], kept: Kept) -> list[int]:
    return list(map(writes.version, [*weights, *kept.values]))


def _returned(derivation: Derivation, inputs: Inputs) -> Any:
    weights = {position: inputs[position].detach() for position in derivation.positions}
    before = list(map(writes.version, weights.values()))
    try:
        returned = derivation.call(weights)
    except Exception as error:
        raise derivation.error(f"which raised {type(error).__name__}: {error}") from error
    if before != list(map(writes.version, weights.values())):
        raise derivation.error("which wrote to its weight. Have the function work on a clone.")
    for weight in weights.values():
        writes.mark(weight)  # the function may have taken its address, to read it
    return returned


def _first(returned: Any, derivation: Derivation) -> Kept:
    values = as_tuple(returned)
    if not values or not all(map(is_dense, values)):
        got = ", ".join(str(getattr(v, "layout", type(v).__name__)) for v in values) or "nothing"
        raise derivation.error(f"which must be a dense tensor or a tuple of them, and is {got}.")
    # A result may be a view of the weight, or of anything else.
    copies = tuple(value.detach().clone() for value in values)
    return Kept(copies, is_tuple=isinstance(returned, tuple | list))


def is_dense(value: Any) -> bool:
    """Whether ``value`` is an ordinary tensor, or the stand-in for one."""
    plain = type(value) in (Tensor, torch.nn.Parameter, core.FakeTensor)
    return plain and value.layout is torch.strided and not value.is_quantized


def _renew(kept: Kept, values: Sequence[Tensor], derivation: Derivation) -> None:
    """In place, so that captures stay valid."""
    check_kinds(derivation, values, kind_text(kept.values))
    for old, new in zip(kept.values, values, strict=True):
        old.copy_(new)


def _renew_if_changed(kept: Kept, values: Sequence[Tensor], derivation: Derivation) -> None:
    """Merely taking a weight's address counts as a write, and must not spoil a pending backward."""
    check_kinds(derivation, values, kind_text(kept.values))
    if all(map(torch.equal, kept.values, values)):
        kept.made_in_vain += 1
    else:
        _renew(kept, values, derivation)


def check_kinds(derivation: Derivation, values: Sequence[Tensor], traced: str) -> None:
    """Refuse results that the compiled code could not read."""
    if (now := kind_text(values)) != traced:
        raise derivation.error(
            f"which was {traced} and is {now} for the new weights. Its shapes and dtypes may not "
            "depend on their values; otherwise compile the model again."
        )
