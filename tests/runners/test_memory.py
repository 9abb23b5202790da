"""How much memory captures hold, and that sharing it never changes a value."""

import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests import simulated_gpu
from tests.runners.twins import Twins, gradients, mlp, run
from torchquilt.regions import region
from torchquilt.runners.collector import collector_paused

GIB = 2**30


def held(runner):
    return sum(capture.bytes for capture in runner.cache.values())


def stack(width, device, layers=4):
    with torch.device(device):
        return nn.Sequential(
            *(m for _ in range(layers) for m in (nn.Linear(width, width), nn.Tanh()))
        )


def train(model, rows, width, device):
    model(torch.empty(rows, width, device=device)).sum().backward()
    model.zero_grad()


@pytest.mark.parametrize("training", [False, True])
def test_shapes_share_their_memory(device, training):
    twins, totals = Twins(stack(512, device), dynamic=True), []
    for rows in range(1000, 1008):
        for _ in range(3):
            with torch.set_grad_enabled(training):
                outs = twins.both(torch.randn(rows, 512, device=device))
            assert_close(*outs)
            for out in outs if training else ():
                out.square().mean().backward()
            twins.assert_same_gradients()
            del outs
            out = None
            for model in twins.each():
                model.zero_grad()
        totals.append(held(twins.runner))
    assert len(twins.runner.cache) == 8 * (1 + training) and not twins.stats.fallbacks
    assert totals[-1] <= 1.25 * totals[0]


def in_pools():
    gc.collect()
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_snapshot()
    return sum(s["total_size"] for s in segments if tuple(s["segment_pool_id"]) != (0, 0))


@pytest.mark.cuda
def test_the_captures_bytes_add_up_to_the_allocators():
    before, runner = in_pools(), tq.CUDAGraphRunner(max_captures=5)
    fast = tq.compile(stack(256, "cuda"), [runner], dynamic=True)
    for rows in (100, 3000, 50, 9000):
        for _ in range(3):
            train(fast, rows, 256, "cuda")
        assert held(runner) == in_pools() - before > 0
        assert all(capture.bytes >= 0 for capture in runner.cache.values())
    runner.clear()
    assert in_pools() == before


@torch.no_grad()
def test_max_bytes_bounds_the_captures_and_warns_once(device):
    twins = Twins(stack(256, device), dynamic=True, max_bytes=64 << 20)
    with pytest.warns(tq.QuiltWarning, match="max_bytes=67,108,864") as caught:
        for rows in (64, 4000, 64, 4000, 40_000, 64) * 2:
            twins.agree(torch.randn(rows, 256, device=device))
            assert held(twins.runner) <= 64 << 20
    assert len(caught) == 1
    replays = twins.stats.replays
    twins.agree(torch.randn(64, 256, device=device))
    assert twins.stats.replays == replays + 1


@pytest.mark.parametrize("bad", [0, -1, 1e9, "2GB", True])
def test_max_bytes_is_a_whole_number(bad):
    with pytest.raises(tq.QuiltError, match="max_bytes= must be"):
        tq.CUDAGraphRunner(max_bytes=bad)


@torch.no_grad()
def test_more_regions_than_max_captures_do_not_thrash(device):
    def many(x):
        for _ in range(8):
            x = torch.linalg.inv(x.sin() * 0.1 + torch.eye(4, device=x.device))
        return x

    twins = Twins(many, max_captures=5)
    with pytest.warns(tq.QuiltWarning, match="regions to capture, and max_captures is 5") as caught:
        run(twins, 20, 4, device)
    assert (twins.stats.captures, twins.stats.replays, len(caught)) == (5, 5 * 19, 1)


def peak(call):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_reserved()


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("width", "batches"), [(8192, [64 * k for k in range(2, 10)]), (1024, [2**18])], ids=str
)
def test_training_reserves_little_more_than_eager(width, batches):
    def loop(model):
        for rows in batches * 4:
            train(model, rows, width, "cuda")

    with simulated_gpu.without_values():
        model = stack(width, "cuda", 8)
        fast = tq.compile(model, [tq.CUDAGraphRunner(strict=True)], dynamic=True)
        eager, ours = peak(lambda: loop(model)), peak(lambda: loop(fast))
    assert fast.stats.replays == 6 * len(batches)
    assert ours < 1.3 * eager


