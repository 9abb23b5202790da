"""``loss.backward()`` as a node of a torch-level graph, which AOTAutograd traces through."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchquilt._compat import core


class CannotJoin(Exception):
    """The step must be traced again, with its backward and its optimizer left to Python."""


class OtherLeaves(Exception):
    """A backward reaches other inputs than it was taken to, so the step must be traced again."""

    def __init__(self, number: int, names: frozenset[str]) -> None:
        super().__init__(number, names)
        self.number, self.names = number, names


class Gradients:
    """The target of that node. It gives a gradient for each of the inputs that are ``reached``.

    Dynamo has gone on as if just those get one. Only autograd knows, so it is checked here.
    """

    __name__ = "gradients"

    def __init__(self, number: int, names: Sequence[str], reached: Sequence[bool]) -> None:
        self.number, self.names, self.reached = number, names, reached

    def __call__(self, loss: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        leaves = [each for each, reached in zip(inputs, self.reached, strict=True) if reached]
        if isinstance(loss, core.FakeTensor):  # Only shapes are wanted.
            return [torch.empty_like(leaf) for leaf in leaves]
        known = set(map(id, inputs))
        if any(id(n.variable) not in known for n in history([loss]) if hasattr(n, "variable")):
            raise CannotJoin("it reaches a leaf that is no input of the graph")
        found = torch.autograd.grad(loss, inputs, allow_unused=True)
        if (reached := [each is not None for each in found]) != list(self.reached):
            pairs = zip(self.names, reached, strict=True)
            raise OtherLeaves(self.number, frozenset(name for name, is_in in pairs if is_in))
        gradients = [each for each in found if each is not None]
        return [_own(*pair) for pair in zip(gradients, leaves, strict=True)]


def _own(gradient: Tensor, leaf: Tensor) -> Tensor:
    """As autograd stores it: in memory of its own, laid out as the leaf is."""
    if gradient.layout is not torch.strided or gradient.dtype is not leaf.dtype:
        raise CannotJoin("a gradient is sparse, or has another dtype than its parameter")
    return torch.empty_like(leaf).copy_(gradient)


def history(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of autograd's graph behind ``tensors``."""
    seen: set[Any] = {None}
    pending = [each.grad_fn for each in tensors]
    while pending:
        if (node := pending.pop()) not in seen and node is not None:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def likely_reached(loss: Node) -> set[Node]:
    """The nodes of a torch-level graph that a gradient of ``loss`` probably gets to."""
    reached, pending = {loss}, [loss]
    while pending:
        node = pending.pop()
        if getattr(node.meta.get("example_value"), "requires_grad", True):
            new = set(node.all_input_nodes) - reached
            reached |= new
            pending += new
    return reached
