"""Python's own state is never frozen into a trace: each call reads it as eager would."""

import collections
import contextlib
import functools
import io
import os
import random

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("ignore:.*nothing was compiled")
NAME = "TORCHQUILT_TEST_SETTING"


def readers():
    """Functions of a tensor that read some state, and what changes that state between calls."""
    own, table, order = random.Random(1), {}, {"a": 1, "b": 2}
    used = collections.OrderedDict.fromkeys(range(3))
    projection = functools.cache(lambda n: torch.randn(n))
    total = functools.cache(lambda: torch.zeros(2))
    log = functools.cache(lambda name: [])
    setting = functools.cache(lambda name: int(os.environ.get(name, 0)))

    class Holder:
        @functools.lru_cache  # noqa: B019
        def size(self):
            return len(table)

    holder = Holder()

    def caught(x):
        try:
            return x + table[2]
        except KeyError:
            return x - 1

    def change(step):
        os.environ[NAME] = str(step)
        table[step] = step
        first = next(iter(order))
        order[first] = order.pop(first)
        if step == 2:
            setting.cache_clear()

    return change, {
        "randint": lambda x: x + random.randint(0, 99),
        "uniform": lambda x: x * random.uniform(0, 1),
        "own generator": lambda x: x + own.randint(0, 99),
        "numpy": lambda x: x + torch.from_numpy(numpy.random.randn(2)),
        "getenv": lambda x: x + int(os.getenv(NAME, "7")),
        "environ.get": lambda x: x + int(os.environ.get(NAME, "7")),
        "in environ": lambda x: x + (NAME in os.environ),
        "caught KeyError": caught,
        "order of a dict": lambda x: x + next(iter({**order}.values())),
        "reordered": lambda x: (used.move_to_end(next(iter(used))), x + next(iter(used)))[1],
        "cached draw": lambda x: torch.rand(2) + x * projection(2),
        "cached tensor": lambda x: x + total().add_(1),
        "cached list": lambda x: (log("a").append(0), x + len(log("a")))[1],
        "cached constant": lambda x: x + setting(NAME),
        "cached method": lambda x: x + holder.size(),
    }


@pytest.mark.parametrize("name", readers()[1])
def test_state_is_read_as_in_eager(name, monkeypatch):
    results = []
    for wrap in (lambda f: f, lambda f: tq.compile(f, [])):
        monkeypatch.setenv(NAME, "")
        monkeypatch.delenv(NAME)
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        change, functions = readers()
        function, outputs = wrap(functions[name]), []
        for step in range(5):
            outputs.append(function(torch.ones(2)))
            change(step)
        results.append([*outputs, random.random(), numpy.random.rand(), torch.rand(1)])
    assert_close(*results)
    assert function.stats.traces > 0


@functools.cache
def gain(text, power=1):
    return len(text) ** power


def gained(x):
    return x * gain("{0}", power=2)


def test_a_cached_constant_costs_no_graph_break_and_can_be_saved():
    fast, x, file = tq.compile(gained, [], fullgraph=True), torch.ones(2), io.BytesIO()
    assert_close([fast(x), fast(x)], [x * 9] * 2)
    assert fast.stats.traces == 1
    fast.save(file)
    assert_close(tq.load(file.getvalue())(x), x * 9)


def test_with_fullgraph_a_cached_tensor_is_warned_of_by_line():
    ones = functools.cache(lambda: torch.ones(2))
    fast = tq.compile(lambda x: x + ones(), [], fullgraph=True)
    with pytest.warns(tq.QuiltWarning, match=r"in a cache \(test_python_state.py:\d+\)"):
        assert_close(fast(torch.ones(2)), torch.full((2,), 2.0))


def test_the_order_of_keywords_is_the_callers():
    fast = tq.compile(lambda **parts: torch.cat(list(parts.values())), [])
    a, b = torch.ones(1), torch.zeros(1)
    assert [fast(a=a, b=b).tolist(), fast(b=b, a=a).tolist()] == [[1, 0], [0, 1]]


