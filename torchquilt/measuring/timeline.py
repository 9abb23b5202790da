"""Share the time of a call out among named rows, without making a GPU wait in between."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch


class Timeline:
    """At each moment one row has the time, or none has.

    On a GPU the moments are events on its stream, so a row gets the time that the GPU spends on
    its work or waiting for it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._now: Callable[[], Any] = self._event if device.type == "cuda" else time.perf_counter
        self._marks: list[tuple[str | None, Any]] = []

    def give(self, row: str | None) -> None:
        """Give ``row`` the time from now on."""
        self._marks.append((row, self._now()))

    def timed(self, row: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function``, with its time given to ``row``."""
        marks, now = self._marks, self._now

        def run(*args: Any) -> Any:
            outer = marks[-1][0] if marks else None
            marks.append((row, now()))
            result = function(*args)
            marks.append((outer, now()))
            return result

        return run

    def take(self) -> dict[str, float]:
        """The seconds of each row since the last time, in order of first appearance."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize(self.device)
        seconds: dict[str, float] = defaultdict(float)
        for (row, start), (_, end) in itertools.pairwise(self._marks):
            if row is not None:
                seconds[row] += start.elapsed_time(end) / 1000 if on_gpu else end - start
        self._marks.clear()
        return dict(seconds)

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event
