"""The runner's tables, options and methods."""

import copy
import gc
import json
import pickle
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.runners.twins import Twins, mlp, no_grad, run  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_grad")
aten = torch.ops.aten


@dataclass(frozen=True)
class Wrap(tq.Transform):
    """Puts Python around the callable of each region."""

    stage = tq.Stage.WRAP
    around: object

    def apply(self, program):
        for region in program.regions.values():
            region.callable = self.around(region, region.callable)
        return program


def test_a_run_of_regions_replays_as_one_capture_and_each_can_be_called_alone(device):
    twins = Twins(mlp(device), [tq.SplitAt(aten.tanh.default)])
    run(twins, device=device)
    runner = twins.runner
    assert list(runner.regions) == list(runner.callables) == list(twins.fast.regions)
    assert [(key.region, c.replays) for key, c in runner.cache.items()] == [("g0.inf.r0-r2", 2)]
    masks = dict(runner.static_masks)
    for name, region in runner.regions.items():
        assert masks[name] == tuple(port.name != "input" for port in region.inputs)
        assert all(port.reason for port in region.inputs)
        replays, pairs = twins.stats.replays, []
        for _ in range(6):
            args = [torch.randn_like(each).requires_grad_() for each in region.example_inputs()]
            with torch.enable_grad():
                pairs.append(
                    (list(runner.callables[name](*args)), list(region.graph_module(*args)))
                )
        assert_close(*zip(*pairs, strict=True))
        assert twins.stats.replays >= replays + 4
    assert dict(runner.static_masks) == masks


def test_a_callable_is_the_models_own_and_checks_what_it_is_given():
    twins = Twins(nn.Linear(4, 4))
    run(twins)
    region, call = twins.runner.regions["g0.inf.r0"], twins.runner.callables["g0.inf.r0"]
    given = {**dict(twins.model.named_parameters()), "input": torch.randn(3, 4)}
    assert_close(
        call(*(given[port.name] for port in region.inputs))[0], twins.eager(given["input"])
    )
    assert (twins.stats.captures, twins.stats.replays) == (1, 3)
    given["weight"] = given["weight"].t()
    args = [given[port.name] for port in region.inputs]
    assert_close(list(call(*args)), list(region.graph_module(*args)))
    with pytest.raises(tq.QuiltError, match="takes 3 inputs, not 1"):
        call(given["input"])
    with pytest.raises(tq.QuiltError, match="must be a tensor"):
        call(1, 2, 3)


def test_static_and_copied_override_the_mask(device):
    twins = Twins(mlp(device), static="input", copied=["0", "*.bias"])
    x = torch.empty(3, 4, device=device)
    for _ in range(4):
        twins.agree(x.normal_())
    [region] = twins.runner.regions.values()
    assert {port.name for port in region.inputs if port.static} == {"input", "2.weight"}
    with pytest.warns(tq.QuiltWarning, match="input is in static=, but it keeps moving"):
        run(twins, 5, device=device)


def test_an_unknown_name_is_refused_with_the_nearest():
    with pytest.raises(tq.QuiltError, match=r"'0.wieght'.*Did you mean '0.weight'"):
        run(Twins(mlp(), static=["0.wieght"]), 1)
    fast = torch.compile(lambda x: x.sin(), backend=tq.backend([tq.CUDAGraphRunner(copied="y")]))
    with pytest.raises(tq.QuiltError, match="copied= names 'y'"):
        for _ in range(2):
            fast(torch.randn(3))


def test_an_argument_that_the_first_call_lacks_may_be_named():
    twins = Twins(lambda x, y=None: x.sin() if y is None else x + y, static=["y"])
    twins.agree(torch.randn(3))
    twins.agree(torch.randn(3), torch.randn(3))
    assert twins.port("y").static


def test_a_name_need_only_be_in_one_graph():
    def broken(x, y):
        x = x.sin()
        torch._dynamo.graph_break()
        return x + y

    twins, y = Twins(broken, static=["y"]), torch.randn(3)
    for _ in range(3):
        twins.agree(torch.randn(3), y)
    assert twins.port("y").static and twins.stats.replays == 4


