"""Pickle a pass whose options hold ops, which ``pickle`` cannot name by itself."""

from typing import Any

from torchquilt._compat import core
from torchquilt.transforms.toolkit.naming import name_of, named
from torchquilt.transforms.toolkit.transform import Transform, options_of


class _Name(str):
    """Stands for what it names."""


def reduced(transform: Transform) -> tuple[Any, ...]:
    """What ``__reduce__`` returns, to build ``transform`` again from its options."""

    def by_name(value: Any) -> Any:
        return _Name(name) if callable(value) and (name := name_of(value)) else value

    return _rebuilt, (type(transform), core.pytree.tree_map(by_name, options_of(transform)))


def _rebuilt(cls: type[Transform], options: dict[str, Any]) -> Transform:
    return cls.from_options(core.pytree.tree_map_only(_Name, named, options))
