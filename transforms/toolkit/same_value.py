"""Look back through the casts, copies and reshapes that leave a value as it was."""

from typing import Any

import torch
from torch.fx import Node

from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.spelling import is_torch_op, node_name, spelling_of

#: The casts whose name says the dtype, and all casts.
NAMED_CASTS = {name: getattr(torch, name) for name in ("float", "double", "half", "bfloat16")}
CASTS = ("to", "type", "type_as", "_to_copy", *NAMED_CASTS)
COPIES = ("clone", "contiguous")
#: They keep the elements in order, so any run of them that ends in its first shape does nothing.
_RESHAPES = (
    *("view", "view_as", "reshape", "reshape_as"),
    *("flatten", "unflatten", "squeeze", "unsqueeze"),
)


def same_values(node: Any, precision: torch.dtype | None = None) -> list[tuple[Any, list[Node]]]:
    """``node`` and then each earlier node with its value, each with the nodes passed on the way.

    With a ``precision``, values count as the same if they agree to that precision, so casts
    between it and wider dtypes are passed too.
    """
    found: list[tuple[Any, list[Node]]] = [(node, [])]
    passed, at = [], node
    while (source := _source(at, precision)) is not None:
        passed.append(at)
        at = source
        if _shape(at) == _shape(node):
            found.append((at, list(passed)))
    return found


def cast_source(node: Any) -> Node | None:
    """What ``node`` casts, if it is a cast that stays on its device."""
    source = _input(node)
    is_cast = source and node_name(node) in CASTS
    return source if is_cast and value_of(source).device == value_of(node).device else None


def holds(wide: Any, narrow: torch.dtype | None) -> bool:
    """Whether the dtype ``wide`` holds every value of the floating-point dtype ``narrow``."""
    both = narrow in NAMED_CASTS.values() and wide in NAMED_CASTS.values()
    return both and narrow is not None and torch.promote_types(wide, narrow) == wide


def _source(node: Any, precision: torch.dtype | None) -> Node | None:
    if (source := _input(node)) is None:
        return None
    name, before, after = node_name(node), value_of(source).dtype, value_of(node).dtype
    if name in CASTS:
        is_exact = before == after or (holds(before, precision) and holds(after, precision))
        return cast_source(node) if is_exact else None
    if name == "dropout":
        given = spelling_of(node).arguments
        does_nothing = given.get("train") is False or given.get("p") == 0
    elif name == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        are_slices = all(each is Ellipsis or isinstance(each, slice) for each in index)
        does_nothing = are_slices and _shape(source) == _shape(node)
    elif name in ("expand", "expand_as"):
        does_nothing = _shape(source) == _shape(node)
    else:
        does_nothing = name in (*COPIES, *_RESHAPES)
    return source if does_nothing and before == after else None


def _input(node: Any) -> Node | None:
    """The first argument of one of torch's ops from a tensor to a tensor."""
    if not isinstance(node, Node) or not (node.op == "call_method" or is_torch_op(node.target)):
        return None
    source = node.args[0] if node.args else None
    are_tensors = all(isinstance(value_of(each), torch.Tensor) for each in (node, source))
    return source if are_tensors and isinstance(source, Node) else None


def _shape(node: Node) -> str:
    return str(tuple(value_of(node).shape))
