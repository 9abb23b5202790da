"""Pickle a pass whose options hold ops, which ``pickle`` cannot name by itself."""

from typing import Any

from torchquilt._compat import core, passes
from torchquilt.transforms.toolkit.naming import name_of, named


class _Name(str):
    """Stands for what it names."""


def holds_ops(options: Any) -> bool:
    """Whether ``pickle`` would fail on an op among ``options``."""
    kinds = core.OpOverload, core.OpOverloadPacket, passes.CustomOpDef
    return any(isinstance(each, kinds) for each in core.pytree.tree_leaves(options))


def reduced(transform: Any) -> tuple[Any, ...]:
    """What ``__reduce__`` returns, to build ``transform`` again from its options."""

    def by_name(value: Any) -> Any:
        return _Name(name) if callable(value) and (name := name_of(value)) else value

    options = type(transform).options(transform)
    return _rebuilt, (type(transform), core.pytree.tree_map(by_name, options))


def _rebuilt(cls: Any, options: dict[str, Any]) -> Any:
    return cls.from_options(core.pytree.tree_map_only(_Name, named, options))
