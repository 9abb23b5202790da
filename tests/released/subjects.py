"""What a release saves and today's code opens. Both import this, so it uses only 0.1.0's API."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import torchquilt as tq


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        normal = self.norm(x)
        return x + self.down(F.gelu(self.gate(normal)) * self.up(normal))


class Stack(nn.Module):
    def __init__(self, blocks=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Broken(Stack):
    def forward(self, x):
        x = self.blocks[0](x)
        torch._dynamo.graph_break()
        return self.blocks[1](x).tanh()


class Wasteful(Block):
    """Has work for each of the passes that tidy a graph."""

    def forward(self, x):
        return super().forward(x) + x.sin() * x.sin() + torch.arange(8.0).cos()


class Stateful(nn.Module):
    """Writes to buffers, draws random numbers, and ties two weights."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(F.dropout(self.norm(self.first(x)), 0.5, self.training))


def writes_and_views(x):
    x.mul_(2)
    return x[1:], {"sum": x.sum(-1)}


def gelu_by_erf(x):
    return x * 0.5 * (1 + torch.erf(x * 0.5**0.5))


def _numpy_gelu(x):
    return torch.from_numpy(np.array(gelu_by_erf(x).numpy()))


def _gelu_backward(gradient, x):
    return torch.ops.aten.gelu_backward(gradient, x)


def _like(x):
    return x


KERNEL = tq.Kernel(_numpy_gelu, like=_like, backward=_gelu_backward)


@tq.transform(tq.Stage.PARTITION)
def tag(program, owner="nobody"):
    for region in program.regions.values():
        region.data["owner"] = owner
    return program


@dataclasses.dataclass(frozen=True)
class Count(tq.Transform):
    stage = tq.Stage.PARTITION
    key: str = "nodes"

    def apply(self, program):
        for region in program.regions.values():
            region.data[self.key] = len(region.nodes)
        return program


def fx_pass(graph_module):
    return graph_module


@dataclasses.dataclass
class Case:
    """A model, its passes (None for the default ones), and the calls to make."""

    make: Callable
    transforms: list | None
    rows: tuple = (4,)
    training: bool = False
    dynamic: bool | None = None
    #: For a pass that changes the numbers, and so has no eager result to give.
    is_exact: bool = True

    def model(self):
        torch.manual_seed(0)
        model = self.make()
        return model.train(self.training) if isinstance(model, nn.Module) else model

    def run(self, model):
        """All that four calls of each size give: results, inputs, gradients and buffers."""
        torch.manual_seed(1)
        is_module, seen = isinstance(model, nn.Module), []
        for rows in self.rows * 4:
            x = torch.randn(rows, 8, requires_grad=self.training)
            with torch.set_grad_enabled(self.training):
                result = model(x)
            seen.append((result, x))
            if self.training:
                seen.append(torch.autograd.grad(result.sin().sum(), [x, *model.parameters()]))
        return seen, list(model.buffers()) if is_module else [], torch.get_rng_state()


def _with(*passes, make=Wasteful, after=(), **options):
    return Case(make, [*passes, tq.CUDAGraphRunner(), *after], **options)


CASES = {
    "default": Case(Stack, None),
    "backward": Case(Stack, None, training=True),
    "dynamic": Case(Block, None, rows=(4, 6), dynamic=True),
    "graph_break": _with(make=lambda: Broken(2), training=True),
    "dynamic_backward": _with(rows=(4, 6), dynamic=True, training=True),
    "two_signatures": _with(rows=(4, 6), dynamic=False),
    "state": _with(make=Stateful, training=True),
    "function": _with(make=lambda: writes_and_views),
    "transform_function": _with(tag(owner="me")),
    "transform_class": _with(Count("size")),
    "kernel": _with(tq.ReplacePattern(F.gelu, KERNEL), training=True),
    "Buckets": _with(tq.Buckets("x", sizes=[8]), rows=(3, 5)),
    "CUDAGraphRunner": Case(Block, [tq.CUDAGraphRunner(max_captures=4, copied=["x"])]),
    "CastRegions": _with(tq.CastRegions(), is_exact=False),
    "CheckNaN": _with(tq.SplitAt("gelu"), after=[tq.CheckNaN(inf=True)]),
    "FoldConstants": _with(tq.FoldConstants()),
    "FxPass": _with(tq.FxPass(fx_pass)),
    "Inductor": _with(tq.Inductor(min_saving=0), make=Block),
    "MergeLinears": _with(tq.MergeLinears()),
    "Pipeline": _with(tq.Pipeline([tq.SplitAt("gelu"), tag()])),
    "RemoveDeadCode": _with(tq.RemoveDeadCode()),
    "RemoveDuplicates": _with(tq.RemoveDuplicates()),
    "ReplacePattern": _with(tq.ReplacePattern(F.gelu, gelu_by_erf)),
    "ShareRepeats": _with(tq.ShareRepeats(Block), make=Stack, training=True),
    "SplitAt": _with(tq.SplitAt(F.gelu, torch.ops.aten.sin.default)),
    "SplitByModule": _with(tq.SplitByModule(nn.LayerNorm, "down")),
    "TimeRegions": _with(tq.SplitAt("gelu"), after=[tq.TimeRegions()]),
}
