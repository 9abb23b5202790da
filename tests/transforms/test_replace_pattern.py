"""Patterns match however ops are spelled, and never where the result would change."""

import json
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchquilt as tq
from tests.models import llama
from torchquilt import testing
from torchquilt.plugins.data import from_data, to_data

aten = torch.ops.aten


def matches(fast):
    programs = [*fast._scope.traced.values(), *fast._scope.blocks.values()]
    return sum(record.matches or 0 for program in programs for record in program.history)


def spellings(x):
    calls = (F.relu, torch.relu, torch.Tensor.relu, aten.relu, aten.relu.default, RELU)
    return [call(x) for call in calls] + [x.relu(), torch.relu(input=x)]


RELU = nn.ReLU()


@pytest.mark.parametrize(
    "pattern",
    [
        F.relu,
        torch.Tensor.relu,
        aten.relu.default,
        nn.ReLU,
        RELU,
        "relu",
        lambda x: x.relu(),
        partial(torch.relu),
    ],
)
def test_any_spelling_matches_every_other(pattern):
    x = torch.randn(5)
    fast = tq.compile(spellings, [tq.ReplacePattern(pattern, lambda x: x.tanh())])
    torch.testing.assert_close(fast(x), [x.tanh()] * 8)


def test_arguments_match_by_meaning_and_products_in_either_order():
    def model(x, y):
        return [
            F.softmax(x, dim=-1) * y,
            torch.mul(y, x.softmax(-1)),
            nn.functional.softmax(x, -1, _stacklevel=5).multiply(y),
            x.softmax(0) * y,
            x.softmax(-1) - y,
        ]

    x, y = torch.randn(3, 3), torch.randn(3, 3)
    swap = tq.ReplacePattern(lambda a, b: torch.softmax(a, -1) * b, lambda a, b: a - 2 * b)
    torch.testing.assert_close(tq.compile(model, [swap])(x, y), [x - 2 * y] * 3 + model(x, y)[3:])


def test_one_op_hands_its_arguments_to_the_replacement():
    def model(x, w, b):
        return F.linear(x, w, b), F.linear(x, weight=w), F.gelu(x), F.gelu(x, approximate="tanh")

    def linear(x, w, b):
        return x @ w.T + (0 if b is None else b)

    passes = [tq.ReplacePattern(F.linear, linear), tq.ReplacePattern(F.gelu, lambda x: F.gelu(x))]
    inputs = torch.randn(3, 3), torch.randn(3, 3, requires_grad=True), torch.randn(3)
    assert matches(testing.assert_matches_eager(model, inputs, passes, calls=1)) == 3


def shared(x):
    inner = x.sin()
    return inner.cos(), inner


def written(x):
    inner = x.sin()
    x.add_(1)
    return inner.cos()


def across_modes(x):
    with torch.no_grad():
        inner = x.sin()
    return inner.cos()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (shared, "is also used by"),
        (written, "stands inside it"),
        (across_modes, "stands inside it"),
        (lambda x: x.tan().cos(), r"test_replace_pattern.py:\d+\): it calls tan where .* sin"),
        (lambda x: x.cosh(), "No op is 'cos'; the nearest: cosh"),
    ],
)
def test_a_pattern_that_never_matched_is_reported_with_the_cause(model, cause):
    swap = tq.ReplacePattern(lambda x: x.sin().cos(), lambda x: x * 0)
    with pytest.warns(tq.QuiltWarning, match=f"never matched.*{cause}"):
        fast = testing.assert_matches_eager(model, torch.randn(3), [swap], calls=2)
    assert "never matched" in str(fast.explain())


def test_torch_compile_reports_it_too():
    backend = tq.backend([tq.ReplacePattern(lambda x: F.gelu(x), F.silu)])
    with pytest.warns(tq.QuiltWarning, match="approximate='tanh' where the pattern has"):
        torch.compile(lambda x: F.gelu(x, approximate="tanh"), backend=backend)(torch.randn(3))


def test_a_match_in_any_graph_of_a_call_is_enough():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x.relu()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*never matched")
        fast = tq.compile(broken, [tq.ReplacePattern("relu", torch.tanh), tq.SplitAt("tanh")])
        fast(torch.randn(3))
    assert (fast.stats.traces, matches(fast)) == (2, 1)