@pytest.mark.parametrize("front", ["tq", "torch"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_global_hook_runs_for_as_long_as_it_is_registered(kind, front):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    torch.compiler.reset()
    fast = tq.compile(model, []) if front == "tq" else torch.compile(model, backend=tq.backend([]))
    before = [fast(x), fast(x)][1]

    def hook(module, args, *output):
        return (output or args)[0] * 4 if isinstance(module, nn.Linear) else None

    with getattr(nn.modules.module, f"register_module_{kind}_hook")(hook):
        assert_close(fast(x), model(x))
        assert not torch.equal(model(x), before)
    assert_close(fast(x), before)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@torch.no_grad()
def test_jit_trace_sees_the_ops_and_not_a_replay():
    model, x = nn.Linear(2, 2).requires_grad_(False), torch.ones(2)
    fast = tq.compile(model, [tq.CUDAGraphRunner()])
    for _ in range(3):
        fast(x)
    assert fast.stats.replays > 0
    with pytest.warns(tq.QuiltWarning, match="torch.jit.trace"):
        traced = torch.jit.trace(lambda x: x + fast(x), (x,))
    assert_close(traced(-3 * x), -3 * x + model(-3 * x))


def jittered(a):
    try:
        return torch.linalg.cholesky(a * 2)
    except torch.linalg.LinAlgError:
        return a + 5


def factor(a):
    return torch.linalg.cholesky(a * 2)


def in_a_callee(a):
    try:
        try:
            with torch.no_grad():
                return factor(a)
        finally:
            a = a + 1
    except KeyError:
        return a
    except (ValueError, RuntimeError):
        return a * 3


def bare(a):
    try:
        return a[(a[0] * 5 - 5).long()]
    except:  # noqa: E722
        return a


def suppressed(a):
    with contextlib.suppress(RuntimeError):
        a = torch.linalg.cholesky(a)
    return a * 2


@pytest.mark.parametrize("function", [jittered, in_a_callee, bare, suppressed])
def test_an_ops_error_reaches_the_models_own_handler(function):
    fast, good = tq.compile(function, []), torch.ones(2, 2) * 0.9 + torch.eye(2) * 0.1
    for a in (good, -good, good):
        assert_close(fast(a), function(a))


@pytest.mark.parametrize("op", [torch.linalg.cholesky, torch.linalg.inv])
@pytest.mark.parametrize("grad", [False, True])
def test_a_factorisation_that_fails_raises(op, grad, device):
    fast = tq.compile(lambda a: op(a * 2), ["CUDAGraphRunner"])
    good = torch.eye(2, device=device, requires_grad=grad)
    for _ in range(3):
        assert_close(fast(good), op(good * 2))
        if grad:
            assert_close(*(torch.autograd.grad(y.sum(), good) for y in (fast(good), op(good * 2))))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.zeros(2, 2, device=device, requires_grad=grad))
    assert fast.stats.traces == 1


def test_a_handler_that_no_op_can_reach_costs_no_graph_break():
    def function(a):
        try:
            a = torch.linalg.cholesky(a)
        except (TypeError, KeyError):
            return None
        finally:
            a = a * 2
        try:
            return a.sin()[0]
        except Exception:
            return None

    fast = tq.compile(function, [])
    assert_close(fast(torch.eye(2)), function(torch.eye(2)))
    assert (fast.stats.traces, fast._scope.traces) == (1, [])


def test_with_fullgraph_a_handler_is_warned_of_by_line():
    line = jittered.__code__.co_firstlineno + 2
    with pytest.warns(tq.QuiltWarning, match=f"catches errors .*test_python_state.py:{line}"):
        tq.compile(jittered, [], fullgraph=True)(torch.eye(2))


@pytest.mark.parametrize("appends", [False, True])
def test_a_deque_keeps_its_bound(appends):
    def smoothed(x, recent):
        if appends:
            recent.append(x)
        return x * sum(recent) * (recent.maxlen or 7)

    results = []
    for function in (smoothed, tq.compile(smoothed, [])):
        queues = [collections.deque([torch.ones(2)], bound) for bound in (None, 2, 3)]
        results.append([function(torch.ones(2) * i, q) for i in range(3) for q in queues])
    assert_close(*results)


@pytest.mark.parametrize("escapes", ["returned", "in a tuple", "over a break"])
def test_a_generator_computes_when_it_is_asked(escapes):
    def multiples(x):
        each = (x * i for i in (2, 3))
        if escapes == "over a break":
            torch._dynamo.graph_break()
        return (each,) if escapes == "in a tuple" else each

    x = torch.ones(2)
    each = tq.compile(multiples, [])(x)
    each = each[0] if escapes == "in a tuple" else each
    assert_close(next(each), x * 2)
    x.add_(1)
    assert_close(next(each), x * 3)


class Weights:
    def __init__(self):
        self.first = 2.0


@pytest.mark.parametrize(
    "read",
    [
        lambda own: sum(vars(own).values()),
        lambda own: sum(value for _, value in own.__dict__.items()),
        lambda own: len(vars(own)),
    ],
    ids=["values", "items", "length"],
)
def test_a_loop_over_attributes_sees_one_that_is_added_later(read):
    own, x = Weights(), torch.ones(2)
    fast = tq.compile(lambda x: x * read(own), [])
    assert torch.equal(fast(x), x * read(own))
    own.second = 3.0
    assert torch.equal(fast(x), x * read(own))
    assert fast.stats.traces == 2


@pytest.mark.parametrize("caller", ["model", "function", "after a break"])
def test_a_global_that_is_defined_later_hides_the_builtin(caller):
    source = "def scale(x): return x * max(2, 3)\ndef late(x): print(end=''); return x * max(2, 3)"
    exec(source, space := {"__name__": "notebook"})

    class Model(nn.Module):
        def forward(self, x):
            return space["scale"](x)

    called = {"model": Model(), "function": space["scale"], "after a break": space["late"]}
    fast, x = tq.compile(called[caller], []), torch.ones(2)
    assert [fast(x).tolist() for _ in range(3)] == [[3, 3]] * 3
    space["max"] = min
    assert fast(x).tolist() == [2, 2]


@pytest.mark.parametrize("name", ["__call__", "_call_impl", "__getattr__"])
def test_a_patch_of_every_module_is_followed(name, monkeypatch):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2)
    fast, plain = tq.compile(model, []), getattr(nn.Module, name)

    def doubled(module, *args):
        result = plain(module, *args)
        return result * 2 if type(module) is nn.Linear else result

    before = [fast(x) for _ in range(3)][-1]
    monkeypatch.setattr(nn.Module, name, doubled)
    assert not torch.equal(model(x), before)
    assert_close(fast(x), model(x))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_of_constants_gives_its_weights_no_gradient():
    inner, outer = nn.Linear(2, 2), nn.Linear(2, 2)
    fast = tq.compile(lambda x: outer(checkpoint(inner, x, use_reentrant=True)).sum(), [])
    fast(torch.ones(2)).backward()
    assert inner.weight.grad is None
    assert outer.weight.grad is not None
