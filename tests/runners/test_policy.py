"""What is cut out, copied, kept and dropped."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.runners.twins import Twins, mlp, no_grad, run  # noqa: F401
from torchquilt.runners.cpu.driver import CpuRecording

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda y: y + y.argmax().item(), "reads a value back"),
        (lambda y: y + y.nonzero().sum(), "shape depends on the data"),
        (lambda y: y + torch.linalg.svdvals(y)[0], "waits for the device"),
    ],
)
def test_what_cannot_be_captured_runs_plain_between_captures(device, middle, reason):
    runner = tq.CUDAGraphRunner(strict=True)
    fast = tq.compile(lambda x: middle(x.sin()).cos(), [runner], fullgraph=True)
    for _ in range(4):
        x = torch.randn(3, 4, device=device)
        assert_close(fast(x), middle(x.sin()).cos())
    verdicts = [r.data["capture"] for n, r in fast.regions.items() if n not in runner.regions]
    assert reason in verdicts[0]["reason"] and "test_policy.py" in verdicts[0]["source"]
    assert (fast.stats.captures, fast.stats.replays) == (2, 6)


def test_an_output_of_an_earlier_capture_is_used_in_place(device):
    twins = Twins(lambda x: (y := x.sin()) * torch.linalg.svdvals(y.cos())[0])
    run(twins, 5, device=device)
    assert twins.port("sin").static and "g0.inf.r0" in twins.port("sin").reason
    assert (twins.stats.captures, twins.stats.replays) == (2, 8)


def test_views_alone_are_not_captured():
    twins = Twins(lambda x: x.t()[1:])
    run(twins)
    assert not twins.runner.regions and twins.stats.fallbacks == 0
    assert "launches nothing" in twins.fast.regions["g0.inf.r0"].data["capture"]["reason"]


def test_outputs_that_share_memory_still_do(device):
    twins = Twins(lambda x: (y := x.sin(), y[:, 1::2], y.view(torch.int32)))
    for whole, part, bits in run(twins, device=device):
        whole.zero_()
        assert not part.any() and not bits.any() and part.stride() == (4, 2)
    assert twins.stats.replays == 2


def test_copied_inputs_that_overlap_a_written_one_run_plain(device):
    twins = Twins(lambda x, y: x.add_(1) * y, copied=["x"])
    for _ in range(3):
        twins.fast(torch.randn(4, device=device), torch.randn(4, device=device))
    region, call = twins.runner.regions["g0.inf.r0"], twins.runner.callables["g0.inf.r0"]
    flat = torch.randn(6, device=device)
    twin = flat.clone()
    with pytest.warns(tq.QuiltWarning, match="shares memory"):
        assert_close(list(call(flat[:4], flat[2:])), list(region.graph_module(twin[:4], twin[2:])))
    assert_close(flat, twin)


def test_as_strided_sees_the_callers_storage(device):
    twins = Twins(lambda x: x.as_strided((6,), (1,), 0) * 2)
    for _ in range(4):
        twins.agree(torch.randn(8, device=device)[:4])
    assert twins.stats.replays == 3


def test_the_least_recently_used_capture_goes_first(device):
    twins = Twins(mlp(device), dynamic=True, max_captures=2)
    for rows in (5, 5, 6, 6, 5, 7, 7):
        run(twins, 1, rows, device)
    first, last = twins.runner.cache.values()
    assert "[5, 4]" in first.key.inputs and "[7, 4]" in last.key.inputs
    assert last.reason == "input changed from float32[6, 4] to float32[7, 4]"
    assert (twins.stats.traces, twins.stats.captures) == (1, 3)


def test_a_shape_that_keeps_coming_is_captured_even_after_a_stream():
    twins = Twins(mlp(), dynamic=True, max_captures=2)
    with pytest.warns(tq.QuiltWarning, match="keep changing") as caught:
        for rows in range(5, 45):
            run(twins, 2, rows)
    replays = twins.stats.replays
    run(twins, 30, 50)
    assert twins.stats.replays >= replays + 15
    assert len(caught) == 1 and twins.stats.fallbacks > 40


def test_a_weight_that_keeps_moving_is_copied_until_it_stops(device):
    twins = Twins(mlp(device))
    run(twins, device=device)
    for _ in range(12):
        weight = torch.randn(8, 4, device=device)
        for model in twins.each():
            model[0].weight.data = weight.clone()
        run(twins, 1, device=device)
    assert not twins.port("0.weight").static and "keeps moving" in twins.port("0.weight").reason
    assert twins.port("2.weight").static
    assert twins.stats.captures <= 4 and len(twins.runner.cache) == 1
    run(twins, device=device)
    assert twins.port("0.weight").static


def test_a_replaced_weight_is_named_and_let_go():
    twins = Twins(mlp())
    run(twins)
    old = weakref.ref(twins.model[0].weight.untyped_storage())
    for model in twins.each():
        model[0].weight.data = torch.ones(8, 4)
    run(twins, 1)
    [capture] = twins.runner.cache.values()
    assert capture.reason == "0.weight moved"
    gc.collect()
    assert old() is None


def test_layers_that_take_turns_in_one_graph_each_get_a_capture(device):
    runner = tq.CUDAGraphRunner(strict=True)
    fast = tq.compile(lambda layer, x: layer(x).tanh(), [runner])
    layers = [nn.Linear(4, 4).to(device) for _ in range(6)]
    for _ in range(4):
        captures = fast.stats.captures
        for layer in layers:
            x = torch.randn(3, 4, device=device)
            assert_close(fast(layer, x), layer(x).tanh())
    assert fast.stats.captures == captures
    assert sum(sum(capture.static_mask) == 2 for capture in runner.cache.values()) == 6


def test_a_backward_outlives_its_compiled_model(device):
    twins = Twins(mlp(device))
    with torch.enable_grad():
        for last in (False, False, True):
            outs = twins.both(torch.randn(3, 4, device=device))
            if last:
                del twins.fast
                gc.collect()
            for out in outs:
                out.square().sum().backward()
    twins.assert_same_gradients()


@pytest.mark.parametrize("method", ["__init__", "replay"])
def test_ctrl_c_in_mid_call_leaves_the_model_usable(monkeypatch, method):
    twins = Twins(mlp())
    run(twins, 1)

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuRecording, method, interrupt)
        run(twins, 1)
    replays = twins.stats.replays
    run(twins)
    assert (twins.stats.replays, twins.stats.fallbacks) == (replays + 3, 0)


@pytest.mark.parametrize("good_calls", [0, 1, 2])
def test_the_users_own_error_arrives_and_spoils_nothing(good_calls):
    twins = Twins(nn.Embedding(4, 4))
    for _ in range(good_calls):
        twins.agree(torch.tensor([1]))
    with pytest.raises(IndexError):
        twins.fast(torch.tensor([9]))
    for index in range(3):
        twins.agree(torch.tensor([index]))
    assert twins.stats.replays >= 2 and twins.stats.fallbacks == 0


def _remember(keys, values, x):
    keys[1].copy_(x.sin())
    values.add_(keys)
    return (keys * values).sum(0), values[0]


@torch.no_grad()
def test_a_capture_follows_a_new_cache_on_the_cpu():
    fast, earlier = tq.compile(_remember, [tq.CUDAGraphRunner()]), []
    for _ in range(4):
        captures, cache = fast.stats.captures, torch.randn(2, 4, 4)
        mine, eager = ([each.clone() for each in cache] for _ in range(2))
        earlier.append((mine, eager))
        for x in torch.randn(8, 4):
            assert_close(fast(*mine, x), _remember(*eager, x))
        for pair in earlier:
            assert_close(*pair)
    assert fast.stats.captures == captures == 1 and fast.stats.replays == 31


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_new_old_and_overlapping_caches_fools_a_capture(seed):
    fast, choose = tq.compile(_remember, [tq.CUDAGraphRunner()]), random.Random(seed)
    fast(torch.zeros(4, 4), torch.zeros(4, 4), torch.zeros(4))
    mine = [torch.randn(96) for _ in range(3)]
    eager = [each.clone() for each in mine]
    for _ in range(25):
        places = [(choose.randrange(3), choose.choice([0, 1, 16, 20, 64])) for _ in "kv"]
        if places[0][0] == places[1][0] and abs(places[0][1] - places[1][1]) < 16:
            continue  # eager refuses to add memory to itself in part
        for x in torch.randn(choose.choice([1, 5, 6]), 4):
            got, wanted = (
                call(*(pool[n][at : at + 16].view(4, 4) for n, at in places), x)
                for call, pool in ((fast, mine), (_remember, eager))
            )
            assert_close((got, mine), (wanted, eager))
    assert fast.stats.replays > 20
