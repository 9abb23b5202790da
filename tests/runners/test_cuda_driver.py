"""The CUDA driver's calls and their order, on a strict stand-in, and CUDA plans on fake tensors."""

import gc
import inspect
import re
import threading
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchquilt as tq
from tests.runners import stand_in
from tests.runners.twins import Twins, mlp
from torchquilt._compat import capture as private
from torchquilt.runners.cuda import CudaDriver

CPU = torch.device("cpu")


@pytest.fixture
def cuda(monkeypatch):
    with stand_in.installed(monkeypatch) as world:
        yield world


def double(x):
    return (x * 2,)


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.name not in ("self", "cls")]


@pytest.mark.parametrize(
    ("ours", "real"),
    [
        (stand_in.Cuda, torch.cuda),
        (stand_in.Graph, torch.cuda.CUDAGraph),
        (stand_in.Stream, torch.cuda.Stream),
    ],
)
def test_the_stand_in_has_torchs_signatures(ours, real):
    for name, member in vars(ours).items():
        if not name.startswith("_"):
            theirs = getattr(real, name)
            mine, theirs = _parameters(member), _parameters(theirs)
            assert mine == theirs[: len(mine)], name
            left_out = [pair for pair in theirs[len(mine) :] if pair[0] != "kwargs"]
            assert all(default is not inspect.Parameter.empty for _, default in left_out), name


def test_torch_declares_the_private_cuda_functions():
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert re.search(r"def _cuda_getCurrentRawStream\(device: _int\) -> _int", stubs)
    assert re.search(r"def _cuda_clearCublasWorkspaces\(\) -> None", stubs)
    assert all(getattr(private, name) for name in private.NAMES if name not in private.CUDA_ONLY)


def test_a_capture_is_on_the_side_stream_and_a_replay_on_the_callers(cuda):
    cuda.refuses_empty = True
    driver, x = CudaDriver(), torch.ones(2)
    pool = driver.new_pool(CPU)
    cuda.log.clear()
    driver.warm_up(lambda x: [cuda.log.append(f"run on {cuda.current_stream().name}")], [x], CPU)
    recording = driver.record(double, [x], CPU, pool)
    assert recording.outputs[0].isnan().all()
    recording.replay()
    assert cuda.log == [
        *("side waits for default", "run on side", "default waits for side"),
        *("side waits for default", "clear cuBLAS", "begin on side", "end", "clear cuBLAS"),
        *("default waits for side", "replay on default"),
    ]
    assert_close(recording.outputs[0], x * 2)
    assert gc.isenabled() and torch.is_autocast_cache_enabled()


def test_a_pool_outlives_its_last_recording(cuda):
    driver, x = CudaDriver(), torch.ones(2)
    pool = driver.new_pool(CPU)
    for _ in range(2):
        recording = driver.record(double, [x], CPU, pool)
        recording.replay()
        assert_close(recording.outputs[0], x * 2)
        recording.release()


@torch.no_grad()
def test_the_regions_device_is_made_current(cuda):
    twins = Twins(mlp())
    for current in (1, 1, None, 1):
        with cuda.device(current):
            twins.agree(torch.randn(3, 4))
    assert (twins.stats.replays, twins.stats.fallbacks) == (3, 0)


@torch.no_grad()
def test_a_change_of_stream_is_ordered_and_waited_for_before_freeing(cuda):
    twins, other = Twins(mlp()), stand_in.Stream(cuda, "other")
    for _ in range(3):
        twins.agree(torch.randn(3, 4))
    cuda.log.clear()
    with cuda.stream(other):
        for _ in range(2):
            twins.agree(torch.randn(3, 4))
    twins.agree(torch.randn(3, 4))
    twins.runner.clear()
    assert cuda.log == [
        *("other waits for default", "replay on other", "replay on other"),
        *("default waits for other", "replay on default", "synchronize other"),
    ]


@torch.no_grad()
def test_work_goes_into_a_capture_of_the_callers(cuda):
    twins, driver, x = Twins(mlp()), CudaDriver(), torch.randn(3, 4)
    for _ in range(3):
        twins.agree(x)
    [region], [call] = twins.runner.regions.values(), twins.runner.callables.values()
    args = region.example_inputs()
    recording = driver.record(call, args, CPU, driver.new_pool(CPU))
    args[0].add_(1)
    recording.replay()
    assert_close(list(recording.outputs), list(region.graph_module(*args)))
    assert twins.stats.replays == 2


@torch.no_grad()
def test_a_thread_warms_up_before_it_captures(cuda):
    twins = Twins(mlp())
    twins.agree(torch.randn(3, 4))
    captures = []

    @torch.no_grad()
    def work():
        for _ in range(2):
            twins.fast(torch.randn(3, 4))
            captures.append(twins.stats.captures)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert captures == [0, 1]


