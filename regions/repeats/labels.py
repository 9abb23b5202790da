"""Label each node of a graph with the repeated block that it belongs to.

The labels only propose cuts. What shares code is decided later, by comparing the regions.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from torchquilt.regions.port import ORIGIN, Origin
from torchquilt.regions.repeats.loops import PICKS, loops, token
from torchquilt.regions.repeats.modules import Call
from torchquilt.regions.source import modules_of, source_of


class Block(NamedTuple):
    """One call of a repeated module, or one iteration of a loop."""

    path: str
    type: str
    call: int = 0


Labels = dict[Node, Block | None]


def label_repeats(
    nodes: Sequence[Node], calls: Iterable[Call], *, find_loops: bool
) -> dict[Node, Block | int]:
    """A block for each of ``nodes``; for a node outside all blocks, how many came before it."""
    labels: Labels = dict.fromkeys(nodes)
    for call in calls:
        block = Block(call.module.path, call.module.type_name, call.module.call)
        labels.update(dict.fromkeys(call.nodes, block))
    if any(labels.values()):
        _follow_gradients(labels)
        _absorb_glue(labels)
    if find_loops:
        _label_loops(labels)
    numbered: dict[Node, Block | int] = {}
    before: dict[Block, int] = {}
    for node, label in labels.items():
        if label is not None:
            before.setdefault(label, len(before))
        numbered[node] = label or len(before)
    _hoist_picks(numbered)
    _even_out_ends(numbered, before)
    return numbered


def _runs(labels: Mapping[Node, Block | None]) -> list[tuple[Block | None, list[Node]]]:
    return [(label, list(run)) for label, run in itertools.groupby(labels, labels.get)]


def _follow_gradients(labels: Labels) -> None:
    """In a backward, a sum of gradients joins its last term, and recomputed work its first user."""
    position = {node: i for i, node in enumerate(labels)}
    gradients: set[Node] = set()
    for node in labels:
        given = node.all_input_nodes
        if any(each in gradients or each.meta.get(ORIGIN) is Origin.GRADIENT for each in given):
            gradients.add(node)
            if not modules_of(node):
                labels[node] = labels.get(max(given, key=lambda each: position.get(each, -1)))
    for node in reversed(labels if gradients else ()):
        users = [user for user in node.users if user in position]
        if node not in gradients and users:
            labels[node] = labels[min(users, key=position.__getitem__)]


def _absorb_glue(labels: Labels) -> None:
    """Give the ops between two blocks to the blocks, as in ``x = x + block(norm(x))``."""
    runs = _runs(labels)
    for (left, _), (label, nodes), (right, rest) in zip(runs, runs[1:], runs[2:], strict=False):
        needed = {user for node in nodes for user in node.users} if label is None else set()
        if left == right and not needed.isdisjoint(rest):
            labels.update(dict.fromkeys(nodes, left))
    blocks: list[Block] = []
    gaps: list[list[Node]] = [[]]
    seen: set[Block] = set()
    for label, nodes in _runs(labels):
        if label is None:
            gaps[-1] += nodes
        elif label not in seen:
            seen.add(label)
            blocks.append(label)
            gaps.append([])
    for _, members in itertools.groupby(range(len(blocks)), lambda i: blocks[i].type):
        first, *others = members
        between = {tuple(map(token, gaps[i])) for i in others}
        if len(between) != 1 or not (glue := between.pop()):
            continue
        # The glue is a tail, which also follows the last block, and a head, which leads the first.
        after = zip(glue, map(token, gaps[others[-1] + 1]), strict=False)
        tail = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], after))
        head = len(glue) - tail
        if head and tuple(map(token, gaps[first][-head:])) != glue[tail:]:
            continue
        for i in (first, *others):
            own = gaps[i][len(gaps[i]) - head :] + gaps[i + 1][:tail]
            labels.update(dict.fromkeys(own, blocks[i]))
            del gaps[i + 1][:tail]


def _label_loops(labels: Labels) -> None:
    outside = [nodes for label, nodes in _runs(labels) if label is None]
    for number, iterations in enumerate(loop for nodes in outside for loop in loops(nodes)):
        line = next(filter(None, map(source_of, iterations[0])), None)
        kind = f"the loop at {line}" if line else "a loop"
        for turn, nodes in enumerate(iterations):
            labels.update(dict.fromkeys(nodes, Block(f"loop{number}.{turn}", kind)))


def _hoist_picks(labels: dict[Node, Block | int]) -> None:
    """Take ``weights[i]`` out of block ``i``: with the index gone, the blocks are equal."""
    picks: dict[Node, list[Node]] = {}
    for node, label in labels.items():
        if node.target in PICKS and isinstance(label, Block) and len(node.all_input_nodes) == 1:
            picks.setdefault(node.all_input_nodes[0], []).append(node)
    for base, views in picks.items():
        home = labels.get(base, 0)
        taken: dict[Block | int, list[str]] = {}
        for view in views:
            taken.setdefault(labels[view], []).append(repr(view.args[1:]))
        if isinstance(home, int) and len(set(map(tuple, taken.values()))) > 1:
            labels.update(dict.fromkeys(views, home))


def _common_work(first: Sequence[Node], second: Sequence[Node]) -> set[Node]:
    """What the ``first`` block computes for the others too, such as a position bias."""
    ours, theirs = set(first), set(second)
    common: set[Node] = set()
    for node in reversed(first):
        is_shared = not ours.isdisjoint(node.users) and not theirs.isdisjoint(node.users)
        if is_shared or not common.isdisjoint(node.users):
            common.add(node)
    return common if len(first) - len(common) >= len(second) else set()


def _closing_views(block: Sequence[Node]) -> set[Node]:
    """The views that a block takes of its own result, only to hand them on."""
    inside = set(block)
    return {
        node
        for node in block
        if node.target in PICKS and node.args[0] in inside and inside.isdisjoint(node.users)
    }


def _even_out_ends(labels: dict[Node, Block | int], before: Mapping[Block, int]) -> None:
    """Move out of blocks what only makes the first or the last of them differ."""
    members: dict[Block, list[Node]] = {block: [] for block in before}
    for node, label in labels.items():
        if isinstance(label, Block):
            members[label].append(node)
    for _, group in itertools.groupby(before, lambda block: block.type):
        blocks = list(group)
        for first, second in itertools.pairwise(blocks):
            if len(members[first]) > len(members[second]):
                common = _common_work(members[first], members[second])
                labels.update(dict.fromkeys(common, before[first]))
        # The last block lacks a view that nothing reads.
        closing = [_closing_views(members[block]) for block in blocks]
        if len(set(map(len, closing))) > 1:
            for block, views in zip(blocks, closing, strict=True):
                labels.update(dict.fromkeys(views, before[block] + 1))
