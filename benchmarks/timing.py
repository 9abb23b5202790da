"""Time contestants in turns, so that a machine's drift falls on all of them alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch


@dataclass
class Timing:
    """One contestant's seconds per call: a list for each round."""

    rounds: list[list[float]] = field(default_factory=list)

    @property
    def samples(self) -> list[float]:
        """Every call, shortest first."""
        return sorted(sample for turn in self.rounds for sample in turn)

    @property
    def median(self) -> float:
        """The median call."""
        return statistics.median(self.samples)

    @property
    def p99(self) -> float:
        """The 99th percentile, which is the slowest call if there were 100 or fewer."""
        samples = self.samples
        return samples[len(samples) * 99 // 100]


@dataclass(frozen=True)
class Ratio:
    """A ratio of medians, with the quartiles of the same ratio taken round by round."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}× ({self.low:.2f} to {self.high:.2f})"


def speedup(ours: Timing, over: Timing) -> Ratio:
    """How many times faster ``ours`` is than ``over``. Both come from one ``interleave``."""
    pairs = zip(ours.rounds, over.rounds, strict=True)
    ratios = [statistics.median(theirs) / statistics.median(mine) for mine, theirs in pairs]
    low, _, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return Ratio(over.median / ours.median, low, high)


def timed(step: Callable[[], object], device: str | torch.device = "cpu") -> float:
    """The seconds that one call takes, until ``device`` has finished its work."""
    waits = torch.device(device).type != "cpu"
    if waits:
        torch.accelerator.synchronize()
    start = time.perf_counter()
    step()
    if waits:
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def interleave(
    steps: Mapping[str, Callable[[], object]],
    device: str | torch.device = "cpu",
    *,
    seconds: float = 1.0,
    rounds: int = 10,
) -> dict[str, Timing]:
    """Time warmed-up ``steps`` for about ``seconds`` each, in ``rounds`` of shuffled turns.

    A turn times one call at least. Short calls get an untimed one first, which refills the
    processor's caches after the previous contestant.
    """
    timings = {name: Timing() for name in steps}
    order, shuffler, turn = list(steps), random.Random(0), seconds / rounds
    for _ in range(max(rounds, 2)):
        shuffler.shuffle(order)
        for name in order:
            first = timed(steps[name], device)
            samples = [first] if first > turn else []
            end = time.perf_counter() + turn - first
            while not samples or time.perf_counter() < end:
                samples.append(timed(steps[name], device))
            timings[name].rounds.append(samples)
    return timings
