"""The pass that captures regions and replays them."""

from dataclasses import dataclass

from torchquilt.regions.program import Program
from torchquilt.transforms.transform import Stage, Transform


@dataclass(frozen=True)
class CUDAGraphRunner(Transform):
    stage = Stage.WRAP

    def apply(self, program: Program) -> Program:
        return program
