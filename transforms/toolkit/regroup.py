"""Make, split and merge regions. Names follow execution order, so each of these renumbers."""

import itertools
from collections.abc import Iterable

from torch.fx import Node

from torchquilt.errors import TransformError
from torchquilt.regions.effects import can_cross, dependencies
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region


def make_region(program: Program, nodes: Iterable[Node], why: str = "") -> Region:
    """Make ``nodes`` one region, whichever regions they are in now. All other cuts stay.

    An op with several results brings the nodes that pick them. Raises ``TransformError`` if some
    other node must run between two of them; ``tq.partition`` makes several regions then.
    """
    home = _homes(program)
    chosen = _with_inseparables(set(nodes), home)
    before: list[Node] = []
    after: dict[Node, None] = {}
    needs: dict[Node, list[Node]] = {node: [] for node in home}
    for first, then in dependencies(home):
        needs[then].append(first)
    last = max(chosen)
    for node in home:
        if node in chosen:
            if obstacle := next((each for each in needs[node] if each in after), None):
                raise TransformError(
                    f"These nodes cannot be one region: '{obstacle}' must run after some of them "
                    f"and before '{node}'. Include it, or make two regions."
                )
        elif node > last or any(each in chosen or each in after for each in needs[node]):
            after[node] = None
        else:
            before.append(node)
    # What cannot be parted from a node that moved moves with it.
    moved = _with_inseparables(set(after), home) if after else set()
    inside = [node for node in home if node in chosen]
    first_groups = _by_home([node for node in before if node not in moved], home)
    groups = [*first_groups, (inside, home[inside[0]]), *_by_home(sorted(moved), home)]
    region = program.arrange(groups)[len(first_groups)]
    region.cut = why or (program.history[-1].transform if program.history else "")
    return region


def split_region(program: Program, region: Region | str, before: Node) -> tuple[Region, Region]:
    """Cut ``region`` in two, with the node ``before`` first in the second half."""
    region = region_in(program, region)
    index = region.nodes.index(before) if before in region.nodes else 0
    tail = _with_inseparables(set(region.nodes[index:]), _homes(program))
    if len(tail) == len(region.nodes):
        raise TransformError(
            f"Cannot split {region.name} before '{before}': the first half would be empty. "
            "Give one of its later nodes."
        )
    second = make_region(program, tail)
    regions = list(program.regions.values())
    return regions[regions.index(second) - 1], second


def merge_regions(program: Program, *regions: Region | str) -> Region:
    """Make ``regions`` one. It runs as ATen ops until a compiler takes it."""
    merged = [region_in(program, each) for each in regions]
    region = make_region(program, (node for each in merged for node in each.nodes))
    region.data = {key: value for each in merged for key, value in each.data.items()}
    return region


def region_in(program: Program, region: Region | str) -> Region:
    """``region``, or the region of that name, if it is one of ``program``'s now."""
    name = region if isinstance(region, str) else region.name
    found = program.regions.get(name)
    if found is None or (found is not region and not isinstance(region, str)):
        raise TransformError(
            f"That {name} is not a region of {program.name} now. A cut makes new regions, so "
            "read program.regions again after each."
        )
    return found


def _homes(program: Program) -> dict[Node, Region]:
    if program.direction == "traced":
        raise TransformError(
            "Regions exist only after autograd. Give the pass `stage = tq.Stage.PARTITION`."
        )
    program.catch_up()
    return {node: region for region in program.regions.values() for node in region.nodes}


def _with_inseparables(nodes: set[Node], home: dict[Node, Region]) -> set[Node]:
    strangers = [node for node in nodes if node not in home]
    if strangers or not nodes:
        got = repr(strangers[0]) if strangers else "none"
        raise TransformError(
            f"A region is made of this graph's ops, and the nodes given hold {got}."
        )
    todo = list(nodes)
    while todo:
        node = todo.pop()
        tied = [arg for arg in node.all_input_nodes if not can_cross(arg)]
        tied += [] if can_cross(node) else list(node.users)
        todo += (fresh := [each for each in tied if each in home and each not in nodes])
        nodes.update(fresh)
    return nodes


def _by_home(nodes: list[Node], home: dict[Node, Region]) -> list[tuple[list[Node], Region]]:
    return [(list(run), region) for region, run in itertools.groupby(nodes, home.__getitem__)]
