"""Python values as JSON: the arguments of ops, and what guards expect."""

from __future__ import annotations

import base64
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core
from torchquilt.artifact.pickles import UNPICKLABLE, Pickler, Unpickler
from torchquilt.artifact.script import MAIN, is_script
from torchquilt.artifact.weights import Tensors, is_plain
from torchquilt.errors import ArtifactError
from torchquilt.guards.guard import Identity, TensorKind
from torchquilt.plugins.codec import JsonDecoder, JsonEncoder
from torchquilt.transforms.toolkit.naming import name_of, named


class Unstorable(ArtifactError):
    """A value has no form in the file. Whoever catches this says where the value was."""


class Encoder(JsonEncoder):
    """Adds nodes, tensors and what guards expect. Anything else goes by name, or as a pickle."""

    def __init__(self, script: types.ModuleType) -> None:
        self.tensors, self.script = Tensors(), script
        #: The ops, classes and functions that were stored by name.
        self.named: dict[str, Any] = {}
        self._names: dict[int, str | None] = {}

    def other(self, value: Any) -> Any:
        kind = type(value)
        if kind is Node:
            return {"node": value.name}
        if kind is TensorKind:
            return {"tensor_kind": self([*value])}
        if kind is Identity:
            return {"identity": repr(value)}
        if is_plain(value):
            return {"tensor": self.tensors.key(value)}
        if isinstance(value, core.HigherOrderOperator):
            return {"name": f"torch:ops.higher_order.{value.name()}"}
        if name := self._name(value):
            return {"name": name}
        return {"pickle": self.pickled(value)}

    def pickled(self, value: Any, shared: Callable[[Any], Any] | None = None) -> str:
        """The pickle of one of torch's or the user's objects, as text."""
        try:
            return base64.b64encode(
                Pickler(self.tensors, self.script, shared).dumps(value)
            ).decode()
        except UNPICKLABLE as error:
            raise Unstorable(f"a {type(value).__name__} cannot be stored ({error})") from error

    def _name(self, value: Any) -> str | None:
        if id(value) not in self._names:
            name = name_of(value)
            if name is None or is_script(name.partition(":")[0]):
                return None
            self._names[id(value)], self.named[name] = name, value
        return self._names[id(value)]


class Decoder(JsonDecoder):
    """Undoes ``Encoder``. ``script`` stands for the ``__main__`` of the process that saved."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], script: types.ModuleType) -> None:
        self.tensors, self.script = tensors, script
        #: The nodes so far of the graph that is being built.
        self.nodes: dict[str, Node] = {}
        self._named: dict[str, Any] = {}

    def other(self, data: dict[str, Any]) -> Any:
        [(tag, body)] = data.items()
        match tag:
            case "node":
                return self.nodes[body]
            case "name":
                return self._named.get(body) or self._find(body)
            case "tensor_kind":
                return TensorKind(*self(body))
            case "identity" if is_script(body.removeprefix("module ")):
                return Identity(self.script, f"module {MAIN}")
            case "identity":
                return Identity(description=body)
            case "tensor":
                return self.tensors[body]
            case "pickle":
                return self.unpickled(body)
        raise ArtifactError(f"It holds a value of the unknown kind {tag!r:.80}.")

    def unpickled(self, text: str, shared: Callable[[Any], Any] | None = None) -> Any:
        """What ``Encoder.pickled`` was given."""
        return Unpickler(base64.b64decode(text), self.tensors, self.script, shared).load()

    def _find(self, name: str) -> Any:
        try:
            self._named[name] = named(name)
        except (ImportError, AttributeError) as error:
            raise ArtifactError(
                f"It uses {name.replace(':', '.')}, which is missing here ({error}). Install the "
                "plugin or import the module that defines it, then load again."
            ) from error
        return self._named[name]


class Table:
    """A list in which each entry appears once, so that others can refer to it by position."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._positions: dict[Any, int] = {}

    def position(self, key: Any, entry: Callable[[], Any]) -> int:
        """Where the entry for ``key`` is. ``entry`` makes it the first time."""
        if key not in self._positions:
            made = entry()
            self._positions[key] = len(self.entries)
            self.entries.append(made)
        return self._positions[key]
