import pytest
import torch

import torchquilt as tq
from tests import models

HOSTILE = ["<script>alert(1)</script>", "/x", 'a\n\x1b[31m\'"""&amp;', "</title><img src=x>"]


@pytest.fixture(scope="session")
def trained():
    """Four Llama layers, with forward and backward both replaying."""
    model, inputs = models.llama(4)
    fast = tq.compile(model, [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    for _ in range(4):
        fast(**inputs()).logits.sum().backward()
    assert fast.stats.replays
    return fast


class Named(torch.nn.Module):
    """Its modules' names are markup, paths and terminal codes."""

    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict()
        # add_module refuses a dot, but nothing stops a library from setting one.
        for name in [*HOSTILE, "../x"]:
            self.parts._modules[name] = torch.nn.Linear(4, 4)

    def forward(self, x):
        for part in self.parts.values():
            x = part(x).sin()
        return x


@pytest.fixture
def hostile():
    def build(**options):
        passes = [tq.SplitByModule(torch.nn.Linear), tq.CUDAGraphRunner()]
        fast = tq.compile(Named(), passes, **options)
        with torch.no_grad():
            for _ in range(3):
                fast(torch.randn(2, 4))
        assert fast.stats.replays and not fast.stats.fallbacks
        return fast

    return build
