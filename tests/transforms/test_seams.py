"""On CUDA, work leaves the repeated blocks, and the result stays eager's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import dropout, layer_norm
from torch.testing import assert_close

import torchquilt as tq
from tests import models

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")]

HEADS = [
    lambda block, x: x,
    lambda block, x: layer_norm(x, [8], 1 + block.scale),
    lambda block, x: x * x.square().mean(-1, keepdim=True).rsqrt(),
    lambda block, x: dropout(x, 0.5),
]
#: What a block makes of the argument that all are given. Only some of these are equal in all.
MASKS = [
    lambda block, mask: mask,
    lambda block, mask: torch.where(mask > 0, mask, -1.0),
    lambda block, mask: mask * block.scale,
    lambda block, mask: mask + torch.rand_like(mask),
    lambda block, mask: dropout(mask, 0.5),
    lambda block, mask: mask.mul_(0.5) + 1,
]
TAILS = [
    lambda block, x, y: y,
    lambda block, x, y: x + dropout(y, 0.5),
    lambda block, x, y: (x + y).tanh().t().t(),
    lambda block, x, y: y + block.total.add_(y.detach().mean(0)),
]


class Block(nn.Module):
    def __init__(self, head, mask, tail):
        super().__init__()
        self.head, self.mask, self.tail, self.linear = head, mask, tail, nn.Linear(8, 8)
        self.register_buffer("scale", torch.rand(8))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, mask):
        mixer = self.mask(self, mask)
        return self.tail(self, x, self.linear(self.head(self, x)) @ mixer), mixer


class Stack(nn.Module):
    def __init__(self, parts, returns_masks):
        super().__init__()
        self.blocks = nn.ModuleList(Block(*parts) for _ in range(4))
        self.returns_masks = returns_masks

    def forward(self, x, mask):
        masks = []
        for block in self.blocks:
            x, mixer = block(x, mask)
            masks.append(mixer)
        return x, masks if self.returns_masks else []


@settings(max_examples=20)
@given(st.tuples(*map(st.sampled_from, (HEADS, MASKS, TAILS))), st.booleans(), st.booleans())
def test_whatever_moves_the_results_are_eagers(parts, returns_masks, dynamic):
    results = []
    for passes in ([tq.ShareRepeats()], None):
        torch.manual_seed(0)
        model = Stack(parts, returns_masks).cuda()
        x, mask = torch.randn(3, 8, device="cuda"), torch.randn(8, 8, device="cuda") / 3
        run = tq.compile(model, passes, dynamic=dynamic) if passes else model
        out, masks = run(x, mask)
        out.sum().backward()
        grads = [each.grad for each in model.parameters()]
        separate = len({each.data_ptr() for each in masks})
        results.append((out, masks, separate, mask, grads, model.state_dict()))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def ops_in_blocks(fast):
    regions = (region for region in fast.regions.values() if "block" in region.data)
    return [[node.name.rstrip("_0123456789") for node in region.nodes] for region in regions]


@torch.no_grad()
def test_blocks_lose_their_first_norm_their_last_add_and_their_mask_unless_they_are_named():
    model, inputs = models.gpt2()
    model, tokens = model.eval().cuda(), inputs()["input_ids"].cuda()
    for share, wanted in ((tq.ShareRepeats(), (1, 0)), (tq.ShareRepeats("GPT2Block"), (2, 1))):
        fast = tq.compile(model, [share])
        assert_close(fast(tokens, use_cache=False).logits, model(tokens, use_cache=False).logits)
        found = [
            (ops.count("native_layer_norm"), ops.count("where")) for ops in ops_in_blocks(fast)
        ]
        assert found == [wanted] * 3


@torch.no_grad()
def test_the_number_of_distinct_regions_does_not_grow_with_depth():
    def distinct(layers):
        model, inputs = models.llama(layers)
        fast = tq.compile(model.cuda(), [tq.ShareRepeats()])
        fast(inputs()["input_ids"].cuda(), use_cache=False)
        blocks = {r.fingerprint for r in fast.regions.values() if "block" in r.data}
        return len(blocks), len({region.fingerprint for region in fast.regions.values()})

    assert distinct(3) == distinct(6) == (1, 4)