def test_an_op_that_writes_is_not_replaced_by_one_that_does_not():
    with pytest.warns(tq.QuiltWarning, match="calls relu_ where"):
        testing.assert_matches_eager(
            nn.ReLU(inplace=True), torch.randn(9), [tq.ReplacePattern(F.relu, torch.relu)]
        )


def test_a_replacement_that_returns_its_input_still_gives_a_tensor_of_its_own():
    def model(x):
        y = x * 1
        y.add_(1)
        return y, x * 1

    swap = tq.ReplacePattern(lambda x: x * 1, lambda x: x)
    assert matches(testing.assert_matches_eager(model, torch.randn(3), [swap])) == 2


def test_a_replacement_gets_the_strides_that_the_model_counts_on():
    def model(x):
        return x.t().relu().t().view(-1)

    swap = tq.ReplacePattern("relu", lambda x: x.contiguous().clamp(min=0))
    assert matches(testing.assert_matches_eager(model, torch.randn(2, 3), [swap], calls=1)) == 1


def test_where_chooses_and_matches_are_found_inside_checkpoints():
    def model(x):
        return checkpoint(lambda y: y.relu(), x, use_reentrant=False), x[:2].relu()

    x = torch.randn(5, requires_grad=True)
    swap = tq.ReplacePattern("relu", torch.tanh, where=lambda x: x.shape[0] > 2)
    torch.testing.assert_close(tq.compile(model, [swap])(x), (x.tanh(), x[:2].relu()))


class PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_replacement_keeps_a_backward_of_its_own():
    x = torch.randn(3, requires_grad=True)
    swap = tq.ReplacePattern(torch.round, lambda x: PassThrough.apply(x))
    tq.compile(lambda x: x.round() * 3, [swap])(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.full([3], 3.0))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, torch.relu, "Cannot read the pattern"),
        (lambda x: x, torch.relu, "must return one tensor"),
        (lambda x, y: x.relu(), torch.add, "does not use its parameter 'y'"),
        (F.relu, nn.PReLU(), "a tensor from outside the graph"),
        (F.relu, 3, "a function to replace it"),
        (F.relu, lambda x: x[:1], r"ReplacePattern .*\[1\].*\[3\].*test_replace_pattern.py"),
        (F.relu, lambda x: x.nope(), r"failed on g0 at test_replace_pattern.py:\d+.*nope"),
    ],
)
def test_a_bad_pattern_or_replacement_is_refused(pattern, replacement, message):
    with pytest.raises(tq.QuiltError, match=message):
        tq.compile(lambda x: x.relu().sum(), [tq.ReplacePattern(pattern, replacement)])(
            torch.ones(3)
        )


@torch.library.custom_op("quilt_tests::scaled_silu", mutates_args=())
def scaled_silu(x: torch.Tensor, rows: int, scale: float) -> torch.Tensor:
    assert rows == x.numel() // x.shape[-1]
    return F.silu(x) * scale


scaled_silu.register_fake(lambda x, rows, scale: torch.empty_like(x))
scaled_silu.register_autograd(
    lambda ctx, grad: (aten.silu_backward(grad, ctx.saved_tensors[0]) * ctx.scale, None, None),
    setup_context=lambda ctx, inputs, output: (
        ctx.save_for_backward(inputs[0]),
        setattr(ctx, "scale", inputs[2]),
    ),
)


def by_custom_op(x):
    return scaled_silu(x, x.shape[0] * x.shape[1], 1.0)


def outside_silu(x, shape, *, scale):
    flat = x.numpy().reshape(-1)
    return (scale * flat / (1 + np.exp(-flat))).reshape(shape)


def outside_silu_backward(gradient, x, shape, *, scale):
    sigmoid = 1 / (1 + np.exp(-x.numpy()))
    return gradient.numpy() * scale * sigmoid * (1 + x.numpy() * (1 - sigmoid))


def silu_like(x, shape, *, scale):
    return x.new_empty(shape)


SILU = tq.Kernel(outside_silu, like=silu_like, backward=outside_silu_backward)


def by_kernel(x):
    return SILU(x, x.shape, scale=1.0)


