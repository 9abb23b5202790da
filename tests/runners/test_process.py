"""Captures and replays leave other threads and child processes as they were."""

import os
import signal
import threading
import time

import pytest
import torch
from torch import nn

from tests.runners.twins import Twins, mlp, run


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_a_child_that_is_forked_during_a_replay_can_call_the_model():
    twins, inside, leave = Twins(mlp()), threading.Event(), threading.Event()
    run(twins)
    [capture] = twins.runner.cache.values()
    capture.recording.replay = lambda: (inside.set(), leave.wait())
    thread = threading.Thread(target=torch.no_grad()(twins.fast), args=[torch.randn(3, 4)])
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            run(twins)
            os._exit(twins.stats.replays != 5)
        finally:
            os._exit(2)
    leave.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: nn.functional.dropout(x, 0.5),
        lambda x: torch.rand(x.shape) + torch.randn_like(x),
        lambda x: x[torch.randperm(len(x))] + torch.randint(5, x.shape),
        lambda x: torch.bernoulli(x.sigmoid()) + torch.multinomial(x.softmax(-1), 1),
    ],
)
@torch.no_grad()
def test_a_capture_never_rewinds_the_generator_under_another_thread(draw):
    twins, x = Twins(lambda x: draw(x) @ x.t() @ x), torch.randn(1500, 300)
    twins.agree(x)
    seen, done = [], threading.Event()

    def keep_drawing():
        while not done.is_set():
            seen.append(torch.randint(2**62, ()).item())
            time.sleep(0.0002)

    thread = threading.Thread(target=keep_drawing)
    thread.start()
    twins.fast(x)
    done.set()
    thread.join()
    assert twins.stats.captures == 1 and len(seen) == len(set(seen))
    twins.agree(x)
