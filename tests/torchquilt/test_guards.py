"""Whatever a trace read may change between calls, and the next call must notice."""

import copy
import random
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from torchquilt._compat import dynamo
from torchquilt.guards import watch
from torchquilt.runners import stamps

SHIFT = 1.0
TABLE = {"gain": 2.0}


def squash(x):
    return x.tanh()


class Settings:
    def __init__(self):
        self.flip = False

    @property
    def sign(self):
        return -1 if self.flip else 1


class Flipped(Settings):
    sign = -1


class Base(nn.Module):
    floor = 0

    def lift(self, x):
        return x + self.floor

    @classmethod
    def rise(cls):
        return 0


class Layer(Base):
    power = 1

    def __init__(self, settings):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.ReLU()
        self.register_buffer("offset", torch.zeros(4))
        self.settings, self.order, self.scale = settings, [0, 1], 1

    def forward(self, x, bias=0):
        y = self.act(self.fc(x)) ** self.power * self.scale * self.settings.sign + self.offset
        y = y + self.extra if hasattr(self, "extra") else y
        y = self.lift(y).clone() + self.rise() + (0 if self.settings else -3)
        return squash(y + SHIFT * TABLE["gain"] + self.order[0] + bias + self.training)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = Settings()
        self.layers = nn.ModuleList(Layer(self.settings) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) - 0.9
        return x


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 20


def changes(patch):
    """Each takes the model and one of its layers."""
    this = globals()
    return {
        "attribute": lambda m, layer: setattr(layer, "scale", layer.scale - 2),
        "whole dict": lambda m, layer: object.__setattr__(
            layer, "__dict__", vars(layer) | {"scale": -1}
        ),
        "new attribute": lambda m, layer: setattr(layer, "extra", -3),
        "class attribute": lambda m, layer: patch.setattr(Layer, "power", 0),
        "shadowed class attribute": lambda m, layer: setattr(layer, "power", 0),
        "property": lambda m, layer: setattr(m.settings, "flip", not m.settings.flip),
        "own settings": lambda m, layer: (
            setattr(layer, "settings", Settings()),
            setattr(layer.settings, "flip", True),
        ),
        "own settings' class": lambda m, layer: setattr(layer, "settings", Flipped()),
        "list item": lambda m, layer: layer.order.insert(0, -2),
        "global": lambda m, layer: patch.setitem(this, "SHIFT", 0.25),
        "global dict": lambda m, layer: patch.setitem(TABLE, "gain", 0.5),
        "global function": lambda m, layer: patch.setitem(this, "squash", lambda x: x.sin()),
        "function code": lambda m, layer: patch.setattr(
            squash, "__code__", (lambda x: -x).__code__
        ),
        "default": lambda m, layer: patch.setattr(Layer.forward, "__defaults__", (-2,)),
        "method": lambda m, layer: patch.setattr(Layer, "forward", lambda self, x: self.fc(x)),
        "own forward": lambda m, layer: setattr(layer.act, "forward", lambda x: x - 3),
        "inherited method": lambda m, layer: patch.setattr(Base, "lift", lambda self, x: -x),
        "overridden method": lambda m, layer: patch.setattr(Layer, "lift", lambda self, x: -2 * x),
        "overridden attribute": lambda m, layer: patch.setattr(Layer, "floor", -2),
        "class method": lambda m, layer: patch.setattr(Base, "rise", classmethod(lambda _: -3)),
        "new __call__": lambda m, layer: patch.setattr(nn.ReLU, "__call__", lambda _, x: x - 4),
        "new __bool__": lambda m, layer: patch.setattr(
            Settings, "__bool__", lambda _: False, raising=False
        ),
        "property over an attribute": lambda m, layer: patch.setattr(
            Settings, "flip", property(lambda _: True, lambda *_: None), raising=False
        ),
        "method of Tensor": lambda m, layer: patch.setattr(torch.Tensor, "tanh", lambda x: x / 9),
        "shadowed submodule": lambda m, layer: vars(layer).update(act=nn.LogSigmoid()),
        "shadowed buffer": lambda m, layer: vars(layer).update(offset=-torch.ones(4)),
        "class attribute over a buffer": lambda m, layer: patch.setattr(
            Base, "offset", -2, raising=False
        ),
        "class": lambda m, layer: setattr(layer.fc, "__class__", Doubling),
        "submodule": lambda m, layer: setattr(layer, "act", nn.LogSigmoid()),
        "parameter": lambda m, layer: setattr(layer.fc, "bias", nn.Parameter(torch.rand(4) + 1)),
        "no bias": lambda m, layer: setattr(layer.fc, "bias", None),
        "data": lambda m, layer: setattr(layer.fc.weight, "data", torch.randn(4, 4)),
        "strides": lambda m, layer: setattr(layer.fc.weight, "data", torch.randn(4, 4).t()),
        "tied": lambda m, layer: setattr(layer.fc, "weight", m.layers[0].fc.weight),
        "buffer": lambda m, layer: setattr(layer, "offset", -torch.rand(4)),
        "buffer shape": lambda m, layer: setattr(layer, "offset", -torch.ones(1)),
        "hook": lambda m, layer: layer.register_forward_hook(lambda _, args, out: -out),
        "inner hook": lambda m, layer: layer.fc.register_forward_pre_hook(lambda _, a: a[0] + 5),
        "mode": lambda m, layer: layer.train(not layer.training),
        "layer added": lambda m, layer: m.layers.append(copy.deepcopy(layer)),
        "layer replaced": lambda m, layer: m.layers.__setitem__(3, Layer(m.settings)),
    }


