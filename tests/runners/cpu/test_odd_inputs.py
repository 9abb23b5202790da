"""No size or layout crashes a native kernel: it gives torch's result, or torch's error."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.runners.cpu.test_native_kernels import AsCompiledCode, flash, prefer
from torchquilt.runners.cpu.library import library

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


@pytest.fixture(autouse=True)
def _all_ours(monkeypatch):
    if library.load() is None:
        pytest.skip("needs a C compiler")
    prefer(monkeypatch)


def odd(rng, *shape):
    """Values or zeros, with dimensions in any order, repeated or spaced out, and NaN between."""
    order = rng.choice([range(len(shape)), rng.sample(range(len(shape)), len(shape))])
    strides, step = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for dim in reversed(order):
        if rng.random() < 0.9:
            strides[dim], step = step, step * max(shape[dim], 1) + rng.choice([0, 0, 3])
    own = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    tensor = torch.full((step + 2,), torch.nan).as_strided(own, strides, 1)
    return (tensor.normal_() if rng.random() < 0.9 else tensor.zero_()).expand(shape)


def assert_as_torch(function, *args):
    try:
        want = function(*[arg.double().contiguous() for arg in args])
    except RuntimeError:
        with pytest.raises(RuntimeError), AsCompiledCode():
            function(*args)
        return
    with AsCompiledCode():
        got = function(*args)
    torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_products(seed):
    rng = random.Random(seed)
    for _ in range(300):
        batch, m, n, k = (rng.choice([0, 1, 1, 2, 3, 15, 17, 49]) for _ in range(4))
        inner = k if rng.random() < 0.95 else k + 1
        bias = odd(rng, *rng.choice([(), (1,), (n,), (m, 1), (m, n), (n + 2,)]))
        assert_as_torch(torch.addmm, bias, odd(rng, m, k), odd(rng, inner, n))
        assert_as_torch(torch.bmm, odd(rng, batch, m, k), odd(rng, batch, inner, n))


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(seed):
    rng = random.Random(seed)
    for _ in range(200):
        queries, keys, width = (rng.choice([1, 1, 2, 15, 17, 49, 97]) for _ in range(3))
        batch, shared, causal = rng.choice([1, 2]), rng.choice([1, 2]), rng.random() < 0.5
        given = [odd(rng, batch, 2, queries, width)]
        given += [odd(rng, batch, shared, keys, width) for _ in range(2)]
        if any(each.stride(-1) != 1 for each in (*given, torch.empty_like(given[0]))):
            continue  # torch's own kernel is wrong for these
        masks = [] if causal else [odd(rng, *rng.choice([(queries, keys), (batch, 1, 1, keys)]))]

        def attend(q, k, v, mask=None, causal=causal):
            return flash(q, k, v, is_causal=causal, attn_mask=mask)[0]

        assert_as_torch(attend, *given, *masks)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions(seed):
    def channels_last(count, channels, height, width):
        return torch.randn(count, height, width, channels).permute(0, 3, 1, 2)

    rng = random.Random(seed)
    narrow = channels_last(3, 65, 11, 1), channels_last(15, 65, 4, 1)
    assert_as_torch(lambda *args: F.conv2d(*args, stride=2, padding=1, dilation=2), *narrow)
    for _ in range(200):
        channels, filters = rng.choice([1, 3, 17, 65]), rng.choice([1, 15, 33])
        size = [rng.choice([0, 1, 1, 2, 3, 11]) for _ in range(2)]
        image = channels_last(rng.choice([0, 1, 3, 3]), channels, *size)
        weight = channels_last(filters, channels, rng.randint(1, 4), rng.randint(1, 4))
        steps = {"stride": (1, 3), "padding": (0, 4), "dilation": (1, 3)}
        options = {name: (rng.randint(*ends), rng.randint(*ends)) for name, ends in steps.items()}
        args = [image if rng.random() < 0.8 else odd(rng, *image.shape), weight, odd(rng, filters)]
        assert_as_torch(lambda *args, o=options: F.conv2d(*args, **o), *args[: rng.choice([2, 3])])
