"""Where each fold stands in the picture: a graph in a column, and its backward beside it."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchquilt.regions.layout import layered
from torchquilt.views.folding import Fold

BOX_WIDTH, BOX_HEIGHT, STACK_GAP, FRAME, GAP = 310, 40, 6, 7, 20
#: The room at a fold's right for its "× 32".
COUNT_WIDTH = 56
_LANE = BOX_WIDTH + COUNT_WIDTH + GAP


@dataclass(eq=False)
class Patch:
    """A fold, and the rectangle that it takes up."""

    fold: Fold
    x: float = 0
    y: float = 0

    @property
    def margin(self) -> int:
        """The room for the frame around a repeat."""
        return FRAME if self.fold.times > 1 else 0

    @property
    def height(self) -> int:
        return self.fold.period * (BOX_HEIGHT + STACK_GAP) - STACK_GAP + 2 * self.margin


@dataclass
class Column:
    """One graph. A backward graph runs upwards, so that it stands level with its forward."""

    name: str
    upwards: bool
    x: float
    width: float = 0
    rows: list[list[Patch]] = field(default_factory=list)
    edges: list[tuple[Patch, Patch]] = field(default_factory=list)

    @property
    def patches(self) -> list[Patch]:
        return [patch for row in self.rows for patch in row]


def column(name: str, folds: Sequence[Fold], x: float, max_width: int, upwards: bool) -> Column:
    """Place ``folds`` in rows and lanes; ``stack`` then gives them their heights."""
    patches = [Patch(fold) for fold in folds]
    home = {region["name"]: i for i, fold in enumerate(folds) for region in fold.regions}
    edges = {
        (home[earlier], i)
        for i, fold in enumerate(folds)
        for region in fold.regions
        for earlier in region["after"]
        if home.get(earlier, i) < i
    }
    layout = layered(len(folds), edges, max_width)
    lanes = max(map(len, layout.rows))
    for index, lane in layout.lanes.items():
        patches[index].x = round(x + (lane + (lanes - 1) / 2) * _LANE)
    rows = [[patches[index] for index in row] for row in layout.rows]
    pairs = [(patches[first], patches[then]) for first, then in layout.edges]
    return Column(name, upwards, x, lanes * _LANE, rows[::-1] if upwards else rows, pairs)


def partners(forward: Column, backward: Column) -> dict[Patch, Patch]:
    """For each backward patch, the forward patch that most of its regions belong to."""
    home = {region["name"]: patch for patch in forward.patches for region in patch.fold.regions}
    found = {}
    for patch in backward.patches:
        named = [home[n] for region in patch.fold.regions for n in region["forward"] if n in home]
        if named:
            found[patch] = max(dict.fromkeys(named), key=named.count)
    return found


def stack(forward: Column, backward: Column | None, top: float) -> float:
    """Give every patch its height, with partners level where order allows. Return the bottom."""
    left, right = forward.rows, backward.rows if backward else []
    paired = partners(forward, backward) if backward else {}
    row_of = {patch: index for index, row in enumerate(left) for patch in row}
    levels = [
        (index, min(wanted))
        for index, row in enumerate(right)
        if (wanted := [row_of[paired[patch]] for patch in row if patch in paired])
    ]
    done_left = done_right = 0
    for index, level in _longest_rise(levels):
        top = max(_fill(left[done_left:level], top), _fill(right[done_right:index], top))
        top = _fill([left[level] + right[index]], top)
        done_left, done_right = level + 1, index + 1
    return max(_fill(left[done_left:], top), _fill(right[done_right:], top))


def _longest_rise(pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The most pairs whose second numbers rise, which are those that can all stand level."""
    chains: list[list[tuple[int, int]]] = []
    for pair in pairs:
        length = bisect.bisect_left(chains, pair[1], key=lambda chain: chain[-1][1])
        chains[length : length + 1] = [[*(chains[length - 1] if length else []), pair]]
    return chains[-1] if chains else []


def _fill(rows: Sequence[Sequence[Patch]], top: float) -> float:
    for row in rows:
        height = max(patch.height for patch in row)
        for patch in row:
            patch.y = top + (height - patch.height) // 2
        top += height + GAP
    return top
