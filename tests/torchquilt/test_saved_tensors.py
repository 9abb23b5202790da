"""A weight that eager's backward does not read may change between the forward and the backward."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq

#: Eager saves what these make of the weight, and not the weight.
USES = {
    "exp": lambda x, w: x * w.exp(),
    "sigmoid": lambda x, w: (w - x).sigmoid(),
    "tanh of a view": lambda x, w: x * w.flip(0)[None].tanh(),
    "sum": lambda x, w: (x + w).sin(),
    "cast": lambda x, w: (x.double() * w.double()).float(),
    "comparison": lambda x, w: torch.where(w > 0, x + w, -x),
    "softmax": lambda x, w: x * w.softmax(0),
    "two results": lambda x, w: x * w.view(2, 2).max(0).values.repeat(2),
}


class Block(nn.Module):
    def __init__(self, uses):
        super().__init__()
        self.linear, self.uses = nn.Linear(4, 4), uses
        self.scale = nn.Parameter(torch.randn(4))
        self.register_buffer("mean", torch.randn(4))

    def forward(self, x):
        first, second = self.uses
        return USES[second](USES[first](self.linear(x), self.scale), self.mean)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("depth", [1, 3], ids=["alone", "shared"])
def test_a_weight_is_changed_before_the_backward(use, depth):
    uses = use, random.Random(f"{use}{depth}").choice(list(USES))
    model = nn.Sequential(*(Block(uses) for _ in range(depth)))
    fast = tq.compile(copy.deepcopy(model), [tq.ShareRepeats(), tq.CUDAGraphRunner()])

    def step(run, blocks, seed):
        torch.manual_seed(seed)
        run.zero_grad()
        loss = run(torch.randn(16, 4)).square().sum()
        with torch.no_grad():
            for weight in (each for block in blocks for each in (block.scale, block.mean)):
                (weight.data if seed % 2 else weight).normal_()  # autograd cannot see the first
        loss.backward()
        return [each.grad for each in run.parameters()]

    for seed in range(4):
        assert_close(step(fast, fast.original, seed), step(model, model, seed))
    assert fast.stats.replays
