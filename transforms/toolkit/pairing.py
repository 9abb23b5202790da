"""Pair the arguments of one of a pattern's calls with those of a call in the graph."""

import operator
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.same_value import CASTS, holds
from torchquilt.transforms.toolkit.spelling import Spelling, node_name, same_constant, spelling_of

#: The pattern's value, the graph's, and the graph's node that takes it.
Pair = tuple[Any, Any, Node]
_COMMUTATIVE = ("add", "mul", "maximum", "minimum")
#: Their ``dim`` counts in the result.
_ADD_A_DIMENSION = ("unsqueeze", "stack", "diag_embed")


class Mismatch(Exception):
    """Why a node is not the end of an occurrence. ``depth`` says how much of one it is."""

    def __init__(self, reason: str, node: Node, depth: int) -> None:
        super().__init__(reason)
        self.node, self.depth = node, depth


def matched_name(node: Node) -> str:
    """The op's plain name, with one name for all casts."""
    name = "transpose" if _is_matrix_transpose(node) else node_name(node)
    return "to" if name in CASTS else name


def argument_pairs(
    wanted: Node, found: Any, at: Node, depth: int, precision: torch.dtype | None
) -> list[list[Pair]]:
    """The ways in which the arguments of two calls may correspond."""
    if not isinstance(found, Node) or not node_name(found):
        raise Mismatch(f"it has {found!r} where the pattern calls {node_name(wanted)}", at, depth)
    ours, theirs = _spelling(wanted), _spelling(found)
    if ours.name != theirs.name:
        raise Mismatch(f"it calls {theirs.name} where the pattern calls {ours.name}", at, depth)
    left, right = {**theirs.defaults, **ours.arguments}, {**ours.defaults, **theirs.arguments}
    if left.keys() != right.keys():
        raise Mismatch(f"its {ours.name} has other arguments", found, depth)
    _even_out(ours.name, left, right, found, precision)
    for key, value in left.items():
        is_constant = not isinstance(value, Node | tuple | list | slice)
        if is_constant and key not in ("self", "other") and not same_constant(value, right[key]):
            reason = f"it has {key}={right[key]!r} where the pattern has {key}={value!r}"
            raise Mismatch(reason, found, depth + 1)
    ways = [right]
    if ours.name in _COMMUTATIVE and "other" in right and right.get("alpha", 1) == 1:
        ways.append({**right, "self": right["other"], "other": right["self"]})
    return [[(left[key], way[key], found) for key in left] for way in ways]


def item_pairs(wanted: Any, found: Any) -> list[tuple[Any, Any]] | None:
    """The items of two lists or two slices, side by side; None if they are not such."""
    if isinstance(wanted, slice) and isinstance(found, slice):
        parts = operator.attrgetter("start", "stop", "step")
        wanted, found = parts(wanted), parts(found)
    both = isinstance(wanted, tuple | list) and isinstance(found, tuple | list)
    return list(zip(wanted, found, strict=True)) if both and len(wanted) == len(found) else None


def _is_matrix_transpose(node: Node) -> bool:
    return node.target is getattr and node.args[1] == "mT"


def _spelling(node: Node) -> Spelling:
    if _is_matrix_transpose(node):
        return Spelling("transpose", {"self": node.args[0], "dim0": -2, "dim1": -1}, {})
    return spelling_of(node)


def _even_out(
    name: str, left: dict[str, Any], right: dict[str, Any], found: Node, precision: Any
) -> None:
    """Where the graph says in other words what the pattern says, give it the pattern's words."""
    counted = value_of(found) if name in _ADD_A_DIMENSION else _widest(right)
    if not isinstance(counted, torch.Tensor):
        return
    keys = [key for key in ("dim", "dim0", "dim1") if key in left]
    ours, theirs = (_dimensions([each[k] for k in keys], counted.dim()) for each in (left, right))
    if (
        ours
        and theirs
        and (sorted(ours) == sorted(theirs) if name == "transpose" else ours == theirs)
    ):
        right.update({key: left[key] for key in keys})
    if (
        "dtype" in left
        and left["dtype"] is None
        and name in ("softmax", "log_softmax", "mean", "sum")
    ):
        is_wider = holds(right["dtype"], precision) and holds(counted.dtype, precision)
        if is_wider or (right["dtype"] == counted.dtype and counted.is_floating_point()):
            right["dtype"] = None


def _widest(arguments: dict[str, Any]) -> Any:
    """The tensor that a call's ``dim`` counts in; None if its tensors leave that in doubt."""
    values = map(value_of, core.pytree.tree_leaves(arguments))
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    is_clear = tensors and all(each.dim() <= tensors[0].dim() for each in tensors)
    return tensors[0] if is_clear else None


def _dimensions(given: list[Any], count: int) -> list[int] | None:
    """Counted from the front; None unless all are numbers."""
    flat = [d for each in given for d in (each if isinstance(each, tuple | list) else [each])]
    return [d + count * (d < 0) for d in flat] if all(type(d) is int for d in flat) else None
