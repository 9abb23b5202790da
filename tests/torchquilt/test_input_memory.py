"""Where an input lies in its storage, and how it is laid out there, never changes a result."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchquilt as tq

READS = {
    "overlapping views": lambda a, b: a.mul_(2) + b,
    "as_strided with an offset": lambda a, b: a.as_strided((2,), (1,), 1) * 2,
    "as_strided of a view": lambda a, b: a[1:].as_strided((2,), (2,), 0) * 2,
    "a write through as_strided": lambda a, b: a.as_strided((2,), (2,)).add_(1).sum(),
}


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@pytest.mark.parametrize("name", READS)
def test_inputs_may_move_within_their_storage(name):
    def outcome(run, start):
        base = torch.arange(12.0)
        return run(base[start : start + 4], base[start + 2 : start + 6]), base

    function, file = READS[name], io.BytesIO()
    fast = tq.compile(function)
    outcome(fast, 0)
    fast.save(file)
    for run in fast, tq.load(file.getvalue()):
        for start in 0, 0, 4, 1, 0:
            assert_close(outcome(run, start), outcome(function, start))


def test_group_norm_takes_one_image_with_its_channels_last():
    def function(x, h):
        return F.group_norm(h.transpose(-1, -2).reshape(x.shape) + x, 4).sin()

    def outcome(run):
        out = run(x, h)
        return out, torch.autograd.grad(out.sum(), h)

    x, h = torch.randn(1, 16, 4, 4), torch.randn(1, 16, 16, requires_grad=True)
    fast = tq.compile(function, [tq.CUDAGraphRunner()])
    for _ in range(3):
        assert_close(outcome(fast), outcome(function))
    assert fast.stats.replays


@pytest.mark.parametrize(
    ("operands", "breaks"),
    [
        (lambda a, b: ([a, b], [b, a]), True),
        (lambda a, b: ([a, a], [b, b]), True),
        (lambda a, b: ([a[:2], b[:2]], [b[2:], a[1:3]]), True),
        (lambda a, b: ([b, a], b.sum()), False),
        (lambda a, b: ([a[:2], a[2:]], [b[:2], b[:2]]), False),
        (lambda a, b: ([a, b], [a, b]), False),
    ],
)
def test_a_foreach_op_goes_pair_by_pair(operands, breaks):
    def function(x, y):
        a, b = x + 1, y + 2
        torch._foreach_mul_(*operands(a, b))
        return a + 1, b + 1

    fast, given = tq.compile(function, []), torch.randn(2, 4).unbind()
    assert_close(fast(*given), function(*given))
    assert ("_foreach_ op reads" in str(fast.explain())) == breaks
