"""What is particular to CUDA: streams, threads, ops that wait, and captures that fail."""

import gc
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import torchquilt as tq
from tests import simulated_gpu
from tests.runners.twins import Twins, mlp, run
from torchquilt._compat import capture as private
from torchquilt.runners.cuda import CudaDriver

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)


@torch.library.custom_op("cuda_driver_test::peek", mutates_args=())
def peek(x: torch.Tensor) -> torch.Tensor:
    return x * x.sum().item()


@torch.library.custom_op("cuda_driver_test::peek_and_write", mutates_args=("x",))
def peek_and_write(x: torch.Tensor) -> None:
    x.add_(x.max().item())


@torch.library.custom_op("cuda_driver_test::waits_later", mutates_args=())
def waits_later(x: torch.Tensor) -> torch.Tensor:
    if torch.cuda.is_current_stream_capturing():
        x.sum().item()
    return x + 1


peek.register_fake(torch.empty_like)
waits_later.register_fake(torch.empty_like)


@pytest.fixture
def waits(monkeypatch):
    """Each (waiting, awaited) pair of streams."""
    seen, wait = [], torch.cuda.Stream.wait_stream
    noting = lambda self, other: (seen.append((self, other)), wait(self, other))  # noqa: E731
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", noting)
    return seen


def test_torch_has_the_private_names():
    assert all(getattr(private, name) for name in private.NAMES)


def test_a_pool_outlives_its_last_recording():
    driver, x = CudaDriver(), torch.ones(2, device=CUDA)
    pool = driver.new_pool(CUDA)
    for _ in range(2):
        recording = driver.record(lambda x: (x * 2,), [x], CUDA, pool)
        recording.replay()
        assert_close(recording.outputs[0], x * 2)
        recording.release()
    assert gc.isenabled() and torch.is_autocast_cache_enabled()


@torch.no_grad()
def test_a_change_of_stream_is_ordered(waits):
    twins, default, other = Twins(mlp(CUDA)), torch.cuda.current_stream(), torch.cuda.Stream()
    run(twins, device=CUDA)
    waits.clear()
    with torch.cuda.stream(other):
        run(twins, 2, device=CUDA)
    run(twins, 1, device=CUDA)
    assert waits == [(other, default), (default, other)]


@torch.no_grad()
def test_a_replay_waits_for_a_stream_that_reads_a_dropped_result(waits):
    twins, other = Twins(mlp(CUDA)), torch.cuda.Stream()
    for _ in range(3):
        twins.agree(torch.randn(3, 4, device=CUDA))
    twins.fast(torch.randn(3, 4, device=CUDA))[1:].record_stream(other)
    waits.clear()
    twins.agree(torch.randn(3, 4, device=CUDA))
    assert waits == [(torch.cuda.current_stream(), other)]
    assert (twins.stats.captures, twins.stats.replays) == (1, 4)


@torch.no_grad()
def test_work_goes_into_a_capture_of_the_callers():
    twins, driver = Twins(mlp(CUDA)), CudaDriver()
    run(twins, device=CUDA)
    [region], [call] = twins.runner.regions.values(), twins.runner.callables.values()
    args = region.example_inputs()
    pool = driver.new_pool(CUDA)
    recording = driver.record(call, args, CUDA, pool)
    args[0].add_(1)
    recording.replay()
    assert_close(list(recording.outputs), list(region.graph_module(*args)))
    assert twins.stats.replays == 2


@torch.no_grad()
def test_a_thread_warms_up_before_it_captures():
    twins, captures = Twins(mlp(CUDA)), []
    run(twins, 1, device=CUDA)

    @torch.no_grad()
    def work():
        for _ in range(2):
            twins.fast(torch.randn(3, 4, device=CUDA))
            captures.append(twins.stats.captures)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert captures == [0, 1]


def test_the_first_capture_may_be_in_inference_mode():
    twins = Twins(mlp(CUDA))
    with torch.inference_mode():
        run(twins, device=CUDA)
    assert (twins.stats.replays, twins.stats.fallbacks) == (2, 0)


def _written(x, mask, value):
    y = x.detach().cos()
    peek_and_write(y)
    return x * y


WAITING = {
    "masked_scatter's backward": lambda x, mask, value: x.sin().masked_scatter(mask, x.cos()),
    "masked_fill with a tensor": lambda x, mask, value: x.masked_fill(mask, value),
    "index_fill with a tensor": lambda x, mask, value: x.index_fill(0, mask.long(), value),
    "linspace": lambda x, mask, value: torch.linspace(value, value + 1, 8, device=CUDA) * x,
    "a custom op": lambda x, mask, value: peek(x.detach().sin()) * x,
    "a custom op that writes": _written,
}