@pytest.mark.parametrize("replacement", [by_custom_op, by_kernel])
def test_a_kernel_is_shared_captured_and_differentiated(replacement):
    model, inputs = llama()
    swap = from_data(json.loads(json.dumps(to_data(tq.ReplacePattern(F.silu, replacement)))))
    fast = testing.assert_matches_eager(
        model, inputs, [swap, tq.ShareRepeats(), tq.CUDAGraphRunner()]
    )
    holders = [r for r in fast.regions.values() if "fwd" in r.name and "quilt_" in str(r.structure)]
    assert len(holders) == 3 > len({region.fingerprint for region in holders})
    assert fast.stats.replays > 0 == fast.stats.fallbacks


@pytest.mark.parametrize("replacement", [by_custom_op, by_kernel])
def test_a_kernel_takes_symbolic_sizes(replacement):
    passes = [tq.ReplacePattern(F.silu, replacement), tq.Inductor(), tq.CUDAGraphRunner()]
    fast = tq.compile(lambda x: F.silu(x.transpose(0, 1)) + 1, passes, dynamic=True)
    for rows in (5, 6, 5, 5, 5):
        x = torch.randn(rows, 3, 4)
        torch.testing.assert_close(fast(x), F.silu(x.transpose(0, 1)) + 1)
    assert (fast.stats.traces, matches(fast)) == (1, 1) and fast.stats.replays


def test_kernels_are_saved_and_run_in_another_process(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.GELU(), nn.Linear(4, 4))
    swaps = [tq.ReplacePattern(F.silu, by_custom_op), tq.ReplacePattern(F.gelu, by_kernel)]
    fast, x = tq.compile(model, [*swaps, tq.CUDAGraphRunner()]), torch.randn(2, 3, 4)
    with torch.no_grad():
        fast(x)
        torch.save((x, model[3](F.silu(F.silu(model[0](x))))), tmp_path / "expected.pt")
    fast.save(tmp_path / "model.quilt")
    code = """if True:
        import sys, torch, torchquilt as tq
        fast = tq.load(sys.argv[1] + "/model.quilt")
        x, y = torch.load(sys.argv[1] + "/expected.pt")
        with torch.no_grad():
            for _ in range(3):
                torch.testing.assert_close(fast(x), y)
        assert fast.stats.replays > 0 == fast.stats.traces
    """
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=root, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]


def rms_norm(x, weight, eps):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def numpy_rms_norm(x, weight, eps):
    x = x.numpy()
    return weight.numpy() * x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def test_code_that_reads_memory_becomes_a_kernel_and_refuses_a_gradient():
    model, inputs = llama(2)
    swap = tq.ReplacePattern(rms_norm, numpy_rms_norm)
    assert matches(testing.assert_matches_eager(model, inputs, [swap], gradients=False)) == 5
    logits = tq.compile(model, [swap])(**inputs()).logits
    with pytest.raises(tq.QuiltError, match="numpy_rms_norm has no backward"):
        logits.sum().backward()


def test_a_kernel_runs_eagerly_and_its_results_are_checked():
    x = torch.randn(2, 3)
    torch.testing.assert_close(by_kernel(x), F.silu(x))
    with pytest.raises(tq.QuiltError, match=r"returned torch.float32\[3\].*expects .*\[2, 3\]"):
        tq.Kernel(lambda x: x.numpy()[0], like=torch.relu)(x)
    assert tq.Kernel(lambda x: x, like=torch.relu)(x).data_ptr() != x.data_ptr()


@pytest.mark.parametrize("dim", [1, 2])
def test_a_dimension_is_counted_in_the_arguments_whatever_they_are_called(dim):
    def similarity(a, b):
        return F.cosine_similarity(a, b, dim=dim)

    def by_hand(a, b):
        return (F.normalize(a, dim=-1) * F.normalize(b, dim=-1)).sum(-1)

    swap = tq.ReplacePattern(lambda a, b: F.cosine_similarity(a, b, dim=-1), by_hand)
    fast, given = tq.compile(similarity, [swap]), torch.randn(2, 2, 3, 3)
    with warnings.catch_warnings(action="ignore", category=tq.QuiltWarning):
        torch.testing.assert_close(fast(*given), similarity(*given))
    assert matches(fast) == (dim == 2)
