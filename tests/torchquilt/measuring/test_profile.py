import itertools
import json
from xml.etree import ElementTree

import pytest
import torch

import torchquilt as tq
from tests import models
from tests.torchquilt.measuring.subjects import Net
from torchquilt.measuring import timeline


def rows(profile):
    return {row["region"]: row for row in profile.to_records()}


def passes():
    return [tq.ShareRepeats(), tq.CUDAGraphRunner()]


def test_there_is_a_row_per_region_forward_and_backward_and_they_add_up(device):
    fast, x = tq.compile(Net().to(device), passes()), torch.randn(2, 8, device=device)
    for _ in range(4):
        fast(x).sum().backward()
        fast.zero_grad()
    profile = tq.profile(fast, x)
    assert list(rows(profile)) == [*fast.regions, "copies", "overhead", "backward overhead"]
    assert all(row["seconds"] > 0 for row in profile)
    assert sum(row["share"] for row in profile) == pytest.approx(1)
    assert sum(row["seconds"] for row in profile) == pytest.approx(profile.seconds)
    assert json.loads(json.dumps(profile.to_records())) == profile.to_records()


@pytest.mark.parametrize("stack", [passes, lambda: passes()[:1]], ids=["captured", "plain"])
@torch.no_grad()
def test_time_goes_to_the_region_that_takes_it(stack, monkeypatch):
    """On a clock that ticks once per reading, and a thousand times in one region."""
    ticks = itertools.count()
    monkeypatch.setattr(timeline.time, "perf_counter", lambda: float(next(ticks)))

    @tq.transform(stage=tq.Stage.COMPILE)
    def slow(program):
        region = program.regions["g0.inf.r1"]
        inner = tq.to_callable(region)
        tq.replace_callable(
            region, lambda *args: ([*itertools.islice(ticks, 1000)], inner(*args))[1]
        )
        return program

    fast = tq.compile(Net(), sorted([*stack(), slow], key=lambda each: each.stage))
    profile = tq.profile(fast, torch.randn(2, 8))
    assert rows(profile)["g0.inf.r1"]["seconds"] == pytest.approx(1000, rel=0.05)
    assert profile.seconds == 1001 and "backward overhead" not in rows(profile)
    assert ("copies" in rows(profile)) == (stack is passes)
    boxes = ElementTree.fromstring(profile.to_svg()).iterfind(".//{*}g")
    heat = {
        box.findtext("{*}title"): float(box.find("{*}rect").get("fill-opacity")) for box in boxes
    }
    assert max(heat, key=heat.get).startswith("g0.inf.r1: layers.1")


@torch.no_grad()
def test_bytes_are_those_of_this_call_in_the_graph_that_it_really_runs():
    fast = tq.compile(Net(), passes())
    fast(torch.randn(2, 8)), fast(torch.randn(3, 8))
    found = rows(tq.profile(fast, torch.randn(50, 8)))
    assert found["g1.inf.r3"]["bytes"] == 4 * (50 * 8 + 8 * 4 + 4 + 50 * 4)
    assert found["copies"]["bytes"] == 4 * (50 * 8 + 50 * 4)
    assert not any(name.startswith("g0") for name in found)


def test_a_method_that_calls_the_model_many_times_is_profiled_whole():
    model, inputs = models.llama(1)
    fast, tokens = tq.compile(model.eval(), [tq.CUDAGraphRunner()]), inputs()["input_ids"]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "use_cache": True, "do_sample": False}
    profile = tq.profile(fast.generate, tokens, cache_implementation="static", **options)
    assert len({name.partition(".")[0] for name in rows(profile) if "." in name}) > 1
    assert fast.stats.traces == 0


@torch.no_grad()
def test_torchs_profiler_names_the_regions_with_no_pass_for_it(device):
    fast, x = tq.compile(Net().to(device), passes()), torch.randn(2, 8, device=device)
    for call in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            result = fast(x)
        torch.testing.assert_close(result, fast.original(x))
        names = [event.name for event in profiler.events() if event.name.startswith("g0.")]
        # One CUDA graph is one launch. While it is captured, its regions run too.
        inside = [] if device.type == "cuda" and call == 2 else list(fast.regions)
        assert names == ["g0.inf.r0-r3", *inside]
    assert fast.stats.replays == 2
