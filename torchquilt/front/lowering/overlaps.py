"""Keep apart the gradients that one backward returns in the same memory.

Autograd takes a gradient for ``.grad`` unless someone else holds that very tensor. Of two views of
one buffer it takes both, and clipping or accumulating one would then change the other.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torchquilt._compat.fields import identity_of
from torchquilt.front.lowering.aliasing import plain_tensors, span_of


def kept_apart(backward: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """``backward``, which returns a copy of each gradient that overlaps another."""
    groups: list[list[int]] | None = None

    def run(args: list[Any]) -> list[Any]:
        nonlocal groups
        gradients = backward(args)
        if groups is None:  # which results are views of one another is the same on every call
            groups = _sharing(gradients)
        for group in groups:
            _copy_overlapping(gradients, group)
        return gradients

    return run


def _sharing(gradients: Sequence[Any]) -> list[list[int]]:
    """The positions of the gradients in each storage that holds several."""
    found = defaultdict(list)
    for i in plain_tensors(gradients):
        found[identity_of(gradients[i].untyped_storage())].append(i)
    return [group for group in found.values() if len(group) > 1]


def _copy_overlapping(gradients: list[Any], group: Sequence[int]) -> None:
    kept, reach = None, 0
    for (start, end), i in sorted((span_of(gradients[i]), i) for i in group):
        if start >= reach:
            kept, reach = gradients[i], end
        elif gradients[i] is not kept:
            gradients[i] = gradients[i].clone()
