"""The ways in which users of CUDA graphs get wrong numbers, each on both devices and stacks."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.runners.twins import Twins, mlp, stacks

pytestmark = stacks


@torch.no_grad()
def test_kept_outputs_are_not_overwritten(device, before):
    twins = Twins(mlp(device), before)
    got, wanted = zip(
        *(twins.both(torch.randn(3, 4, device=device)) for _ in range(6)), strict=True
    )
    assert_close(got, wanted)
    assert (twins.stats.captures, twins.stats.replays, twins.stats.fallbacks) == (1, 5, 0)


@torch.no_grad()
@pytest.mark.parametrize("in_place", [True, False])
def test_state_made_on_the_first_call_is_updated_later(device, before, in_place):
    class Running(nn.Module):
        state = None

        def forward(self, x):
            if self.state is None:
                self.state = torch.zeros_like(x)
            self.state = self.state.add_(x) if in_place else self.state + x
            return self.state * 2

    twins = Twins(Running(), before)
    for _ in range(7):
        twins.agree(torch.randn(4, device=device))
        assert_close(twins.model.state, twins.eager.state)
    assert twins.stats.replays == 5


def test_batch_norm_counts_each_call_once(device, before):
    twins = Twins(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device), before)
    for _ in range(5):
        for out in twins.both(torch.randn(6, 4, device=device)):
            out[0].sum().backward()
    assert_close(twins.model.state_dict(), twins.eager.state_dict())
    assert twins.model[1].num_batches_tracked == 5
    assert twins.stats.replays == 8


def bump(x, y):
    x.add_(1)
    return x * y


@pytest.mark.parametrize("fresh", [True, False])
def test_a_write_to_an_argument_reaches_the_caller(device, before, fresh):
    twins = Twins(bump, before)
    x = torch.randn(4, device=device)
    for _ in range(6):
        x, y = torch.randn(4, device=device) if fresh else x, torch.randn(4, device=device)
        twin, version = x.clone(), x._version
        assert_close(twins.fast(x, y), bump(twin, y))
        assert_close(x, twin)
        assert x._version > version
    assert (twins.stats.captures, twins.stats.replays) == (1, 5)
    assert twins.port("x").static is not fresh


def _assign_data(model):
    model[0].weight.data = torch.full_like(model[0].weight, 0.5)


def _assign_state(model):
    model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True)


def _transpose_at_the_same_address(model):
    weight = model[0].weight
    weight.data = weight.data.as_strided((8, 4), (1, 8) if weight.is_contiguous() else (4, 1))


@torch.no_grad()
@pytest.mark.parametrize(
    "replace",
    [
        _assign_data,
        _assign_state,
        lambda model: model.half().float(),
        lambda model: model[0].weight.data.mul_(3),
        _transpose_at_the_same_address,
    ],
)
def test_a_replaced_weight_is_used(device, before, replace):
    twins = Twins(mlp(device), before)
    for _ in range(2):
        replays = twins.stats.replays
        for _ in range(4):
            twins.agree(torch.randn(3, 4, device=device))
        assert twins.stats.replays >= replays + 3
        for model in twins.each():
            replace(model)
    assert twins.port("0.weight").static


@torch.no_grad()
def test_dropout_follows_the_seed_and_leaves_the_generator_as_eager_does(device, before):
    twins = Twins(nn.Dropout(0.5), before)
    x, seen = torch.ones(64, device=device), []
    for seed in (1, 2, 3, 1, 2):
        results = []
        for model in (twins.fast, twins.eager):
            torch.manual_seed(seed)
            results.append([model(x), model(x), torch.rand(3, device=device)])
        assert_close(*results)
        seen.append(results[0][0])
    assert torch.equal(seen[0], seen[3]) and not torch.equal(seen[1], seen[2])
    assert twins.stats.replays == 9


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate(device, before, set_to_none):
    twins = Twins(mlp(device), before)
    for _ in range(3):
        for _ in range(4):
            for out in twins.both(torch.randn(3, 4, device=device)):
                out.square().sum().backward()
            twins.assert_same_gradients()
        for model in twins.each():
            model.zero_grad(set_to_none)
    assert (twins.stats.captures, twins.stats.replays) == (2, 22)


@pytest.mark.parametrize("forwards", [2, 5])
def test_several_forwards_before_one_backward(device, before, forwards):
    twins = Twins(mlp(device), before, strict=True)
    for _ in range(4):
        replays = twins.stats.replays
        pairs = [twins.both(torch.randn(3, 4, device=device)) for _ in range(forwards)]
        for outs in zip(*pairs, strict=True):
            sum(out.square().sum() for out in outs).backward()
        twins.assert_same_gradients()
    assert twins.stats.replays == replays + 2 * forwards


def test_a_retained_graph_survives_later_calls(device, before):
    twins = Twins(mlp(device), before)
    kept = []
    for _ in range(6):
        kept = [*kept[-1:], twins.both(torch.randn(3, 4, device=device))]
        for out in (out for pair in kept for out in pair):
            out.square().sum().backward(retain_graph=True)
        twins.assert_same_gradients()
    assert twins.stats.replays >= 12


def test_arguments_that_come_to_share_memory_are_seen_to(device, before):
    fast = Twins(bump, before).fast
    for shared in [False] * 3 + [True] * 3 + [False]:
        a, b = torch.randn(2, 4, device=device).unbind()
        a, b, twin = a.clone(), b.clone(), a.clone()
        assert_close(fast(a, a if shared else b), bump(twin, twin if shared else b))
        assert_close(a, twin)
    assert fast.stats.replays >= 4


@torch.no_grad()
@pytest.mark.parametrize(
    "shaped",
    [
        lambda flat: flat[:4].expand(3, -1),
        lambda flat: flat[:12].view(4, 3).t(),
        lambda flat: flat[1:13].view(3, 4),
        lambda flat: flat[:24].view(3, 8)[:, ::2],
        lambda flat: flat[:6].unfold(0, 4, 1),
    ],
    ids=["expanded", "transposed", "odd offset", "gaps", "overlapping"],
)
def test_odd_layouts_are_copied_in_as_they_are(device, before, shaped):
    twins = Twins(lambda x: (x.sin() + 1, x[1:]), before)
    for _ in range(5):
        x = shaped(torch.randn(24, device=device))
        got, wanted = twins.both(x)
        assert_close(got, wanted, check_stride=True)
        assert got[1].data_ptr() == wanted[1].data_ptr()
    assert twins.stats.replays == 4


@torch.no_grad()
@pytest.mark.parametrize("kind", [float, int, torch.tensor])
def test_a_number_that_changes_is_never_frozen(device, before, kind):
    twins = Twins(lambda x, scale: x * scale + 1, before)
    for value in (2, 3, 4, 5, 4, 4, 5, 5, 4, 6):
        twins.agree(torch.randn(4, device=device), kind(value * 1.5))
    assert twins.stats.replays >= 3


def test_modes_may_change_between_calls(device, before):
    twins = Twins(mlp(device), before)
    modes = [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast(device.type, torch.bfloat16),
        contextlib.nullcontext,
    ]
    for _ in range(4):
        replays = twins.stats.replays
        for mode in modes:
            with mode():
                got, wanted = twins.both(torch.randn(3, 4, device=device))
            assert_close(got, wanted)
            assert got.requires_grad == wanted.requires_grad
            assert got.is_inference() == wanted.is_inference()
    assert (twins.stats.replays, twins.stats.fallbacks) == (replays + len(modes), 0)


def cut_in_two(x):
    y = x.sin() * 2
    return (y[y > 0].sum() + y).cos()


@pytest.mark.parametrize("make", [mlp, lambda device: cut_in_two], ids=["whole", "cut"])
def test_threads_get_their_own_results(device, before, make):
    twins = Twins(make(device), before)

    @torch.no_grad()
    def work(calls):
        for x in torch.randn(calls, 3, 4).to(device):
            assert_close(twins.fast(x.clone()), twins.eager(x))

    work(1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [50] * 4))
    assert twins.stats.replays >= 190


@torch.no_grad()
@pytest.mark.parametrize("repeats", [1, 3])
def test_two_hundred_lengths_take_bounded_memory(device, before, repeats):
    twins = Twins(mlp(device), before, dynamic=True, max_captures=8)
    with pytest.warns(tq.QuiltWarning, match="keep changing"):
        for length in range(5, 205):
            for _ in range(repeats):
                twins.agree(torch.randn(length, 4, device=device))
    assert len(twins.runner.cache) <= 8
    assert twins.stats.captures <= 24 and (twins.stats.replays > 0) == (repeats > 1)


@torch.no_grad()
def test_a_fresh_tensor_from_a_plain_op_is_copied_in(device, before):
    twins = Twins(lambda x: torch.linalg.inv(x.sin() + 4 * torch.eye(3, device=device)) * 2, before)
    kept = [twins.agree(torch.randn(3, 3, device=device)) for _ in range(6)]
    assert (twins.stats.captures, twins.stats.replays, twins.stats.fallbacks) == (2, 10, 0)
    assert not torch.equal(kept[-1], kept[-2])