@pytest.mark.simulated
@pytest.mark.parametrize("max_bytes", [None, 100 * GIB])
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
def test_what_fits_in_eager_fits(max_bytes):
    def loop(model):
        for rows in (2**16, 2**16, 2**16, 2**18, 2**18, 2**18, 2**18):
            train(model, rows, 1024, "cuda")

    with simulated_gpu.without_values():
        model = stack(1024, "cuda", 8)
        fast = tq.compile(model, [tq.CUDAGraphRunner(max_bytes=max_bytes)], dynamic=True)
        with simulated_gpu.memory_limit(int(1.02 * peak(lambda: loop(model)))):
            peak(lambda: loop(fast))
    assert fast.stats.replays >= 4


KEEPERS = {
    "the tensor": lambda out: lambda: out,
    "a view": lambda out: out[1:].clone,
    "its storage": lambda out: torch.empty(0, device=out.device).set_(out.untyped_storage()).clone,
    "the bare storage": lambda out: (lambda s: lambda: out_of(s))(out.untyped_storage()),
    "a resized tensor": lambda out: out.resize_(4096)[:12].clone,
}


def out_of(storage):
    return torch.empty(0, device=storage.device).set_(storage).clone()


@pytest.mark.cuda
@pytest.mark.parametrize("how", KEEPERS)
@pytest.mark.parametrize("shapes", [(3,), (5, 3)], ids=str)
@torch.no_grad()
def test_a_lent_result_that_is_kept_after_all_keeps_its_value(how, shapes):
    twins = Twins(mlp("cuda"), dynamic=True)
    for rows in shapes[::-1] * 3:
        twins.agree(torch.randn(rows, 4, device="cuda"))
    copied_in = [capture.copied_bytes for capture in twins.runner.cache.values()]
    assert copied_in == [rows * 4 * 4 for rows in shapes[::-1]]
    read = KEEPERS[how](twins.fast(torch.randn(3, 4, device="cuda")))
    value, replays = read().clone(), twins.stats.replays
    for rows in shapes * 3:
        twins.agree(torch.randn(rows, 4, device="cuda"))
    assert twins.stats.replays == replays + 3 * len(shapes)
    twins.runner.clear()
    torch.cuda.empty_cache()
    assert_close(read(), value)


LOOPS = {
    "zero_grad first": "zfb",
    "zero_grad after the forward": "fzb",
    "gradients kept as zeros": "kfb",
    "accumulation": "zfbfbfb",
    "evaluation between steps": "zfbe",
}


@pytest.mark.cuda
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("after", ["", "zfb" * 3], ids=["from the start", "after another loop"])
def test_gradients_are_not_copied_out_in_any_usual_loop(loop, after):
    twins = Twins(stack(4, "cuda"), strict=True)

    def do(actions):
        for action in actions:
            if action in "zk":
                for model in twins.each():
                    model.zero_grad(set_to_none=action == "z")
            elif action == "e":
                with torch.no_grad():
                    twins.agree(torch.randn(3, 4, device="cuda"))
            elif action == "f":
                losses = [
                    out.square().sum() for out in twins.both(torch.randn(3, 4, device="cuda"))
                ]
            else:
                torch.autograd.backward(losses)
            twins.assert_same_gradients()

    do(after + LOOPS[loop] * 4)
    captures, replays = twins.stats.captures, twins.stats.replays
    do(LOOPS[loop] * 2)
    assert twins.stats.captures == captures
    assert twins.stats.replays == replays + 2 * sum(map(LOOPS[loop].count, "fbe"))
    backwards = [c for c in twins.runner.cache.values() if "bwd" in c.region.name]
    assert [capture.outputs.copied_bytes for capture in backwards] == [0]
    assert all(gradient is not None for gradient in gradients(twins.model))


@pytest.mark.cuda
@pytest.mark.parametrize("reader", ["a second backward", "a hook"])
def test_saved_activations_are_reused_only_when_nothing_else_reads_them(monkeypatch, reader):
    monkeypatch.setattr(region, "_WORTH_FREEING", 0)
    twins, kept = Twins(stack(32, "cuda"), strict=True), []

    def step(again=False):
        for model in twins.each():
            model.zero_grad()
        for out in twins.both(torch.randn(32, 32, device="cuda")):
            for retain in [True] * again + [False]:
                out.square().sum().backward(retain_graph=retain)
        twins.assert_same_gradients()

    for _ in range(3):
        step()
    assert [capture.overwrites_saved for capture in twins.runner.cache.values()] == [False, True]
    for _ in range(3):
        if reader == "a hook":
            keep = lambda t: (kept.append((t.detach(), t.clone())), t.detach())[1]  # noqa: E731
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
                step()
            assert_close(*zip(*kept, strict=True))
            kept.clear()
        else:
            step(again=True)
    assert twins.stats.replays >= 10


