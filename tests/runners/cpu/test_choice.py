"""Kernels are timed once, aside from the caller's work, and the choice is kept."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchquilt as tq
from tests.runners.cpu.test_native_kernels import flash, prefer, replayed
from torchquilt.runners.cpu import choice
from torchquilt.runners.cpu.kernel import Kernel
from torchquilt.runners.cpu.library import library


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch):
    if library.load() is None:
        pytest.skip("needs a C compiler")
    monkeypatch.setattr(choice, "_chosen", {})


@pytest.fixture
def race(monkeypatch, tmp_path):
    """Chooses between rivals that take the given seconds, by a clock that only they move."""
    now = [0.0]
    monkeypatch.setattr(choice, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(choice, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(seconds):
        each = itertools.cycle(seconds) if isinstance(seconds, list) else itertools.repeat(seconds)
        return lambda: now.__setitem__(0, now[0] + next(each))

    def run(*, new_process=False, **seconds):
        if new_process:
            choice._chosen.clear()
        trials = {name: taking(each) for name, each in seconds.items()}
        return choice.fastest("work", list(seconds), lambda: trials)

    return run


def test_a_later_rival_must_win_clearly(race):
    assert race(a=1.05, b=1) == "a"
    assert race(c=2, d=1.05, e=1) == "d"
    assert race(f=[50, 1, 1, 1], g=2) == "f"


def test_the_choice_is_kept_for_this_processor(race, monkeypatch):
    assert race(a=2, b=1) == race(a=1, b=2) == race(a=1, b=2, new_process=True) == "b"
    monkeypatch.setattr(choice, "_machine", lambda: "another")
    assert race(a=1, b=2) == "b"
    assert race(a=1, b=2, new_process=True) == "a"


def test_a_noisy_choice_lasts_only_for_its_process(race):
    assert race(a=2, b=[1] + [9] * 20) == race(a=1, b=2) == "b"
    assert race(a=1, b=2, new_process=True) == "a"


def test_a_damaged_choice_is_made_again(race, tmp_path):
    race(a=2, b=1)
    [path] = (tmp_path / "cpu" / "choices").iterdir()
    path.write_bytes(b"\xff")
    assert race(a=1, b=2, new_process=True) == "a"


def test_deterministic_algorithms_take_no_timing(race, monkeypatch):
    race(a=2, b=1)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert race(a=2, b=1, new_process=True) == "a"


def test_timing_leaves_no_trace_in_a_recording_or_the_random_state(monkeypatch, tmp_path):
    timed = []

    def run_once(trials):
        timed.extend(trial() for trial in trials.values())
        return dict.fromkeys(trials, 1), True

    monkeypatch.setattr(choice, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(choice, "_race", run_once)
    image = torch.randn(1, 30, 30, 16).permute(0, 3, 1, 2)
    for case in [
        (torch.mm, torch.randn(20, 512), torch.randn(512, 512).T),
        (torch.mm, torch.randn(512, 20).T, torch.randn(512, 512)),
        (torch.mm, torch.randn(12, 512).bfloat16(), torch.randn(512, 512).bfloat16()),
        (flash, *torch.randn(3, 1, 1, 70, 8).half()),
        (torch.conv2d, image, torch.randn(64, 3, 3, 16).permute(0, 3, 1, 2)),
    ]:
        state = torch.get_rng_state()
        timed.clear()
        replayed(*case)
        assert len(timed) > 1
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("bits", "names"), [(8, ["digits", "stream", "broadcast"]), (4, ["nibbles"])]
)
@torch.no_grad()
def test_checking_mode_runs_the_kernel_that_was_chosen(monkeypatch, bits, names):
    layer, x, kernels = (
        nn.Linear(256, 256, bias=False),
        torch.randn(20, 256),
        library.load().kernels,
    )
    for name in filter(kernels.get, names):
        prefer(monkeypatch, name)
        runner = tq.CUDAGraphRunner(check=True, strict=True)
        fast = tq.compile(layer, [tq.QuantizeWeights(bits=bits), tq.Inductor(), runner])
        for _ in range(3):
            assert (fast(x) - layer(x)).norm() < 2 ** (1 - bits) * layer(x).norm()
        [capture] = runner.cache.values()
        launched = [step.function for step in capture.recording.steps]
        assert kernels[name] in launched and {type(each) for each in launched} == {Kernel}
        assert fast.stats.replays == 2
