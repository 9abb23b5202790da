"""One occurrence of a pattern, and whether it can be replaced."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core
from torchquilt.transforms.toolkit.pairing import Mismatch
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.purity import is_pure

#: The ``depth`` of a miss in which every op matched, and that was refused for another reason.
WHOLE = 1000


@dataclass
class Match:
    """One occurrence: its last node, all its nodes, and what the pattern's parameters stand for."""

    root: Node
    nodes: list[Node]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: The nodes for the pattern's results, if it returns a tuple.
    results: tuple[Node, ...] = ()
    #: Casts and copies of ``args`` that it reads in their place. Other nodes may read them too.
    passed: list[Node] = field(default_factory=list)


def check_replaceable(match: Match) -> None:
    """Raise ``Mismatch`` unless the nodes can all give way to one call at the last of them."""
    inside = set(match.nodes)
    for node in match.nodes:
        others = [user for user in node.users if user not in inside]
        if node in match.results:
            others = [user for user in others if user < match.root]
        if others and node is not match.root:
            raise Mismatch(f"'{node}' is also used by '{others[0]}', outside it", node, WHOLE)
    node = min([*match.nodes, *match.passed])
    while node is not match.root:
        if node not in inside and node not in match.passed and not is_pure(node):
            reason = f"'{node}' stands inside it, and may write, draw or change a mode"
            raise Mismatch(reason, node, WHOLE)
        node = node.next


def is_view(value: Any, arguments: Any) -> bool:
    """Whether ``value`` shares memory with one of the nodes in ``arguments``."""
    given = map(value_of, core.pytree.tree_leaves(arguments))
    tensors = [each for each in given if torch.is_tensor(each)]
    return torch.is_tensor(value) and any(core.is_alias_of(value, each) for each in tensors)
