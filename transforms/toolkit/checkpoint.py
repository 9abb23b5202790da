"""Have the backward compute values again, so that the forward need not save them."""

from collections.abc import Iterable

from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from torchquilt.errors import TransformError
from torchquilt.regions.program import Program

#: Marks, in ``meta["custom"]``, the nodes whose random draws are saved and not drawn again.
KEEPS_DRAWS = "quilt_keeps_draws"


def checkpoint(program: Program, nodes: Iterable[Node]) -> None:
    """Have the backward compute ``nodes`` again, from saved values that enter the group.

    What one group hands to a later one is saved. So is what is drawn at random, such as the mask
    of a dropout, and the results of custom ops, which may draw.
    """
    if program.direction != "traced":
        raise TransformError(
            "tq.checkpoint works before autograd. Give the pass the stage REWRITE."
        )
    chosen = set(nodes)
    ordered = enumerate(program.graph_module.graph.nodes)
    group = next((position for position, node in ordered if node in chosen), None)
    for node in chosen:
        custom = {**node.meta.get("custom", {}), KEEPS_DRAWS: True}
        node.meta.update(
            recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=group, custom=custom
        )
