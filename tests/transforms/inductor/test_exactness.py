"""Compiled code reads inputs before it writes to them, and keeps the casts that the model makes."""

import random

import pytest
import torch
from torch.testing import assert_close

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def rotate_by_foreach(a, b):
    torch._foreach_copy_([a, b], [b.clone(), a.clone()])


def average_by_foreach(a, b):
    torch._foreach_add_([a, b], [b.flip(0), a.flip(1)])
    torch._foreach_mul_([a, b], 0.5)


def keep_the_old_value(a, b):
    old = a * 1
    a.add_(b)
    return old


WRITES = {
    "swap": swap,
    "shift down": lambda a, b: a[1:].copy_(a[:-1].clone()).sum(),
    "shift left": lambda a, b: a[:, :-1].copy_(a[:, 1:].clone()).sum(),
    "roll": lambda a, b: a.copy_(a.roll(1, 0)).sum(),
    "flip": lambda a, b: a.copy_(a.flip(1)).sum(),
    "transpose": lambda a, b: a.copy_(a.t().contiguous()).sum(),
    "add the transpose": lambda a, b: a.add_(a.t().clone()).sum(),
    "subtract a row": lambda a, b: a.sub_(a[0].clone()).sum(),
    "permute rows": lambda a, b: a.index_copy_(0, b[0].argsort(), a.clone()).sum(),
    "scatter itself": lambda a, b: a.scatter_(1, b.argsort(1), a.clone()).sum(),
    "put itself": lambda a, b: a.index_put_((b[0].argsort(),), a.clone()).sum(),
    "put a result into itself": lambda a, b: (a + b).index_put((b[0].argsort(),), (a + b) * 1),
    "put a copy into its original": lambda a, b: (h := a + b).index_put_(
        (b[0].argsort(),), h.clone()
    ),
    "scatter, then subtract a row": lambda a, b: (
        a.index_fill_(1, b[0].argmax(), 1).sub_(a[0] * 1).sum()
    ),
    "product": lambda a, b: a.copy_(a @ b).sum(),
    "rotate by foreach": rotate_by_foreach,
    "average by foreach": average_by_foreach,
    "keep the old value": keep_the_old_value,
}


def assert_writes_as_eager(function, count, device):
    fast = tq.compile(function, [tq.Inductor(), tq.CUDAGraphRunner()], fullgraph=True)
    for _ in range(3):
        ours = [torch.randn(20, 20, device=device) for _ in range(count)]
        theirs = [each.clone() for each in ours]
        assert_close((fast(*ours), ours), (function(*theirs), theirs), rtol=1e-4, atol=1e-3)
    assert {region.compiler for region in fast.regions.values()} == {"Inductor"}


def test_a_write_does_not_reach_what_was_read_before_it(device):
    def all_of_them(*tensors):
        return [write(*tensors[2 * i : 2 * i + 2]) for i, write in enumerate(WRITES.values())]

    assert_writes_as_eager(all_of_them, 2 * len(WRITES), device)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITES)
def test_each_write_alone(name, device):
    assert_writes_as_eager(WRITES[name], 2, device)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 30))]
)
def test_generated_sequences_of_writes(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(list(WRITES.values())), *rng.sample(range(3), 2)) for _ in range(3)]

    def function(*tensors):
        return [write(tensors[a], tensors[b]) for write, a, b in steps]

    assert_writes_as_eager(function, 3, "cpu")


def test_an_explicit_cast_rounds(device):
    def residuals(x, wide):
        stored = torch.empty_like(x, dtype=torch.float16).copy_(x)
        rounded = x.half(), x.bfloat16(), x.half().t(), stored
        return [x - each.float() for each in rounded], wide - wide.float().double()

    x = torch.tensor([2049.0, 1000.3, 1e5], device=device)
    fast = tq.compile(residuals, [tq.Inductor()])
    assert_close(fast(x, x.double() / 3), residuals(x, x.double() / 3), rtol=0, atol=0)
    assert fast.regions["g0.inf.r0"].compiler == "Inductor"


def test_zeros_without_memory_do_not_reach_a_kernel():
    w = torch.randn(4, requires_grad=True)
    fast = tq.compile(lambda w: (w.tanh().sgn() + w).sum(), [tq.SplitAt("sgn"), tq.Inductor()])
    assert_close(torch.autograd.grad(fast(w), w)[0], torch.ones(4))


@pytest.mark.parametrize("sample", [torch.poisson, torch._standard_gamma, torch.normal])
def test_a_sampler_takes_transposed_parameters(sample):
    def function(x):
        return (sample(x, x.abs()) if sample is torch.normal else sample(x.abs())) * 2

    x, results = torch.randn(4, 8).T, []
    for run in function, tq.compile(function, [tq.Inductor()]):
        torch.manual_seed(0)
        results.append(run(x))
    assert_close(*results)
