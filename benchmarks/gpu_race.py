"""One workload of the GPU command, in a process that compiles at once and is timed in its turn."""

import dataclasses
import multiprocessing
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks import measure
from benchmarks.measure import Case
from benchmarks.timing import Timing, interleave
from benchmarks.workloads import Step


def _race(case: Case, names: list[str], small: bool, parent: Connection) -> None:
    workload = case.build(wide=not small)
    if small and workload.kind == "generate":
        workload.inputs.update(max_new_tokens=4, min_new_tokens=4)

    def in_turn(steps: Mapping[str, Step]) -> dict[str, Timing]:
        torch.cuda.empty_cache()
        parent.send("compiled")
        parent.recv()
        return interleave(steps, case.device, **({"seconds": 0, "rounds": 2} if small else {}))

    parent.send({**measure.contest(workload, names, in_turn), "cpu_seconds": time.process_time()})


class Race:
    """The parent's side. Each deadline is a ``time.monotonic()``."""

    def __init__(self, case: Case, names: list[str], small: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.case, (self._pipe, self._theirs) = case, context.Pipe()
        self._process = context.Process(target=_race, args=(case, names, small, self._theirs))
        self._error: str | None = None

    def compile(self, deadline: float) -> None:
        """Start the process, and wait until every contestant is warmed up and judged."""
        self._process.start()
        self._theirs.close()
        self._receive(deadline)

    def result(self, deadline: float) -> dict[str, Any]:
        """Have it take the timings, which need the device to themselves."""
        if self._error is None and self._process.is_alive():
            self._pipe.send("go")
        found = self._receive(deadline) or {"contestants": {}, "error": self._error}
        self.stop()
        return {"case": dataclasses.asdict(self.case), **found}

    def stop(self) -> None:
        """End the process, if it runs."""
        if self._process.is_alive():
            self._process.kill()
            self._process.join()

    def _receive(self, deadline: float) -> Any:
        try:
            if self._error is None and self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            self._error = self._error or "it was stopped at the time limit"
        except EOFError:
            self._error = "its process ended early; the traceback is in the output"
        self.stop()
        return None
