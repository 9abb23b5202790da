"""What ``Inductor(skip=...)`` selects."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from torchquilt._compat import core
from torchquilt.errors import QuiltError
from torchquilt.regions.canonical import dotted_name
from torchquilt.regions.region import Region


def skip_rules(skip: Any) -> tuple[Any, ...]:
    """``skip`` as a tuple of rules, each of a kind that ``is_skipped`` knows."""
    several = isinstance(skip, Iterable) and not isinstance(skip, str) and not callable(skip)
    rules = () if skip is None else tuple(skip) if several else (skip,)
    for rule in rules:
        if isinstance(rule, torch.nn.Module) or not (isinstance(rule, str) or callable(rule)):
            raise QuiltError(
                f"Inductor cannot skip by a value of type {type(rule).__name__}. Give a region's "
                "name, a module's path or class, an op, or a function of a Region."
            )
    return rules


def is_skipped(region: Region, rules: Iterable[Any]) -> bool:
    """Whether any of ``rules`` selects ``region``."""
    return any(_selects(rule, region) for rule in rules)


def _selects(rule: Any, region: Region) -> bool:
    if isinstance(rule, str):
        names = [region.name, *(call.path for call in region.modules), *_op_names(region)]
        return any(fnmatchcase(name, rule) for name in names)
    if isinstance(rule, type):
        return any(
            issubclass(kind, rule) if isinstance(kind, type) else kind == dotted_name(rule)
            for _, kind, _ in region.modules
        )
    if isinstance(rule, core.OpOverload | core.OpOverloadPacket | core.HigherOrderOperator):
        return str(rule) in _op_names(region)
    if torch.overrides.resolve_name(rule):  # torch.relu is an op, and no predicate
        return bool({f"aten.{rule.__name__}", f"aten._{rule.__name__}"} & _op_names(region))
    return bool(rule(region))


def _op_names(region: Region) -> set[str]:
    targets = {node.target for node in region.nodes if node.op == "call_function"}
    return {str(op) for target in targets for op in (target, getattr(target, "overloadpacket", ""))}
