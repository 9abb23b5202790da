"""The pass that stops at the first region to make a NaN."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt.errors import QuiltError
from torchquilt.regions.effects import memory_of
from torchquilt.regions.port import Port
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.regions.source import source_of
from torchquilt.transforms.toolkit.callables import wrap_steps
from torchquilt.transforms.toolkit.spelling import node_name
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True, repr=False)
class CheckNaN(Transform):
    """Raises a ``QuiltError`` that names the first region, forward or backward, to give a NaN.

    With ``inf=True`` an infinity counts too. Listed before the runner, it checks each region and
    keeps them out of captures. Listed after it, it checks each capture as a whole.
    """

    stage = Stage.WRAP
    inf: bool = False

    def apply(self, program: Program) -> Program:
        wrap_steps(program, self._checked)
        return program

    def _checked(self, region: Region, inner: RegionCallable) -> RegionCallable:
        region.data["no_capture"] = "CheckNaN reads its results on every call"
        written = [i for i, port in enumerate(region.inputs) if port.mutated]
        filled = [i for i, port in enumerate(region.outputs) if _is_filled(port)]

        def run(*args: Any) -> Sequence[Any]:
            results = inner(*args)
            made = [(region.outputs[i], results[i]) for i in filled]
            if bad := self._first_bad([*made, *((region.inputs[i], args[i]) for i in written)]):
                given = zip(region.inputs, args, strict=True)
                cause = self._first_bad(each for each in given if not each[0].mutated)
                line = bad.node and source_of(bad.node)
                raise QuiltError(
                    f"{region.name} gave a NaN{' or an infinity' * self.inf} in '{bad.name}'"
                    + (f" ({line}). " if line else ". ")
                    + (f"Its input '{cause.name}' had one already." if cause else _FINER)
                )
            return results

        return run

    def _first_bad(self, values: Iterable[tuple[Port, Any]]) -> Port | None:
        for port, value in values:
            inexact = torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())
            if inexact and (~value.isfinite() if self.inf else value.isnan()).any():
                return port
        return None


_FINER = "Its inputs had none. To narrow it down, cut finer with SplitByModule or SplitAt."


def _is_filled(port: Port) -> bool:
    """Memory that was only allocated may hold anything."""
    return port.node is None or "empty" not in node_name(memory_of(port.node))
