"""Share code between dynamic regions that differ only in the names of their sizes.

Each layer of a growing key-value cache has a symbol of its own for one and the same length.
"""

import base64
import pickle
import re
from typing import Any

import torch

from torchquilt.regions.canonical import value_text
from torchquilt.regions.region import Region
from torchquilt.regions.symbols import symbols_of


def sizes_of(region: Region) -> tuple[Any, ...]:
    """The symbols in ``region``'s inputs, in the order in which its structure numbers them."""
    values = _values(region)
    by_name = {str(symbol): symbol for symbol in symbols_of(values)}
    words = dict.fromkeys(re.findall(r"\w+", value_text(values)))
    return tuple(by_name[word] for word in words if word in by_name)


class Assumptions:
    """All that the compiler may assume of one region's sizes. Make it before compiling that."""

    def __init__(self, region: Region) -> None:
        self._sizes = sizes_of(region)
        self._shape_env = _shape_env(region)
        guards = self._shape_env.guards
        self._known = [self._shape_env.replace(guard.expr) for guard in guards]
        self._seen = len(guards)
        #: Part of the key: to adopt narrower ranges would refuse sizes that were declared.
        self.ranges = str([self._shape_env.var_to_range[size] for size in self._sizes])

    def settle(self) -> None:
        """Add what the compiler guarded on."""
        added = [guard.expr for guard in self._shape_env.guards[self._seen :]]
        own = set(self._sizes)
        self._known = [
            e for e in [*self._known, *added] if e.free_symbols and e.free_symbols <= own
        ]
        for size in self._sizes:
            bounds = self._shape_env.var_to_range[size]
            self._known += [size >= bounds.lower] if bounds.lower.is_Integer else []
            self._known += [size <= bounds.upper] if bounds.upper.is_Integer else []

    def impose_on(self, sizes: tuple[Any, ...]) -> bool:
        """Whether they hold of an equal region's ``sizes`` too. The graph is guarded on that."""
        return self._imposed(self._known, self._sizes, sizes)

    def to_text(self) -> str:
        """The settled assumptions, for the disk cache."""
        return base64.b64encode(pickle.dumps((self._known, self._sizes))).decode()

    def adopt(self, text: str) -> bool:
        """Whether those of an equal region, in another graph or process, hold of this one too."""
        known, sizes = pickle.loads(base64.b64decode(text))
        return self._imposed(known, sizes, self._sizes)

    def _imposed(self, known: list[Any], own: tuple[Any, ...], sizes: tuple[Any, ...]) -> bool:
        renamed = dict(zip(own, sizes, strict=True))
        return all(self._shape_env.evaluate_expr(each.xreplace(renamed)) for each in known)


def _values(region: Region) -> list[Any]:
    return [port.node.meta.get("val") for port in region.inputs if port.node is not None]


def _shape_env(region: Region) -> Any:
    numbers = (
        number
        for value in _values(region)
        for number in ((*value.shape, *value.stride()) if torch.is_tensor(value) else [value])
    )
    return next(number.node.shape_env for number in numbers if isinstance(number, torch.SymInt))
