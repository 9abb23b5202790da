"""What ``Inductor(skip=...)`` selects."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from torchquilt._compat import core
from torchquilt.errors import QuiltError
from torchquilt.regions.region import Region
from torchquilt.transforms.toolkit.find import OpChoice, module_call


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
    if isinstance(rule, str) and fnmatchcase(region.name, rule):
        return True
    if isinstance(rule, str | type) and any(module_call(node, [rule]) for node in region.nodes):
        return True
    # torch.relu is an op, and no predicate.
    is_op = isinstance(rule, str | core.OpOverload | core.OpOverloadPacket)
    if is_op or torch.overrides.resolve_name(rule):
        ops = OpChoice([rule])
        return any(ops.calls(node) or ops.lowered_call(node) for node in region.nodes)
    return not isinstance(rule, type) and bool(rule(region))
