"""Find unrolled loops: stretches of a graph in which one sequence of ops comes again and again."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchquilt.regions.repeats.modules import shapes_read, works

aten = torch.ops.aten
#: Views that pick one iteration's share of a tensor. Their indices differ by design.
PICKS = (aten.select.int, aten.slice.Tensor)
# These two keep the search linear.
_MAX_LOOPS = 16
_PERIODS_TRIED = 8
_WINDOW = 6


class _Run(NamedTuple):
    length: int
    start: int
    period: int


def token(node: Node) -> Hashable:
    """Equal for the nodes that stand at one place in each iteration."""
    if node.op != "call_function":
        return node.op
    if node.target in PICKS:
        return node.target, shapes_read(node)
    constants = torch.fx.map_arg((node.args, node.kwargs), lambda _: None)
    return node.target, shapes_read(node), repr(constants)


def loops(nodes: Sequence[Node]) -> Iterator[list[Sequence[Node]]]:
    """The iterations of each loop in ``nodes`` that is worth sharing."""
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(token(node), len(numbers)) for node in nodes]
    stretches, found = [(0, len(nodes))], 0
    while stretches and found < _MAX_LOOPS:
        low, high = stretches.pop()
        inside = tokens[low:high]
        runs = (_longest_run(inside, period, low) for period in _likely_periods(inside))
        worthy = [run for run in runs if _is_worth_sharing(nodes, run)]
        if not worthy:
            continue
        run = max(worthy, key=lambda run: (run.length, -run.period))
        count, spare = divmod(run.length, run.period)
        start = run.start + _best_phase(nodes[run.start :][: 2 * run.period], spare)
        end = start + count * run.period
        yield [nodes[i : i + run.period] for i in range(start, end, run.period)]
        stretches += [(low, start), (end, high)]
        found += 1


def _likely_periods(tokens: Sequence[int]) -> list[int]:
    """The distances at which ops and short windows of ops recur, the widest-reaching first."""
    counts: Counter[int] = Counter()
    windows = zip(*(tokens[i:] for i in range(_WINDOW)), strict=False)
    sequences: tuple[Any, ...] = (tokens, windows)
    for items in sequences:
        last: dict[Hashable, int] = {}
        for position, item in enumerate(items):
            if item in last:
                counts[position - last[item]] += 1
            last[item] = position
    possible = [period for period, n in counts.items() if n > 1 and 3 * period <= len(tokens)]
    return sorted(possible, key=lambda period: -counts[period] * period)[:_PERIODS_TRIED]


def _longest_run(tokens: Sequence[int], period: int, offset: int) -> _Run:
    best = end = streak = 0
    for position in range(period, len(tokens)):
        streak = streak + 1 if tokens[position] == tokens[position - period] else 0
        if streak > best:
            best, end = streak, position + 1
    return _Run(best + period, offset + max(end - best - period, 0), period)


def _is_worth_sharing(nodes: Sequence[Node], run: _Run) -> bool:
    """A loop of pointwise ops is better fused into one kernel, and a short one left whole."""
    body: list[Any] = [node.target for node in nodes[run.start :][: run.period] if works(node)]
    count = run.length // run.period
    if all(torch.Tag.pointwise in op.tags for op in body):
        return False
    return count >= 3 if len(body) >= 8 else count >= 4 and count * len(body) >= 8


def _best_phase(two_turns: Sequence[Node], spare: int) -> int:
    """Where, within ``spare`` nodes, an iteration should start so that the fewest values cross."""
    position = {node: i for i, node in enumerate(two_turns)}
    period = len(two_turns) // 2
    change = [0] * (2 * period + 1)
    for node, made in position.items():
        last = max((position.get(user, made) for user in node.users), default=made)
        weight = 1 if isinstance(node.meta.get("val"), torch.Tensor) else period
        change[made + 1] += weight
        change[last + 1] -= weight
    crossing, live = [], 0
    for step in change:
        live += step
        crossing.append(live)
    return min(range(spare + 1), key=lambda phase: crossing[period + phase])
