"""Arrange a graph's random draws so that it can be captured, and still draws what eager does."""

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from torchquilt.regions.effects import draws
from torchquilt.regions.program import Program
from torchquilt.runners.padding.draws import apply_mask, changed_draws, draw_first
from torchquilt.runners.padding.plan import OTHER_DRAWS
from torchquilt.transforms.buckets import Buckets, keeps_dropout, padded_symbols
from torchquilt.transforms.toolkit.checkpoint import KEEPS_DRAWS
from torchquilt.transforms.toolkit.pipeline import Pipeline


def keep_draws(nodes: Iterable[Node]) -> None:
    """Under a checkpoint, save what a joint graph's ``nodes`` draw, and compute the rest again.

    torch's checkpoint draws again from a saved state of the generator, which no capture can do.
    """
    for node in list(nodes):
        is_chosen = KEEPS_DRAWS in node.meta.get("custom", ())
        if "recompute" in node.meta and (is_chosen or draws(node)):
            items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
            is_dropout = node.target is torch.ops.aten.native_dropout.default
            if is_dropout and node.args[2] is not False and 1 in items:
                apply_mask(node, items[1])  # so that the mask is all that is saved
            for each in node, *items.values():
                each.meta.pop("recompute", None)


def draw_as_unpadded(forward: Graph, traced: Program, pipeline: Pipeline) -> None:
    """Keep ``Buckets`` from changing the draws of ``forward``, or note why it does."""
    changing = [
        each
        for each in pipeline
        if isinstance(each, Buckets) and changed_draws(forward, padded_symbols(each, traced))
    ]
    if changing:
        is_wanted = all(map(keeps_dropout, changing))
        reason = "it draws for the padded shape; same_dropout=True gives dropout eager's masks"
        traced.graph_module.meta[OTHER_DRAWS] = draw_first(forward) if is_wanted else reason
