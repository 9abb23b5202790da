"""Compiling leaves the process as it was, whether it is concurrent, fails or is interrupted."""

import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from torchquilt._compat import dynamo, lock
from torchquilt.front.tracing import handlers
from torchquilt.guards.extract import Extraction

ABSENT = object()


def stack(width):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*blocks)


def train(width, transforms, before_backward=lambda: None):
    model, x = stack(width), torch.randn(2, width)
    loss = tq.compile(model, transforms)(x).sum()
    before_backward()
    weights = list(model.parameters())
    assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(model(x).sum(), weights))


def state_of_torch():
    """Every function in torch's modules and classes, its settings, and its modes."""
    state = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != "torch" or module is None:
            continue
        for key, value in list(vars(module).items()):
            is_class = issubclass(type(value), type)
            if is_class and value.__module__ == name:
                members = vars(value).items()
                state.update({(name, key, k): v for k, v in members if type(v) is type(stack)})
            if type(value) is type(stack):
                state[name, key] = value
    for config in (torch._dynamo.config, torch._inductor.config, torch._functorch.config):
        state.update({(config.__name__, k): repr(v) for k, v in config.get_config_copy().items()})
    state["sizes seen",] = id(dynamo.pgo._CODE_STATE)
    state["modes",] = (
        *(gc.isenabled(), torch.is_grad_enabled(), torch.compiler.is_compiling()),
        *(torch.fx._symbolic_trace._is_fx_tracing_flag, dynamo.dispatch_modes()),
        *(dynamo.function_modes(), dynamo.TracingContext.try_get(), lock.is_compiling_here()),
        dynamo.set_eval_frame(None),
    )
    return state


def changed_since(before):
    now = state_of_torch()
    return [key for key, value in before.items() if now.get(key, ABSENT) != value]


@pytest.fixture(scope="module")
def _warm():
    """torch patches itself for good when its compiler is first used."""
    train(3, None)


@pytest.fixture
def before(_warm):
    return state_of_torch()


class Calling(tq.Transform):
    """Calls ``action`` in the middle of a compile."""

    def __init__(self, action, stage, direction):
        self.action, self.stage, self.direction = action, stage, direction

    def apply(self, program):
        if program.direction == self.direction:
            self.action()
        return program


def raising(error):
    def action(*_, **__):
        raise error

    return action


def test_the_record_of_torch_shows_a_patch(before):
    with dynamo.replaced(nn.Module, "__call__", lambda: None):
        assert ("torch.nn.modules.module", "Module", "__call__") in changed_since(before)
    assert changed_since(before) == []


def test_concurrent_compiles_and_first_backwards_leave_torch_as_it_was(before):
    barrier = threading.Barrier(2, timeout=300)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda width: train(width, None, barrier.wait), (4, 5)))
    assert changed_since(before) == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("stage", "direction"),
    [(tq.Stage.REWRITE, "traced"), (tq.Stage.PARTITION, "fwd"), (tq.Stage.PARTITION, "bwd")],
)
def test_a_compile_that_stops_in_a_pass_leaves_torch_as_it_was(before, error, stage, direction):
    with pytest.raises(tq.TransformError if error is ValueError else error):
        train(4, [Calling(raising(error), stage, direction), tq.ShareRepeats()])
    assert changed_since(before) == []


def test_an_interrupted_trace_leaves_torch_as_it_was_and_the_next_call_compiles(before):
    model, x = stack(4), torch.ones(2, 4)
    fast = tq.compile(model, [tq.ShareRepeats()])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(handlers, "_is_handled", raising(KeyboardInterrupt))
        fast(x)
    assert changed_since(before) == []
    assert_close(fast(x), model(x))
    assert (fast.stats.traces, fast.stats.fallbacks) == (1, 0)


def test_a_bug_of_ours_is_named_as_one(monkeypatch):
    monkeypatch.setattr(Extraction, "translate", None)
    with pytest.warns(tq.QuiltWarning, match=r"a bug in torchquilt at extract.py:\d+.*TypeError"):
        assert_close(tq.compile(lambda x: x + 1, [])(torch.ones(1)), torch.full((1,), 2.0))


def test_a_failure_of_torchs_is_not_named_as_ours(monkeypatch):
    monkeypatch.setattr(dynamo.OutputGraph, "compile_subgraph", None)
    with pytest.warns(tq.QuiltWarning, match="tracing failed"):
        tq.compile(lambda x: x + 1, [])(torch.ones(1))


def test_with_fullgraph_the_models_error_is_not_a_graph_break():
    def function(x):
        raise KeyError("the model's own")

    with pytest.raises(KeyError, match="the model's own"):
        tq.compile(function, [], fullgraph=True)(torch.ones(1))


def test_torch_compile_works_on_code_that_a_live_model_of_ours_has_traced():
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y

    x, ours = torch.ones(2), tq.compile(function, [])
    assert_close(ours(x), function(x))
    assert_close(torch.compile(function, backend="eager")(x), function(x))
    assert_close(ours(x), function(x))
    assert ours.stats.traces == 2


def in_child(action):
    """Whether ``action`` returns true, in time, in a forked process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside other threads
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def compiles():
    fast = tq.compile(lambda x: x + 1, [])
    return fast(torch.ones(1)).item() == 2 and fast.stats.traces == 1


def test_a_child_forked_during_another_threads_compile_has_torch_unpatched(before):
    reached = threading.Event()

    def linger():
        reached.set()
        threading.Event().wait(0.5)

    fast = tq.compile(lambda x: x * 2, [Calling(linger, tq.Stage.PARTITION, "inf")])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fast, torch.ones(1))
        assert reached.wait(300)
        assert in_child(lambda: changed_since(before) == [] and compiles())


def test_a_child_gets_a_new_lock_if_the_fork_could_not_wait_for_it(_warm, monkeypatch):
    monkeypatch.setattr(lock, "FORK_PATIENCE", 0.01)
    with ThreadPoolExecutor(1) as holder:
        holder.submit(lock.compile_lock().acquire).result()
        try:
            assert in_child(compiles)
        finally:
            holder.submit(lock.compile_lock().release).result()


def test_a_script_that_fails_prints_its_own_traceback_alone():
    script = """
import torch, torchquilt as tq
fast = torch.nn.Module.kept = tq.compile(torch.nn.Linear(2, 2), [tq.CUDAGraphRunner()])
[fast(torch.ones(2)) for _ in range(3)]
raise ValueError("the script's own")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.endswith("ValueError: the script's own\n")
