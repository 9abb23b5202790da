"""Python values as JSON, and back: the forms that a pass's options, graphs and guards all share.

A value that JSON lacks is an object with one key, which is its tag. Each user adds tags of its own.
"""

import abc
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list

_COLLECTIONS: dict[str, Callable[..., Any]] = {
    "tuple": tuple,
    "size": torch.Size,
    "set": set,
    "frozenset": frozenset,
}
_SPANS: dict[str, Callable[..., Any]] = {"slice": slice, "range": range}
_TEXTS: dict[str, Callable[..., Any]] = {"float": float, "complex": complex, "device": torch.device}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _SPANS | _TEXTS).items()}


class JsonEncoder(abc.ABC):
    """Call it with a value, for one that JSON can hold."""

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in (list, immutable_list):
            return list(map(self, value))
        if kind in (dict, immutable_dict):
            return {"dict": [[self(key), self(item)] for key, item in value.items()]}
        tag = _TAGS.get(kind)
        if tag in _COLLECTIONS:
            return {tag: self(sorted(value, key=repr) if kind in (set, frozenset) else [*value])}
        if tag in _SPANS:
            return {tag: self([value.start, value.stop, value.step])}
        return {tag: str(value)} if tag else self.other(value)

    @abc.abstractmethod
    def other(self, value: Any) -> Any:
        """The form of a value of any other type."""


class JsonDecoder(abc.ABC):
    """Undoes ``JsonEncoder``."""

    def __call__(self, data: Any) -> Any:
        if type(data) is not dict:
            return list(map(self, data)) if type(data) is list else data
        tag, body = next(iter(data.items()))
        if tag == "dict":
            return {self(key): self(item) for key, item in body}
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self(body))
        if tag in _SPANS:
            return _SPANS[tag](*self(body))
        return _TEXTS[tag](body) if tag in _TEXTS else self.other(data)

    @abc.abstractmethod
    def other(self, data: dict[str, Any]) -> Any:
        """The value of what ``JsonEncoder.other`` gave."""
