"""A forward and its backward draw eager's numbers, once each, and leave eager's random state."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchquilt as tq


@torch.library.custom_op("quilt_test::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand(4, device=gradient.device)


DRAWS = {
    "rand": lambda h: torch.rand(4, device=h.device),
    "randn_like": torch.randn_like,
    "randint_like": lambda h: torch.randint_like(h, 100),
    "uniform_": lambda h: torch.empty_like(h).uniform_(),
    "normal_": lambda h: h.new_empty(h.shape).normal_(),
    "exponential_": lambda h: torch.empty_like(h).exponential_(),
    "gumbel_softmax": F.gumbel_softmax,
    "rrelu": lambda h: F.rrelu(h - 5, training=True),
    "dropout": F.dropout,
    "custom op": lambda h: noise(h.detach()),
    "in the backward": lambda h: NoisyGradient.apply(h) * torch.rand(4, device=h.device),
    "checkpointed": lambda h: checkpoint(F.dropout, h, use_reentrant=False) * torch.rand_like(h),
}


def assert_trains_as_eager(function, weights, device, eager=None):
    fast = tq.compile(function, [tq.CUDAGraphRunner()], fullgraph=True)
    x = torch.randn(16, 4, device=device)

    def step(run, seed):
        torch.manual_seed(seed)
        out = run(x)
        return out, torch.autograd.grad(out.sum(), weights), torch.rand(2, device=device)

    for seed in range(3):
        torch.testing.assert_close(step(fast, seed), step(eager or function, seed))
    assert "g0.bwd.r0" in fast.regions
    return fast


@pytest.mark.parametrize("name", DRAWS)
def test_two_equal_draws_stay_two(name, device):
    linear, draw = nn.Linear(4, 4, device=device), DRAWS[name]

    def two_samples(x):
        h = linear(x)
        return torch.stack([h * draw(h), h * draw(h)])

    assert_trains_as_eager(two_samples, list(linear.parameters()), device)


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_a_memory_budget_never_draws_again(budget, device):
    layers = (each for _ in range(3) for each in (nn.Linear(4, 4), nn.Dropout(), nn.RReLU()))
    model = nn.Sequential(*layers).to(device)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_trains_as_eager(model, list(model.parameters()), device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_a_checkpoint_is_captured(reentrant, device):
    first, attend = nn.Linear(4, 8, device=device), F.scaled_dot_product_attention

    def block(h):
        return F.dropout(attend(*[F.dropout(h.tanh()).view(1, 1, 16, 8)] * 3, dropout_p=0.2)).sin()

    def model(x):
        return checkpoint(block, first(x), use_reentrant=reentrant)

    def plain(x):
        return block(first(x))

    fast = assert_trains_as_eager(model, list(first.parameters()), device, plain)
    assert list(fast.regions) == ["g0.fwd.r0", "g0.bwd.r0"]
    assert fast.stats.replays == 4
