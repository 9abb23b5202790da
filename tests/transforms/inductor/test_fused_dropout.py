"""Dropout is eager's by default, and fused on request."""

import torch
from torch.nn.functional import dropout
from torch.testing import assert_close

import torchquilt as tq


def test_fused_dropout_follows_the_seed_and_its_backward_uses_its_mask(device):
    inductor = tq.Inductor(options={"fallback_random": False})
    fast = tq.compile(lambda x: dropout(x * 2, 0.25), [inductor, tq.CUDAGraphRunner()])
    results = []
    for seed in (1, 2, 3, 1):
        torch.manual_seed(seed)
        x = torch.ones(4096, device=device, requires_grad=True)
        (out := fast(x)).sum().backward()
        assert_close(x.grad, out)
        assert 0.2 < (out == 0).float().mean() < 0.3
        results.append(out.detach())
    assert torch.equal(results[0], results[3]) and not torch.equal(results[1], results[2])
    assert fast.stats.replays and not fast.stats.fallbacks
    assert "native_dropout.default(" not in fast.regions["g0.fwd.r0"].code
