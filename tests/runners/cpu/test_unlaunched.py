"""A recording leaves its kernels unlaunched, unless something needs what they compute."""

import random

import pytest
import torch

from tests.runners.cpu.test_driver import check_replays, record
from torchquilt.runners.cpu import kernel
from torchquilt.runners.cpu.library import library
from torchquilt.runners.cpu.operators import Operators

SEEN = []


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    if library.load() is None:
        pytest.skip("needs a C compiler")
    found, launch = [], kernel.launch
    monkeypatch.setattr(kernel, "launch", lambda *args: found.append(1) or launch(*args))
    SEEN.clear()
    return found


@torch.library.custom_op("test_unlaunched::watch", mutates_args=())
def watch(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(x.clone())
    return x + 1


def square(x, out=None):
    """Positive on the diagonal, where made-up zeros are not."""
    out = kernel.empty_strided((4, 4), (4, 1), x.dtype) if out is None else out
    return Operators().mm(x, x.T, out=out)


STEPS = {
    "kernel": lambda x, state: square(x.tanh() + 2 * torch.eye(4)),
    "kernel into an input": lambda x, state: square(x.tanh(), state).clone(),
    "read that input": lambda x, state: x + state.mul_(0.5),
    "draw": lambda x, state: torch.dropout(x, 0.5, True),
    "choose": lambda x, state: x[(x != 0).any() * 9 - 9 + torch.arange(4)],
    "fail on zeros": lambda x, state: x + torch.multinomial(x.abs() + (x != 0).any(), 1),
    "watch": lambda x, state: watch(x),
}


def test_kernels_between_operators_are_only_noted(launches):
    recording = record(lambda x: [square(square(x).tanh()) + 1], x := torch.randn(4, 4))
    assert not launches
    recording.replay()
    torch.testing.assert_close(recording.outputs, [square(square(x).tanh()) + 1])


@pytest.mark.parametrize("seed", range(40))
def test_nothing_shows_that_a_kernel_was_left_out(seed):
    names = random.Random(seed).choices(list(STEPS), weights=[3, 1, 1, 1, 1, 1, 1], k=4)

    def function(x, state):
        for name in names:
            x = STEPS[name](x, state)
        return [x]

    x, state = torch.randn(2, 4, 4).unbind()
    function(x, state.clone())
    wanted, SEEN[:] = list(SEEN), []
    record(function, x.clone(), state.clone())
    assert len(SEEN) == len(wanted)
    if not {"draw", "fail on zeros"} & {*names}:  # a recording draws other numbers
        torch.testing.assert_close(SEEN, wanted)
    check_replays(function, x.clone(), state.clone())


@pytest.mark.parametrize("op", [torch.poisson, torch.matrix_exp, torch.det])
def test_an_operator_that_may_loop_on_its_values_gets_the_real_ones(op, launches):
    record(lambda x: [op(square(x).abs())], torch.randn(4, 4))
    assert launches
