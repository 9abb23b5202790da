"""A rewrite that puts the kernel in, and a partition pass that cuts around its callers."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import torchquilt as tq
from quilt_swiglu.kernel import swiglu, swiglu_backward


@dataclass(frozen=True)
class FuseSwiGLU(tq.PatternTransform):
    """Replaces ``silu(gate) * up`` where the tensors have at least ``min_size`` elements."""

    stage = tq.Stage.REWRITE
    min_size: int = 0

    def _fits(self, gate, up):
        return gate.numel() >= self.min_size and all(
            torch.is_tensor(x) and x.is_cpu and x.dtype == torch.float32 and x.shape == gate.shape
            for x in (gate, up)
        )

    def apply(self, program: tq.Program) -> tq.Program:
        fuse = tq.ReplacePattern(lambda gate, up: F.silu(gate) * up, swiglu, where=self._fits)
        self.report(program, *fuse.rewrite(program))
        return program


@dataclass(frozen=True)
class SplitGatedMLPs(tq.Transform):
    """Makes each module that calls the kernel a region, whatever its class is."""

    stage = tq.Stage.PARTITION
    requires = (FuseSwiGLU,)

    def apply(self, program: tq.Program) -> tq.Program:
        calls = tq.find_nodes(program, swiglu, swiglu_backward)
        owners = {tq.modules_of(node)[-1] for node in calls if tq.modules_of(node)}

        def owner(node):
            return next((call for call in tq.modules_of(node) if call in owners), None)

        tq.partition(program, owner, "around a gated MLP")
        return program
