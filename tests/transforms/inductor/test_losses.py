"""A cross-entropy's gradient is eager's, with no second tensor as large as the logits."""

import itertools
import re

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchquilt as tq
from torchquilt._compat import inductor
from torchquilt.transforms.inductor.losses import with_fused_losses

BACKWARD = torch.ops.aten.nll_loss_backward.default


def test_every_option_gives_eagers_gradient():
    fused = with_fused_losses(inductor.decompositions())[BACKWARD]
    targets = [2, 0, 1], [0, 0, 0], [1], [], 2
    options = targets, (None, torch.rand(3)), (0, 1, 2), (-100, 0), (torch.float32, torch.bfloat16)
    for target, weight, reduction, ignored, dtype in itertools.product(*options):
        target = torch.tensor(target, dtype=torch.int64)
        given = torch.randn(*target.shape, 3).to(dtype), target
        given += (weight if weight is None else weight.to(dtype)), reduction, ignored
        loss, total = torch.ops.aten.nll_loss_forward(*given)
        given = torch.randn_like(loss), *given, total
        assert_close(fused(*given), BACKWARD(*given))


def test_it_is_fused_into_the_gradient_of_the_logits(device):
    logits = torch.randn(5, 37, device=device, requires_grad=True)
    labels = torch.tensor([3, -100, 36, 0, 3], device=device)
    fast = tq.compile(lambda logits: F.cross_entropy(logits, labels), ["Inductor"])
    losses = fast(logits), F.cross_entropy(logits, labels)
    assert_close(*[torch.autograd.grad(loss, logits) for loss in losses])
    assert len(re.findall(r"empty_strided\w*\(\(5, 37\)", fast.regions["g0.bwd.r0"].code)) == 1
