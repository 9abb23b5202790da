"""A dropout that is off gives its input itself, so a write to either is seen in both."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchquilt as tq


def result_written(x, h):
    return F.dropout(h, 0.5, training=False).add_(x) * h


def input_written(x, h):
    kept = torch.dropout(h, 0.0, True)
    return h.mul_(2) + kept


def twice_and_through_a_view(x, h):
    F.dropout(F.dropout(h, 0.0)[1:], 0.0)[0].mul_(2)
    return h


def argument_written(x, h):
    return F.dropout(x, 0.0).add_(1) + h


def argument_returned(x, h):
    return F.dropout(x, 0.0)


class Block(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.layer, self.rest = nn.Linear(4, 4), rest

    def forward(self, x):
        return self.rest(x, self.layer(x.sin() * 2))


class Stack(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.blocks = nn.ModuleList(Block(rest) for _ in range(3))

    def forward(self, x):
        x = x * 1
        for block in self.blocks:
            x = block(x).add_(1) + x
        return x


@pytest.mark.parametrize("kind", [Block, Stack])
@pytest.mark.parametrize(
    ("rest", "mode"),
    [
        (result_written, torch.enable_grad),
        (result_written, torch.inference_mode),
        (input_written, torch.no_grad),
        (twice_and_through_a_view, torch.no_grad),
        (argument_written, torch.no_grad),
        (argument_returned, torch.no_grad),
    ],
)
def test_a_write_shows_on_both_sides(kind, rest, mode):
    def seen(model, run):
        x = torch.arange(12.0).view(3, 4).double()
        with mode():
            out = run(x).mul_(2)
        if out.requires_grad:
            out.sum().backward()
        return out, x, [each.grad for each in model.parameters()]

    model = kind(rest).double()
    twin = copy.deepcopy(model)
    fast = tq.compile(twin, [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    for _ in range(3):
        assert_close(seen(twin, fast), seen(model, model))
    assert fast.stats.traces == 1
