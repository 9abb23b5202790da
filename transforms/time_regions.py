"""The pass that times regions and names them in ``torch.profiler``."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt.regions.program import Program
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.transforms.toolkit.callables import wrap_steps
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True, repr=False)
class TimeRegions(Transform):
    """Shows each region in ``torch.profiler`` by name, and totals its time in ``region.data``.

    ``region.data["timing"]`` has ``calls``, ``seconds``, and the ``step`` that was timed. Listed
    before the runner, each region is a step and is not captured. Listed after it, each capture is
    a step, and its regions share one entry. With ``synchronize=False`` a GPU is not waited for,
    and the seconds are those of the launches.
    """

    stage = Stage.WRAP
    synchronize: bool = True

    def apply(self, program: Program) -> Program:
        wrap_steps(program, self._timed)
        return program

    def _timed(self, region: Region, inner: RegionCallable) -> RegionCallable:
        region.data["no_capture"] = "TimeRegions reads the clock on every call"
        timing: dict[str, Any] = {"step": region.name, "calls": 0, "seconds": 0.0}
        for each in (region, *region.parts):
            each.data["timing"] = timing
        devices = {port.device for port in (*region.inputs, *region.outputs)}
        gpus = [each for each in devices if each and each.type == "cuda" and self.synchronize]

        def now() -> float:
            for gpu in gpus:
                torch.cuda.synchronize(gpu)
            return time.perf_counter()

        def run(*args: Any) -> Sequence[Any]:
            with torch.profiler.record_function(region.name):
                start = now()
                results = inner(*args)
                timing["seconds"] += now() - start
            timing["calls"] += 1
            return results

        return run