def test_the_first_capture_may_be_in_inference_mode(cuda):
    twins = Twins(mlp())
    with torch.inference_mode():
        for _ in range(3):
            twins.agree(torch.randn(3, 4))
    assert (twins.stats.replays, twins.stats.fallbacks) == (2, 0)


@torch.no_grad()
def test_a_failed_capture_restores_everything_and_runs_plain(cuda):
    cuda.synchronising.add("aten.tanh.default")
    twins = Twins(mlp())
    with pytest.warns(tq.QuiltWarning, match="not permitted when stream is capturing"):
        for _ in range(4):
            twins.agree(torch.randn(3, 4))
    assert (twins.stats.captures, twins.stats.fallbacks) == (0, 3)
    assert cuda.capturing is None and cuda.current_stream() is cuda.default and gc.isenabled()


@torch.no_grad()
def test_a_failed_capture_is_an_error_where_torch_cannot_recover(monkeypatch):
    with stand_in.installed(monkeypatch, "2.11.0+cu130") as cuda:
        cuda.synchronising.add("aten.tanh.default")
        twins = Twins(mlp())
        twins.agree(torch.randn(3, 4))
        with pytest.raises(tq.QuiltError, match=r"g0\.inf\.r0 failed.*2\.11.*can_capture"):
            twins.fast(torch.randn(3, 4))


def test_training_in_the_order_of_capture_shares_one_pool(cuda):
    twins = Twins(mlp())
    for _ in range(5):
        for out in twins.both(torch.randn(3, 4)):
            out.square().sum().backward()
        twins.assert_same_gradients()
    assert (twins.stats.captures, twins.stats.replays, len(cuda.pools)) == (2, 8, 1)


def test_a_replay_out_of_order_does_not_destroy_saved_activations(cuda):
    twins = Twins(mlp())
    for _ in range(3):
        with torch.no_grad():
            twins.agree(torch.randn(3, 4))
    for _ in range(5):
        outs = twins.both(torch.randn(3, 4))
        with torch.no_grad():
            twins.agree(torch.randn(3, 4))
        for out in outs:
            out.square().sum().backward()
        twins.assert_same_gradients()
    assert (twins.stats.captures, twins.stats.replays) == (4, 15)
    assert any("pool of its own" in capture.reason for capture in twins.runner.cache.values())


@torch.no_grad()
def test_a_view_survives_the_replays_of_other_captures(cuda):
    twins = Twins(mlp(), outputs="view", dynamic=True)
    for rows in (3, 3, 5, 5):
        got, wanted = twins.both(torch.randn(rows, 4))
    twins.agree(torch.randn(3, 4))
    assert_close(got, wanted)


def plan(function, *shapes):
    """The program for fake CUDA tensors of these shapes; None is a 0-d CPU tensor."""
    with FakeTensorMode():
        args = [torch.empty(()) if s is None else torch.empty(s, device="cuda:0") for s in shapes]
        graph = make_fx(function)(*args)
    return tq.Pipeline([tq.CUDAGraphRunner()]).apply(tq.Program("g0.inf", "inf", graph))


def verdicts(program):
    return [region.data["capture"] for region in program.regions.values()]


def test_a_trip_to_the_host_is_cut_out():
    program = plan(lambda x: (x.sin().cpu().cos().to("cuda:0") * 2,), (4,))
    found = verdicts(program)
    assert [v["captured"] for v in found] == [True, False, False, False, True]
    assert "between cpu and cuda:0" in found[1]["reason"] and "on the cpu" in found[2]["reason"]


def test_a_host_scalar_is_keyed_on_and_a_constant_one_cuts_nothing():
    program = plan(lambda x, scale: (x * scale + torch.full((), 2.0).sqrt(),), (4,), None)
    [region] = program.regions.values()
    assert region.data["capture"]["captured"]
    assert [port.static for port in region.inputs] == [False, False]
    assert "each value has a capture" in region.inputs[1].reason


def test_an_op_that_would_copy_a_host_scalar_to_the_device_runs_plain():
    program = plan(lambda x, other: (torch.where(x > 0, x, other).sin(),), (4,), None)
    assert [verdict["captured"] for verdict in verdicts(program)] == [True, False, True]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_efficient_attention_with_dropout_is_never_captured(dropout):
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    program = plan(lambda q: (attend(q, q, q, None, True, dropout)[0],), (1, 2, 8, 8))
    assert [verdict["captured"] for verdict in verdicts(program)] == [not dropout]
