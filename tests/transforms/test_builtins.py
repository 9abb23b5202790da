"""Each small built-in pass does its job, and alone or stacked keeps eager's results."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch import nn

import torchquilt as tq
from tests.models import gpt2, llama
from torchquilt import testing

aten = torch.ops.aten


def exact_passes():
    return [
        tq.ReplacePattern(F.silu, lambda x: x * x.sigmoid()),
        tq.MergeLinears(),
        tq.RemoveDeadCode(),
        tq.RemoveDuplicates(),
        tq.FoldConstants(),
        tq.ShareRepeats(),
        tq.SplitAt("softmax", "mm", "topk"),
        tq.SplitByModule(nn.Linear),
        tq.CUDAGraphRunner(),
        tq.CheckNaN(),
        tq.TimeRegions(),
    ]


def count(fast, *ops):
    return sum(len(tq.find_nodes(region, *ops)) for region in fast.regions.values())


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@settings(max_examples=30)
@given(testing.programs(), testing.stacks(exact_passes(), max_size=8))
def test_random_stacks_keep_eagers_results(program, stack):
    testing.assert_matches_eager(program.function(), program.inputs, stack, calls=4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@settings(max_examples=6)
@given(testing.programs(), testing.stacks(exact_passes(), max_size=8))
def test_random_stacks_keep_eagers_results_under_inductor(program, stack):
    passes = sorted([*stack, tq.Inductor()], key=lambda each: each.stage)
    testing.assert_matches_eager(program.function(), program.inputs, passes, calls=4)


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@pytest.mark.parametrize("make", [llama, gpt2])
def test_all_of_them_together_keep_a_real_models_results(make):
    assert testing.assert_matches_eager(*make(), exact_passes(), calls=4).stats.replays


def test_dead_code_goes_but_draws_and_writes_stay():
    @tq.transform(tq.Stage.PARTITION)
    def bypass(program):
        (node,) = tq.find_nodes(program, "maximum")
        node.replace_all_uses_with(node.args[0])
        return program

    def model(x):
        x.add_(1)
        return torch.maximum(x, torch.rand(3).exp() - 99) + torch.rand(3)

    fast = testing.assert_matches_eager(model, torch.randn(3), [bypass, tq.RemoveDeadCode()])
    assert [count(fast, op) for op in (aten.exp, aten.maximum, aten.rand)] == [0, 0, 2]


def test_duplicates_run_once_unless_they_are_returned_random_or_of_another_dtype():
    def model(x, n):
        twice = x.sin().exp() + x.sin().exp() + torch.rand(3) - torch.rand(3)
        return twice, x.cos(), x.cos(), (n + 1).neg(), (n + 1.0).neg()

    inputs = torch.randn(3), torch.arange(3)
    fast = testing.assert_matches_eager(model, inputs, [tq.RemoveDuplicates()])
    assert [count(fast, op) for op in (aten.sin, aten.exp, aten.cos, aten.rand)] == [1, 1, 2, 2]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        mask = (torch.arange(4)[:, None] >= torch.arange(4)) * torch.tensor([1.0, 2, 3, 4]).log()
        return x * mask.t() + self.weight.exp(), torch.ones(4).cumsum(0)


def test_constants_fold_but_parameters_and_results_do_not():
    model, x = Masked(), torch.randn(4, 4)
    testing.assert_matches_eager(model, x, [tq.FoldConstants()])
    fast = tq.compile(model, [tq.FoldConstants(), tq.Inductor(), tq.CUDAGraphRunner()])
    with torch.no_grad():
        for _ in range(4):
            fast(x)[1].zero_()
            model.weight.data.mul_(0.5)
            torch.testing.assert_close(fast(x), model(x))
    assert [count(fast, op) for op in (aten.arange, aten.log, aten.exp)] == [0, 0, 1]
    small = testing.assert_matches_eager(model, x, [tq.FoldConstants(max_bytes=8)], calls=1)
    assert count(small, aten.arange, aten.log) == 2


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)
        self.late = nn.Linear(4, 4)

    def forward(self, x):
        x = x + 1
        merged = self.q(x).view(-1), self.k(x), self.v(x).relu_()
        if not torch.is_grad_enabled():
            x.mul_(2)
        with torch.no_grad():
            return *merged, self.late(x)


def test_merged_linears_have_eagers_gradients():
    fast = testing.assert_matches_eager(Projections(), torch.randn(3, 4), [tq.MergeLinears()])
    assert len(tq.find_nodes(fast.regions["g0.fwd.r0"], aten.addmm)) == 2


def test_merged_linears_follow_their_weights_and_leave_the_model_alone():
    model, x = Projections(), torch.randn(3, 4)
    before = {name: weight.data_ptr() for name, weight in model.named_parameters()}
    fast = tq.compile(model, [tq.MergeLinears(), tq.CUDAGraphRunner()])
    with torch.no_grad():
        for _ in range(4):
            model.k.weight.data.mul_(2)
            model.v.bias.detach().numpy()[0] += 1
            torch.testing.assert_close(fast(x), model(x))
    assert count(fast, aten.addmm) == 2 and fast.stats.replays
    assert before == {name: weight.data_ptr() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("chosen", ["2", "g0.*.r2"])
def test_only_the_chosen_regions_are_cast(chosen):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(4, 8)
    passes = [tq.SplitByModule(nn.Linear), tq.CastRegions(chosen)]
    fast = testing.assert_matches_eager(model, x, passes, rtol=0.05, atol=0.05)
    products = [tq.find_nodes(fast.regions[f"g0.fwd.r{i}"], aten.addmm)[0] for i in (0, 2)]
    assert [tq.value_of(node).dtype for node in products] == [torch.float32, torch.bfloat16]
    assert testing.find_culprit(model, x, passes, calls=1).region == "g0.fwd.r2"


def root(x):
    return (x.abs() - 1).sqrt().sin()


def test_a_nan_is_blamed_on_its_region_on_any_call():
    fast = tq.compile(root, [tq.SplitAt("sqrt"), tq.CheckNaN(), tq.CUDAGraphRunner()])
    for _ in range(3):
        fast(torch.full([3], 2.0))
    with pytest.raises(tq.QuiltError, match=r"g0.inf.r1 gave a NaN in 'sqrt' \(test_builtins.py"):
        fast(torch.zeros(3))


def test_a_nan_check_after_the_runner_checks_each_replay():
    fast = tq.compile(root, [tq.SplitAt("sqrt"), tq.CUDAGraphRunner(), tq.CheckNaN()])
    for _ in range(3):
        fast(torch.full([3], 2.0))
    assert fast.stats.replays
    with pytest.raises(tq.QuiltError, match=r"g0.inf.r0-r2 gave a NaN"):
        fast(torch.zeros(3))


def test_an_infinite_gradient_is_found_when_asked_for():
    x = torch.ones(3, requires_grad=True)
    tq.compile(root, [tq.CheckNaN()])(x).sum().backward()
    with pytest.raises(tq.QuiltError, match=r"g0.bwd.r0 gave a NaN or an infinity"):
        tq.compile(root, [tq.CheckNaN(inf=True)])(x).sum().backward()


@pytest.mark.parametrize("last", [False, True])
def test_timed_regions_show_in_the_profiler(last):
    wrappers = [tq.CUDAGraphRunner(), tq.TimeRegions()]
    fast = tq.compile(root, [tq.SplitAt("sqrt"), *(wrappers if last else wrappers[::-1])])
    for _ in range(3):
        fast(torch.ones(3))
    with torch.profiler.profile() as profile:
        fast(torch.ones(3))
    timing = fast.regions["g0.inf.r1"].data["timing"]
    assert (timing["step"], timing["calls"]) == ("g0.inf.r0-r2" if last else "g0.inf.r1", 4)
    assert timing["step"] in [event.name for event in profile.events()]
    assert timing["seconds"] > 0 and bool(fast.stats.replays) == last