NAMES = list(changes(None))


@pytest.mark.parametrize("share", [True, False], ids=["traced once", "traced whole"])
@pytest.mark.parametrize("change", NAMES)
@torch.no_grad()
def test_a_change_after_compiling_is_noticed(change, share, monkeypatch):
    model, x = Stack(), torch.randn(2, 4)
    fast = tq.compile(model, [tq.ShareRepeats()] if share else [])
    before = [fast(x) for _ in range(3)][-1]
    assert any(trace.kind == "block" for trace in fast._scope.traces) == share
    changes(monkeypatch)[change](model, model.layers[3])
    assert not torch.equal(model(x), before)
    assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert fast.stats.fallbacks == 0


@pytest.mark.parametrize(
    "change", ["attribute", "whole dict", "own forward", "parameter", "hook", "overridden method"]
)
def test_a_change_is_noticed_on_a_python_whose_dictionary_versions_miss_it(change, monkeypatch):
    monkeypatch.setattr(dynamo, "dict_version", lambda _: 0)
    monkeypatch.setattr(stamps.library, "load", lambda: None)
    monkeypatch.setattr(watch, "versions_are_sound", cache(watch.versions_are_sound.__wrapped__))
    test_a_change_after_compiling_is_noticed(change, False, monkeypatch)


