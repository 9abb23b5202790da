"""The pass that compiles regions with Inductor."""

from dataclasses import dataclass

from torchquilt.regions.program import Program
from torchquilt.transforms.transform import Stage, Transform


@dataclass(frozen=True)
class Inductor(Transform):
    stage = Stage.COMPILE

    def apply(self, program: Program) -> Program:
        return program
