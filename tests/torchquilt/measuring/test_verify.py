import pytest
import torch
import torch.nn.functional as F

import torchquilt as tq
from tests import models
from tests.torchquilt.measuring.subjects import Block, Net, line_of


def by_hand(x):
    return x / (1 + torch.exp(-x))


def rewriting(*functions):
    """A pass that puts each of ``functions`` in place of one layer's activation."""

    @tq.transform
    def swap(program):
        for node, function in zip(tq.find_nodes(program, F.silu), functions, strict=False):
            node.target, node.args, node.kwargs = function, node.args[:1], {}
        return program

    return swap


def test_a_right_stack_is_ok_forward_and_backward(device):
    passes = [tq.ReplacePattern(F.silu, by_hand), tq.ShareRepeats(), tq.CUDAGraphRunner()]
    result = tq.verify(tq.compile(Net().to(device), passes), torch.randn(2, 8, device=device))
    assert result.ok and 0 < result.error < 1e-5 and "same as eager" in repr(result)
    assert (result.transform, result.region, result.op, result.source) == (None,) * 4


def test_the_wrong_op_is_found_behind_a_rewrite_that_is_right(device):
    passes = [rewriting(by_hand, torch.relu, by_hand), tq.RemoveDeadCode()]
    passes += [tq.SplitByModule(Block), tq.CUDAGraphRunner()]
    result = tq.verify(tq.compile(Net().to(device), passes), torch.randn(2, 8, device=device))
    assert not result and (result.transform, result.op) == ("swap", "relu")
    assert (result.region, result.module) == ("g0.fwd.r1", "layers.1")
    assert result.source == line_of(Block.forward, "F.silu")
    assert "F.silu(hidden)" in result._repr_html_()


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_a_wrong_activation_in_a_llama_is_not_blamed_on_its_head(dtype):
    model, inputs = models.llama(2, initializer_range=0.3)
    fast = tq.compile(model.to(dtype), [rewriting(F.silu, torch.tanh), tq.CUDAGraphRunner()])
    result = tq.verify(fast, **inputs())
    assert (result.ok, result.op, result.module) == (False, "tanh", "model.layers.1.mlp.act_fn")


@torch.no_grad()
def test_a_small_change_is_found_and_named_in_the_graph_that_the_call_runs():
    def nearly(x):
        return F.silu(x) * 1.01

    fast = tq.compile(Net(), [rewriting(F.silu, F.silu, nearly), tq.SplitByModule(Block)])
    fast(torch.randn(2, 8)), fast(torch.randn(3, 8))
    result = tq.verify(fast, torch.randn(5, 8))
    assert (result.region, result.op, result.module) == ("g1.inf.r2", "mul", "layers.2")


def test_a_wrong_gradient_is_found_in_the_backward():
    def straight_through(x):
        return x + (F.silu(x) - x).detach()

    fast, x = tq.compile(Net(), [rewriting(F.silu, straight_through)]), torch.randn(2, 8)
    result = tq.verify(fast, x)
    assert "gradient of layers.0.up.weight" in result.difference and ".bwd." in result.region
    with torch.no_grad():
        assert tq.verify(fast, x)


def scaling(factor):
    @tq.transform(stage=tq.Stage.COMPILE)
    def scale(program):
        region = program.regions["g0.inf.r1"]
        inner = tq.to_callable(region)

        def run(*args):
            return [each * factor[0] for each in inner(*args)]

        run.transparent = True
        region.callable, region.compiler = run, "scale"
        return program

    return [tq.SplitByModule(Block), scale, tq.CUDAGraphRunner()]


@torch.no_grad()
def test_a_wrong_callable_is_found_at_the_result_of_its_region():
    result = tq.verify(tq.compile(Net(), scaling([2.0])), torch.randn(2, 8))
    assert (result.transform, result.region) == ("scale", "g0.inf.r1")
    assert result.source == line_of(Block.forward, "return")


@torch.no_grad()
def test_it_is_the_models_own_captures_that_are_checked():
    factor, x = [2.0], torch.randn(2, 8)
    fast = tq.compile(Net(), scaling(factor))
    fast(x), fast(x)
    factor[0] = 1.0
    result = tq.verify(fast, x)
    assert (result.ok, result.transform) == (False, "CUDAGraphRunner")
    assert "out of date" in " ".join(repr(result).split())


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        (torch.cos, torch.sin, "args[1] after the call"),
        (torch.tan, torch.sin, "result['inner'].value"),
        (torch.exp, lambda x: x.exp() + 0 * torch.rand_like(x), "the random state"),
        (torch.exp, lambda x: x.exp() / (x != x.max()) * (x != x.max()), "result['plain']"),
    ],
)
def test_everything_that_a_caller_could_notice_is_compared(old, new, told):
    class Holder:
        pass

    def function(x, total):
        total.add_(torch.cos(x))
        holder = Holder()
        holder.value = torch.tan(x)
        return {"plain": torch.exp(x), "inner": holder}

    fast = tq.compile(function, [tq.ReplacePattern(old, new)])
    result = tq.verify(fast, torch.rand(300), torch.zeros(300))
    assert result.transform == "ReplacePattern"
    assert result.difference.startswith(told)


@torch.no_grad()
def test_padding_that_reaches_the_real_rows_is_blamed_on_its_pass():
    fast = tq.compile(lambda x: x.softmax(0), [tq.Buckets("x", sizes=[8])])
    assert tq.verify(fast, torch.randn(5, 2)).transform == "Buckets"


def test_rounding_in_a_gradient_that_is_zero_in_theory_is_no_difference():
    def function(x, shift, scale):
        return (torch.tanh(x * scale) + shift).softmax(-1)

    def in_double(x, dim):
        return x.double().softmax(dim).float()

    def straight_through(x):
        return x + (torch.tanh(x) - x).detach()

    args = torch.randn(9, 50), *(torch.ones(size, requires_grad=True) for size in (1, 50))
    rounding = tq.ReplacePattern(lambda x: x.softmax(-1), lambda x: in_double(x, -1))
    assert tq.verify(tq.compile(function, [rounding]), *args).ok
    both = tq.Pipeline([rounding, tq.ReplacePattern(torch.tanh, straight_through)])
    assert "gradient of args[2]" in tq.verify(tq.compile(function, both), *args).difference