@pytest.mark.parametrize("name", WAITING)
def test_ops_that_wait_are_found_and_run_between_graphs(name):
    twins = Twins(WAITING[name], strict=True)
    for _ in range(4):
        x = torch.randn(8, device=CUDA, requires_grad=True)
        got, wanted = twins.both(x, torch.randn(8, device=CUDA) > 0, torch.randn((), device=CUDA))
        assert_close(got, wanted)
        assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (got, wanted)))
    assert twins.stats.replays >= 3 and torch.cuda.get_sync_debug_mode() == 0
    if "custom" in name:
        assert "waits for the device" in str(twins.fast.explain())


@torch.no_grad()
def test_a_failed_capture_spoils_nothing():
    twins = Twins(lambda x: waits_later(x + torch.rand_like(x)))
    with pytest.warns(tq.QuiltWarning, match="capturing it failed"):
        run(twins, 4, device=CUDA)
    assert (twins.stats.captures, twins.stats.fallbacks) == (0, 3)
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and gc.isenabled()
    other = Twins(nn.Sequential(mlp(CUDA), nn.Dropout()))
    run(other, device=CUDA)
    assert other.stats.replays == 2


def attend_twice(x, dropout=0.0):
    for _ in range(2):
        x = scaled_dot_product_attention(x, x, x, is_causal=True, dropout_p=dropout)
    return x


def test_what_flash_attention_saves_can_be_copied():
    twins = Twins(attend_twice, strict=True)
    for _ in range(4):
        xs = torch.randn(3, 2, 2, 16, 64, device=CUDA).bfloat16().requires_grad_()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            losses = [
                sum(model(x).float().sum() for x in xs) for model in (twins.fast, twins.eager)
            ]
        assert_close(*(torch.autograd.grad(loss, xs) for loss in losses))
    assert twins.stats.replays >= 15


@pytest.mark.parametrize(
    "dtype", ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "complex64", "bool"]
)
def test_inputs_and_outputs_of_any_dtype_are_copied(dtype):
    twins = Twins(lambda a, b: (a.clone(), b.clone()), strict=True)
    kept = []
    for _ in range(4):
        bits = torch.randint(2, (2, 16), dtype=torch.uint8).view(getattr(torch, dtype)).to(CUDA)
        kept.append((twins.fast(bits[0], bits[1]), bits))
    for got, bits in kept:
        assert torch.equal(torch.stack([t.view(torch.uint8) for t in got]), bits.view(torch.uint8))
    assert twins.stats.replays == 3


@pytest.mark.parametrize("plain", [None, "fwd", "bwd"])
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
def test_attention_with_dropout_is_captured_whole(plain):
    class Runner(tq.CUDAGraphRunner):
        def capture(self, region, args, static_mask):
            declines = plain and plain in region.name
            return None if declines else super().capture(region, args, static_mask)

    twins = Twins(attend_twice, runner=Runner())
    for _ in range(5):
        x = torch.randn(2, 2, 16, 64, device=CUDA, requires_grad=True)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            got, wanted = twins.both(x, 0.25)
        assert_close(got, wanted)
        assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, wanted)))
    assert len(twins.runner.regions) == 2
    assert twins.stats.replays >= (3 if plain else 7)


@pytest.mark.simulated
@torch.no_grad()
def test_a_steady_call_is_one_launch_and_no_wait():
    fast, x = tq.compile(mlp(CUDA), [tq.CUDAGraphRunner()]), torch.randn(3, 4, device=CUDA)
    for _ in range(3):
        fast(x)
    before = simulated_gpu.counts()
    fast(x)
    work = {name: count - before[name] for name, count in simulated_gpu.counts().items()}
    assert (work["graph_launches"], work["syncs"], work["mallocs"]) == (1, 0, 0)


def test_a_pool_keeps_its_id_however_often_its_size_is_read():
    """Python never frees a number up to 256, so only a later pool can lose its id."""
    while torch.cuda.graph_pool_handle()[1] <= 256:
        pass
    pool = CudaDriver().new_pool(CUDA)
    spare = [pool.handle[1]] * 10
    before = sys.getrefcount(spare[0])
    for _ in range(5):
        pool.note_change()
        pool.reserved()
    after = sys.getrefcount(spare[0])
    assert after >= before
