"""The test kit passes what is right, and fails each kind of thing that is wrong."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchquilt as tq
from torchquilt import testing
from torchquilt.plugins.testing.oracle import calls_of
from torchquilt.runners.cpu.driver import CpuDriver
from torchquilt.runners.cuda import CudaDriver
from torchquilt.runners.driver import GraphDriver, Recording


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 4), nn.GELU())


def spoiling(name, spoil):
    @tq.transform(tq.Stage.COMPILE)
    def spoiler(program):
        if region := program.regions.get(name):
            inner, memory = region.callable, []
            tq.replace_callable(region, lambda *args: spoil(inner(*args), memory))
        return program

    return spoiler


def stale(results, memory):
    memory.append(results)
    return [each.clone() for each in memory[0]]


def drawing(results, memory):
    torch.rand(1)
    return results


def test_a_right_pipeline_has_no_culprit_and_touches_nothing():
    net, x = (
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
        torch.randn(3, 4, requires_grad=True),
    )
    state = torch.get_rng_state()
    assert testing.find_culprit(net, x, [tq.SplitByModule(nn.Linear)], calls=2) is None
    assert (x.grad, net[0].weight.grad, int(net[1].num_batches_tracked)) == (None, None, 0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("guilty", "region", "difference"),
    [
        (tq.ReplacePattern(F.gelu, F.silu), "g0.fwd.r4", "call 1, output differs"),
        (spoiling("g0.fwd.r1", stale), "g0.fwd.r1", "call 2, output differs"),
        (
            spoiling("g0.bwd.r0", lambda results, _: [r * 2 for r in results]),
            "g0.bwd.r0",
            "gradient",
        ),
        (spoiling("g0.fwd.r4", drawing), None, "random state"),
    ],
)
def test_one_call_finds_the_pass_and_region_that_changed_a_result(guilty, region, difference):
    innocent = [
        tq.ReplacePattern(torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1),
        tq.SplitByModule("*"),
    ]
    passes = sorted([*innocent, guilty, tq.CUDAGraphRunner()], key=lambda each: each.stage)
    culprit = testing.find_culprit(model(), torch.randn(3, 4), passes, calls=2)
    assert (culprit.transform, culprit.region) == (guilty, region)
    assert difference in culprit.difference


def test_a_failed_assertion_names_the_culprit():
    def silent(x):
        return x.sin().detach()

    def f(x):
        return x.sin() + x

    with pytest.raises(AssertionError, match=r"silent\) changed the result.*gradient of args\[0\]"):
        x = torch.randn(3, requires_grad=True)
        testing.assert_matches_eager(f, x, [tq.ReplacePattern("sin", silent)], calls=1)


def test_the_copies_of_inputs_share_memory_as_they_did():
    x = torch.ones(2, 2)
    (a, b), _ = calls_of((x, x.t()), 2)[1]
    assert a.data_ptr() == b.data_ptr() != x.data_ptr() and b.stride() == (1, 2)
    torch.testing.assert_close([a, x], [torch.full([2, 2], 0.9), torch.ones(2, 2)])


def test_a_model_that_no_pass_saw_does_not_pass():
    with pytest.raises(AssertionError, match="no pass was tested"):
        testing.assert_matches_eager(lambda x: None, torch.ones(2), [], calls=1)


def test_graph_text_shows_what_each_stage_did():
    passes = [tq.ReplacePattern(F.gelu, lambda x: F.gelu(x, approximate="tanh")), tq.SplitAt("neg")]
    text = testing.before_and_after(lambda x: -F.gelu(x), torch.ones(2), passes)
    assert text.before.splitlines()[:4] == [
        "g0:",
        "  %0 = gelu(x)",
        "  %1 = neg(%0)",
        "  return %1",
    ]
    assert [line for line in text.diff.splitlines() if line[0] != " "] == [
        "-   %0 = gelu(x)",
        "+   %0 = gelu(x, approximate='tanh')",
        "+  g0.inf.r1:",
    ]


def test_the_kit_imports_without_hypothesis():
    code = (
        "import sys; sys.modules['hypothesis'] = None; import torchquilt.testing as t; t.programs"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "QuiltError: torchquilt.testing.programs needs Hypothesis" in done.stderr


class TestCpuDriver(testing.DriverConformance):
    driver = CpuDriver


@pytest.mark.cuda
class TestCudaDriver(testing.DriverConformance):
    driver = CudaDriver
    device = "cuda"


class CallsAgain(GraphDriver, Recording):
    def record(self, function, args, device, pool):
        recording = CallsAgain()
        recording.run = lambda: function(*args)
        recording.replay()
        return recording

    def replay(self):
        self.outputs = self.run()

    def release(self):
        pass


def test_a_driver_that_only_calls_the_region_again_does_not_conform():
    suite = type("Suite", (testing.DriverConformance,), {"driver": CallsAgain})()
    for promise in (
        suite.test_outputs_keep_their_addresses_and_are_overwritten,
        suite.test_recording_writes_nothing_and_each_replay_writes_once,
        suite.test_a_replay_moves_no_version_counter,
        suite.test_random_numbers_follow_the_seed_and_recording_draws_none,
        suite.test_addresses_are_frozen,
    ):
        with pytest.raises(AssertionError):
            promise()