@pytest.mark.parametrize(
    "options",
    [
        {"outputs": "alias"},
        {"max_captures": 0},
        {"static": [3]},
        {"static": torch.ones(2)},
        {"static": ["x"], "copied": ["x"]},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(tq.QuiltError, match=next(iter(options))):
        tq.CUDAGraphRunner(**options)


def test_two_runners_in_one_list_are_refused():
    with pytest.raises(tq.QuiltError, match="two runners"):
        run(Twins(mlp(), [tq.CUDAGraphRunner()]), 1)


def test_views_are_the_captures_memory_but_gradients_never(device):
    twins = Twins(mlp(device), outputs="view")
    *_, second, third = run(twins, device=device)
    assert second.data_ptr() == third.data_ptr()
    with torch.enable_grad():
        for _ in range(4):
            for out in twins.both(torch.randn(3, 4, device=device)):
                out.square().sum().backward()
        twins.assert_same_gradients()
        stale = twins.fast(torch.randn(3, 4, device=device)).detach().requires_grad_().square()
        twins.fast(torch.randn(3, 4, device=device))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.sum().backward()


def test_views_are_not_overwritten_within_one_call_of_the_model(device):
    def inner(x):
        torch._dynamo.graph_break()
        return x.sin()

    twins = Twins(lambda x: inner(x) - inner(x * 2), outputs="view")
    run(twins, 5, device=device)
    assert twins.stats.replays >= 9


@pytest.mark.parametrize("buffer", [lambda x, one: x, lambda x, one: one, lambda x, one: one[:2]])
def test_a_buffer_that_would_give_wrong_results_is_refused(buffer):
    one = torch.empty(4)

    class Careless(tq.CUDAGraphRunner):
        def static_buffer(self, port, tensor):
            return buffer(tensor, one)

    twins = Twins(lambda x, y: x - y, runner=Careless())
    with pytest.warns(tq.QuiltWarning, match="static_buffer"):
        for _ in range(3):
            twins.agree(torch.randn(4), torch.randn(4))


@pytest.mark.parametrize("share_pool", [True, False])
def test_captures_share_a_pool_unless_told_not_to(device, share_pool):
    twins = Twins(mlp(device), dynamic=True, share_pool=share_pool)
    for rows in (5, 6, 5):
        run(twins, 2, rows, device)
    assert len({capture.pool for capture in twins.runner.cache.values()}) == (
        1 if share_pool else 2
    )


class Watching(tq.CUDAGraphRunner):
    def __init__(self, refused=None, **options):
        super().__init__(**options)
        self.refused, self.buffers, self.captured = refused, [], []

    def can_capture(self, node):
        return node.target is not self.refused and super().can_capture(node)

    def static_buffer(self, port, tensor):
        buffer = torch.empty_like(tensor)
        self.buffers.append(weakref.ref(buffer.untyped_storage()))
        return buffer

    def capture(self, region, args, static_mask):
        self.captured.append(region.name)
        return super().capture(region, args, static_mask)


def test_a_plain_subclass_overrides_the_three_methods(device):
    twins = Twins(mlp(device), runner=Watching(aten.tanh.default))
    run(twins, 4, device=device)
    assert twins.runner.captured == ["g0.inf.r0", "g0.inf.r2"] and len(twins.runner.buffers) == 2
    assert "Watching.can_capture" in twins.fast.regions["g0.inf.r1"].data["capture"]["reason"]


def test_a_subclass_may_change_the_mask(device):
    class CopyAll(tq.CUDAGraphRunner):
        def capture(self, region, args, static_mask):
            return super().capture(region, args, [False] * len(args))

    twins = Twins(mlp(device), runner=CopyAll())
    run(twins, 5, device=device)
    assert not any(twins.runner.static_masks["g0.inf.r0"]) and twins.stats.captures == 1


@pytest.mark.parametrize("how", ["clear", "drop"])
def test_memory_is_freed_and_results_stay(device, how):
    twins = Twins(mlp(device), runner=Watching())
    run(twins, device=device)
    got, wanted = twins.both(torch.randn(3, 4, device=device))
    if how == "clear":
        twins.runner.clear()
    else:
        del twins.fast
        gc.collect()
    assert not twins.runner.cache and [buffer() for buffer in twins.runner.buffers] == [None]
    assert_close(got, wanted)


def test_a_runner_is_copied_as_its_options_and_serves_two_models():
    runner = tq.CUDAGraphRunner(max_captures=1, copied=["input"])
    first, second = Twins(mlp(), runner=runner), Twins(mlp(), runner=runner)
    for _ in range(4):
        run(first, 1), run(second, 1)
    assert first.stats.replays == second.stats.replays == 3 and len(runner.cache) == 2
    rebuilt = tq.CUDAGraphRunner(**json.loads(json.dumps(runner.options())))
    for twin in (rebuilt, copy.deepcopy(runner), pickle.loads(pickle.dumps(runner))):
        assert twin == runner and not twin.cache and not twin.regions


class Failing(tq.CUDAGraphRunner):
    def capture(self, region, args, static_mask):
        raise MemoryError("no room")


def test_a_failed_capture_is_counted_and_warns_once(device):
    twins = Twins(mlp(device), runner=Failing())
    with pytest.warns(tq.QuiltWarning, match=r"g0.inf.r0.*MemoryError: no room") as caught:
        run(twins, 5, device=device)
    assert (len(caught), twins.stats.fallbacks, twins.stats.captures) == (1, 4, 0)
    with pytest.raises(tq.QuiltError, match=r"no room.*strict=True"):
        run(Twins(mlp(device), runner=Failing(strict=True)), 2, device=device)


def test_a_pass_after_the_runner_is_not_skipped():
    doubled = Wrap(lambda region, inner: lambda *args: [out * 2 for out in inner(*args)])
    fast = tq.compile(
        lambda x: x.sin().cos(), [tq.SplitAt(aten.sin.default), tq.CUDAGraphRunner(), doubled]
    )
    for _ in range(4):
        x = torch.randn(4)
        assert_close(fast(x), (x.sin() * 2).cos() * 2)
    assert fast.stats.captures == 2


def test_a_pass_can_keep_a_region_out(device):
    def keep_out(region, inner):
        region.data["no_capture"] = "it logs" if region.name.endswith("r1") else None
        return inner

    twins = Twins(mlp(device), [tq.SplitAt(aten.tanh.default), Wrap(keep_out)])
    run(twins, device=device)
    assert [key.region for key in twins.runner.cache] == ["g0.inf.r0", "g0.inf.r2"]
    assert twins.fast.regions["g0.inf.r1"].data["capture"]["reason"] == "it logs"


def test_checking_mode_passes_a_sound_model_and_changes_nothing(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)).to(device)
    twins = Twins(model, check=True)
    with torch.enable_grad():
        for _ in range(4):
            for out in twins.both(torch.randn(6, 4, device=device)):
                out.square().sum().backward()
    assert_close(twins.model.state_dict(), twins.eager.state_dict())
    assert twins.stats.replays == 6


def test_checking_mode_names_the_first_region_and_port_that_differ(device):
    scale = [1.0]

    def reads_python_state(region, inner):
        def scaled(*args):
            return [out * scale[0] for out in inner(*args)]

        scaled.transparent = True
        return inner if region.name.endswith("r0") else scaled

    twins = Twins(
        mlp(device), [tq.SplitAt(aten.tanh.default), Wrap(reads_python_state)], check=True
    )
    run(twins, device=device)
    scale[0] = 2.0
    with pytest.raises(tq.QuiltError, match=r"g0\.inf\.r1.*output tanh is off by"):
        twins.fast(torch.randn(3, 4, device=device))
