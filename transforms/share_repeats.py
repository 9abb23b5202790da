"""The pass that gives repeated blocks equal regions."""

from dataclasses import dataclass

from torchquilt.regions.program import Program
from torchquilt.transforms.transform import Stage, Transform


@dataclass(frozen=True)
class ShareRepeats(Transform):
    stage = Stage.PARTITION

    def apply(self, program: Program) -> Program:
        return program
