"""Among the nodes that ``tq.checkpoint`` chose, save what is drawn and compute the rest again.

torch's checkpoint draws again from a saved state of the generator, which no capture can do.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from torchquilt.transforms.toolkit.checkpoint import KEEPS_DRAWS

_aten = torch.ops.aten


def keep_draws(draws: Iterable[Node]) -> None:
    """Take the tag for recomputing off those of a joint graph's ``draws`` that are chosen."""
    for node in list(draws):
        if "recompute" in node.meta and KEEPS_DRAWS in node.meta.get("custom", ()):
            items = [user for user in node.users if user.target is operator.getitem]
            if node.target is _aten.native_dropout.default and node.args[2] is not False:
                _apply_mask_apart(node, {item.args[1]: item for item in items})
            for each in node, *items:
                each.meta.pop("recompute", None)


def _apply_mask_apart(dropout: Node, items: dict[Any, Node]) -> None:
    """So that the mask is all that is saved. Dropout's backward is the same product."""
    if items.keys() != {0, 1}:
        return
    given: Any = dropout.args
    result, mask = items[0], items[1]
    scale = 0.0 if given[1] == 1 else 1 / (1 - given[1])
    with dropout.graph.inserting_after(max(result, mask)):
        op = _aten.native_dropout_backward.default
        masked = dropout.graph.call_function(op, (given[0], mask, scale))
    result.replace_all_uses_with(masked, propagate_meta=True)
    dropout.graph.erase_node(result)
