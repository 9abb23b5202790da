"""A block's compiler starts before its program exists, on a guess that changes no result."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from torchquilt.front import backend
from torchquilt.front.blocks import early
from torchquilt.transforms.inductor import batch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).sin()


class Picky(tq.CUDAGraphRunner):
    def can_capture(self, node):
        return node.target is not torch.ops.aten.sin.default and super().can_capture(node)


@pytest.fixture
def lowered(monkeypatch):
    """The names of the regions that Inductor is given."""
    names, lower = [], batch.lower
    monkeypatch.setenv("TORCHQUILT_CACHE_MB", "0")
    monkeypatch.setattr(batch, "lower", lambda r, given: names.append(r.name) or lower(r, given))
    return names


def test_the_forward_and_the_backward_are_each_lowered_once_and_early(lowered):
    model, x = nn.Sequential(*(Block() for _ in range(3))), torch.randn(2, 4, requires_grad=True)
    fast, wanted = tq.compile(model), [x, *model.parameters()]
    out = fast(x)
    assert lowered == ["a block"] * 2
    got, expected = (torch.autograd.grad(each, wanted, x.detach()) for each in (out, model(x)))
    assert_close(got, expected)
    assert len(lowered) == fast.stats.compiled_regions == 2
    assert all(region.compiler == "Inductor" for region in fast.regions.values())


@torch.no_grad()
def test_a_block_that_is_cut_otherwise_does_not_take_the_guessed_code(lowered):
    model, x = nn.Sequential(*(Block() for _ in range(3))), torch.randn(2, 4)
    fast = tq.compile(model, [tq.ShareRepeats(), tq.Inductor(), Picky()])
    assert_close(fast(x), model(x))
    assert lowered[0] == "a block"
    assert len(lowered) - 1 == fast.stats.compiled_regions > 1


@torch.no_grad()
@pytest.mark.parametrize("fails", [False, True])
def test_a_block_of_inference_is_started_while_dynamo_traces_the_rest(lowered, monkeypatch, fails):
    before, lower_blocks = [], backend.lower_blocks
    monkeypatch.setattr(
        backend, "lower_blocks", lambda traced: before.extend(lowered) or lower_blocks(traced)
    )
    if fails:
        monkeypatch.setattr(early, "differentiate", lambda block: 1 / 0)
    model, x = nn.Sequential(*(Block() for _ in range(3))), torch.randn(2, 4)
    fast = tq.compile(model)
    assert_close(fast(x), model(x))
    assert before == ["a block"] * (not fails)
    assert lowered == ["a block"] and fast.stats.compiled_regions == 1
