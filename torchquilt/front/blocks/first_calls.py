"""Have each recorded call run the shared steps too, so that its regions equal the others'."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Node, map_arg

from torchquilt.front.blocks.op import Block, Site
from torchquilt.front.blocks.recorded import RecordedBlock
from torchquilt.front.blocks.stretches import Plan, Step, filled, size_step, value_of


def share_first_calls(output: Any, recordings: Iterable[RecordedBlock]) -> None:
    """Edit Dynamo's finished graph. Until then its variables refer to the recorded nodes."""
    graph = output.graph
    alive = set(graph.nodes)  # it has dropped changes of mode that cancel out
    #: What replaces each step, and each recorded node that something else uses.
    made: dict[Any, Any] = {}
    old: dict[Node, RecordedBlock] = {}

    def filled_in(value: Any) -> Any:
        return filled(value, lambda each: made.get(each, each))

    def add(step: Step, target: Any = None, **meta: Any) -> Node:
        node: Node = graph.create_node(
            step.op, target or step.target, *filled_in((step.args, step.kwargs))
        )
        node.meta.update(step.like.meta if step.like else {"example_value": step.value, **meta})
        return node

    def replacement(node: Node) -> Any:
        if node in old and node not in made:  # Dynamo remembers the nodes of some sizes
            return size_step(value_of(node), old[node].symbol, add)
        return made.get(node, node)

    for recorded in recordings:
        for plan in (each for each in recorded.steps if isinstance(each, Plan)):
            nodes = [node for node in plan.stretch.nodes if node in alive]
            first = nodes[0]
            stack = dict(list(first.meta["nn_module_stack"].items())[: recorded.notes.depth])
            with graph.inserting_before(first):
                for step in plan.steps:
                    made[step] = add(step, _site(step, plan), nn_module_stack=stack)
            made |= {node: filled_in(given) for node, given in plan.gives.items()}
            old |= dict.fromkeys(nodes, recorded)
    for user in dict.fromkeys(user for node in old for user in node.users if user not in old):
        with graph.inserting_before(user):
            user.args, user.kwargs = map_arg((user.args, user.kwargs), replacement)
    for node in reversed(old):
        output.remove_node(node)


def _site(step: Step, plan: Plan) -> Site | None:
    if not isinstance(step.target, Block):
        return None
    fakes = [*map(value_of, step.args[len(step.target.sizes) :]), *step.value]
    return Site(step.target, versions=[(each, plan.stretch.versions[id(each)]) for each in fakes])