def test_writing_to_a_result_that_the_backward_needs_raises_as_in_eager(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid()).to(device)
    fast, x = tq.compile(model, [tq.CUDAGraphRunner()]), torch.ones(2, device=device)
    for _ in range(3):
        fast(x).sum().backward()
    for each in (model, fast):
        with pytest.raises(RuntimeError, match="inplace"):
            each(x).mul_(2).sum().backward()
    assert fast.stats.replays == 5


@torch.no_grad()
def test_a_new_weight_at_a_freed_weights_address_is_read():
    model, x = nn.Linear(64, 64, bias=False), torch.ones(1, 64)
    block = torch.zeros(64, 64)
    at_block = lambda: torch.from_numpy(block.numpy())  # noqa: E731
    model.weight = nn.Parameter(at_block())
    fast = tq.compile(model, [tq.CUDAGraphRunner()])
    for _ in range(3):
        fast(x)
    model.share_memory()
    model.weight = nn.Parameter(at_block().fill_(2.0))
    assert_close(fast(x), model(x))
    assert (fast.stats.captures, fast.stats.replays) == (1, 3)


@pytest.mark.simulated
@pytest.mark.parametrize("second", ["another model", "the same model, with gradients in use"])
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
def test_a_later_and_larger_call_gets_the_captures_memory(second):
    def loop(first, other):
        for rows in (*(2**16, 2**16 - 64) * 3, 2**16):
            first.zero_grad()
            first(torch.empty(rows, 1024, device="cuda")).sum().backward()
        with torch.no_grad():
            (other if second == "another model" else first)(torch.empty(2**20, 1024, device="cuda"))
        first.zero_grad()

    with simulated_gpu.without_values():
        models = stack(1024, "cuda", 8), stack(1024, "cuda", 2)
        fast = [tq.compile(model, [tq.CUDAGraphRunner()], dynamic=True) for model in models]
        peak(lambda: loop(*models))
        with simulated_gpu.memory_limit(torch.cuda.max_memory_allocated() + GIB):
            peak(lambda: loop(*fast))
    assert fast[0].stats.replays >= 8


@pytest.mark.simulated
@pytest.mark.parametrize("room", [1.08, 2])
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
def test_captures_leave_room_for_an_optimizer_that_has_not_yet_stepped(room):
    def loop(model):
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            for _ in range(4):
                model(torch.empty(1024, 8192, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    with simulated_gpu.without_values():
        model = stack(8192, "cuda")
        fast = tq.compile(model, [tq.CUDAGraphRunner()])
        with simulated_gpu.memory_limit(int(room * peak(lambda: loop(model)))):
            peak(lambda: loop(fast))
    assert (fast.stats.replays == 14) == (room == 2)


@pytest.mark.cuda
def test_gradients_that_outlive_their_captures_keep_only_their_own_memory():
    twins = Twins(stack(16, "cuda", 2), dynamic=True)
    before = in_pools()
    for rows in (*(90_000, 80_000) * 2, 90_000):
        for model, out in zip(twins.each(), twins.both(torch.rand(rows, 16).cuda()), strict=True):
            model.zero_grad()
            out.mean().backward()
        del out
    pooled = held(twins.runner)
    twins.runner.clear()
    assert 0 < in_pools() - before < pooled / 8
    others = [torch.ones(2**18, device="cuda") for _ in range(8)]
    twins.assert_same_gradients()
    assert twins.stats.replays == 6 and others


@torch.library.custom_op("memory_tests::littering", mutates_args=())
def littering(x: torch.Tensor) -> torch.Tensor:
    cycle = [x[0]]
    cycle.append(cycle)
    return x + 1


littering.register_fake(torch.empty_like)


@pytest.mark.cuda
def test_garbage_that_an_op_left_in_a_capture_does_not_hide_a_kept_result():
    twins = Twins(lambda x: (y := x.sin(), littering(y)))
    with collector_paused():
        twins.agree(torch.randn(3, device="cuda"))
        gc.collect(0)
        twins.agree(torch.randn(3, device="cuda"))
        got, wanted = twins.both(torch.randn(3, device="cuda"))
        got = got[0]
        gc.collect(0)
    twins.agree(torch.randn(3, device="cuda"))
    assert_close(got, wanted[0])
    assert twins.stats.replays == 3