@settings(max_examples=5)
@given(st.lists(st.tuples(st.sampled_from(NAMES), st.integers(0, 3)), min_size=3, max_size=5))
def test_any_sequence_of_changes_is_noticed(sequence):
    model, x = Stack(), torch.randn(2, 4)
    fast = tq.compile(model, [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        for change, layer in sequence:
            changes(patch)[change](model, model.layers[layer])
            assert_close([fast(x) for _ in range(3)], [model(x)] * 3)
    assert fast.stats.replays > 0


@torch.no_grad()
def test_what_the_trace_did_not_read_may_change_freely():
    model, x = Stack(), torch.randn(2, 4)
    fast = tq.compile(model, [tq.ShareRepeats()])
    for step in range(6):
        model.step = model.layers[1].step = step
        model.layers[2].offset = torch.randn(4)
        assert_close(fast(x), model(x))
    assert fast.stats.traces == 1


@torch.no_grad()
def test_a_retrace_says_what_changed():
    model = Stack()
    fast = tq.compile(model, [tq.ShareRepeats()], dynamic=False)
    fast(torch.ones(2, 4))
    fast(torch.ones(3, 4))
    model.layers[2].scale = 5
    fast(torch.ones(3, 4))
    reasons = [trace.reason for trace in fast._scope.traces if trace.kind == "retrace"]
    assert reasons[0].startswith("x: expected float32[2, 4]")
    assert reasons[1] == "layers.2.scale: expected 1, got 5"


@pytest.mark.parametrize("later", [lambda: torch.ones(2, 4), lambda: torch.ones(8).view(2, 4)])
def test_a_dynamic_trace_of_a_view_is_followed_by_any_other_tensor(later):
    fast = tq.compile(lambda x: x + 1, [], dynamic=True)
    for x in (torch.ones(9, 3, 4)[0], torch.ones(9, 3, 4)[0], later(), torch.ones(5, 6, 4)[1]):
        assert_close(fast(x), x + 1)
    assert fast.stats.traces <= 3
    assert fast.stats.fallbacks == 0


def test_zero_and_minus_zero_and_true_and_one_are_different_constants():
    def function(x, constant):
        return torch.full((1,), constant[0]) if x.ndim else x

    fast = tq.compile(function, [], dynamic=False)
    for constant in (0.0, -0.0, 1, True, 1.0, float("nan")):
        got, wanted = fast(torch.ones(1), (constant,)), torch.full((1,), constant)
        assert repr(got) == repr(wanted)
        assert got.dtype == wanted.dtype


def test_a_dict_that_makes_its_values_on_access_is_traced_once_and_still_guarded():
    class Makers(dict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

    makers, x = Makers(act=nn.Tanh), torch.randn(3)
    fast = tq.compile(lambda x: makers["act"](x), [])
    assert_close([fast(x), fast(x)], [x.tanh()] * 2)
    assert fast.stats.traces == 1
    makers["act"] = nn.Sigmoid
    assert_close(fast(x), x.sigmoid())


@pytest.mark.parametrize("name", ["__main__", "no_such_module"])
def test_the_globals_of_code_from_exec_are_found_and_guarded(name):
    space = {"__name__": name, "gain": 2, "offset": torch.ones(2)}
    exec("def function(x): return x * gain + offset", space)
    fast, x = tq.compile(space["function"], []), torch.randn(2)
    assert_close(fast(x), x * 2 + 1)
    space.update(gain=3, offset=torch.zeros(2))
    assert_close(fast(x), x * 3)
    assert (fast.stats.traces, fast.stats.fallbacks) == (2, 0)


def test_the_quick_check_of_dynamic_sizes_agrees_with_the_full_one():
    def function(pair):
        return torch.cat(pair, 1) if pair[0].shape[1] < 2 * pair[1].shape[1] else pair[0]

    fast, rng = tq.compile(function, [], dynamic=True), random.Random(0)
    fast([torch.ones(3, 5), torch.ones(3, 4)])
    [[frame]] = fast._dispatcher.tracer.frames.values()
    changes = [
        *[lambda x: x] * 12,
        *(torch.Tensor.double, torch.Tensor.requires_grad_, torch.Tensor.t),
        *(lambda x: x[:, ::2], lambda x: x[:, 1:], lambda x: x[None], lambda x: x[:1].expand_as(x)),
    ]
    answers = []
    for _ in range(500):
        sizes = [(rng.choice([1, 2, 3, 3, 3, 3]), rng.randint(0, 9)) for _ in "ab"]
        pair = [rng.choice(changes)(torch.ones(size)) for size in sizes]
        local = {"quilt_model": function, "args": (pair,), "kwargs": {}}
        answers.append(frame.guards.holds(local))
        assert answers[-1] == (frame.guards.failure(local) is None)
    assert 20 < sum(answers) < 480
