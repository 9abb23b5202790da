"""A region's inputs and outputs."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Node

#: The keys of ``node.meta`` under which the front describes a graph's placeholders.
NAME, ORIGIN = "quilt_name", "quilt_origin"


class Origin(enum.StrEnum):
    """Where the value at a port comes from."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    ARGUMENT = "argument"
    REGION = "region"
    SAVED = "saved"
    GRADIENT = "gradient"


@dataclass(eq=False)
class Port:
    """One input or output of a region.

    ``name`` is the user's name for the value where there is one, and ``wire`` its name in the
    graph. A dynamic size is a string such as ``"s17"``. A scalar has no dtype, device or shape.
    A runner fills in ``static`` (used in place, or copied in) and the ``reason`` for that.
    """

    name: str
    wire: str
    origin: Origin
    shape: tuple[int | str, ...] = ()
    strides: tuple[int | str, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    mutated: bool = False
    static: bool | None = None
    reason: str = ""
    node: Node | None = field(default=None, repr=False)

    @classmethod
    def of(cls, node: Node, *, mutated: bool = False) -> Port:
        """Describe the value that ``node`` holds."""
        origin = Origin.ARGUMENT if node.op == "placeholder" else Origin.REGION
        name, origin = node.meta.get(NAME, node.name), node.meta.get(ORIGIN, origin)
        port = cls(name, node.name, origin, mutated=mutated, node=node)
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            port.shape, port.dtype, port.device = _sizes(value.shape), value.dtype, value.device
            if value.layout is torch.strided:
                port.strides = _sizes(value.stride())
        return port

    @property
    def is_tensor(self) -> bool:
        """False for a size or another scalar."""
        return self.dtype is not None

    @property
    def bytes(self) -> int | None:
        """The size of the value: 0 for a scalar, None while a dimension is dynamic."""
        known = [size for size in self.shape if isinstance(size, int)]
        if len(known) < len(self.shape):
            return None
        return math.prod(known) * self.dtype.itemsize if self.dtype else 0


def users_names(nodes: Iterable[Node]) -> dict[str, str]:
    """For those of ``nodes`` that the model has a name for, the node's name and that name."""
    return {node.name: node.meta[NAME] for node in nodes if node.meta.get(NAME)}


def _sizes(sizes: tuple[int, ...]) -> tuple[int | str, ...]:
    texts = (size if type(size) is int else str(size) for size in sizes)
    return tuple(int(size) if isinstance(size, str) and size.isdigit() else size for size in texts)


def holder_of(node: Node) -> str | None:
    """The object that an argument is an attribute of, such as a key-value cache."""
    if node.op != "placeholder" or node.meta.get(ORIGIN, Origin.ARGUMENT) != Origin.ARGUMENT:
        return None
    found = re.match(r"(\w+)\.", node.meta.get(NAME, ""))
    return found[1] if found else None
