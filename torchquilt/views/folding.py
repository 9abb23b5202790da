"""Fold a graph's repeating regions into one: ``(attention, mlp) × 32``."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torchquilt.views.schema import RegionData
from torchquilt.views.wording import numbered

MAX_PERIOD = 64


@dataclass
class Fold:
    """Consecutive regions that repeat a pattern of ``period`` regions, perhaps only once."""

    regions: Sequence[RegionData]
    period: int

    @property
    def times(self) -> int:
        return len(self.regions) // self.period

    @property
    def slots(self) -> list[Sequence[RegionData]]:
        """For each place in the pattern, the regions that stand there."""
        return [self.regions[start :: self.period] for start in range(self.period)]


def names(slot: Sequence[RegionData]) -> str:
    """``g0.inf.r{1..32}``."""
    return numbered([region["name"] for region in slot])


def labels(slot: Sequence[RegionData]) -> str:
    """``model.layers.{0..31}``."""
    return numbered([region["label"] for region in slot], 1)


def folded(regions: Sequence[RegionData]) -> dict[str, list[Fold]]:
    """Each graph's regions as folds, in order. Only regions with equal code and state fold."""
    graphs: dict[str, list[RegionData]] = {}
    for region in regions:
        graphs.setdefault(region["graph"], []).append(region)
    return {name: _folds(members) for name, members in graphs.items()}


def _folds(regions: list[RegionData]) -> list[Fold]:
    keys = [(region["code"], region["state"], region["reason"]) for region in regions]
    folds, start = [], 0
    while start < len(regions):
        covers = {period: _covered(keys, start, period) for period in range(1, MAX_PERIOD + 1)}
        period = max(covers, key=covers.__getitem__)
        folds.append(Fold(regions[start : start + covers[period]], period))
        start += covers[period]
    return folds


def _covered(keys: Sequence[Hashable], start: int, period: int) -> int:
    """How many keys the pattern at ``start`` covers with whole repeats; 1 if there are none."""
    end = start + period
    while end < len(keys) and keys[end] == keys[end - period]:
        end += 1
    times = (end - start) // period
    return times * period if times > 1 else 1
