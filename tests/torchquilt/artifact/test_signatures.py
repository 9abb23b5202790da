import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests import models
from tests.torchquilt.artifact import subjects
from tests.torchquilt.artifact.subjects import QUICK, Net, saved


def ahead(model, *args, **kwargs):
    return tq.aot_compile(model, [tq.Example(args, kwargs)], QUICK)


@pytest.fixture
def x():
    return torch.rand(3, 4)


def test_each_call_goes_to_its_signature_and_others_are_refused(x):
    model = Net()
    examples = [
        tq.Example((x,), contexts=["eval", torch.no_grad()]),
        tq.Example((x[:2],), contexts=[model.eval, torch.no_grad, torch.autocast("cpu")]),
        tq.Example((x,), contexts="train"),
    ]
    fast = tq.aot_compile(model, examples, QUICK)
    assert model.training and fast.stats.traces == 3 and "g2.bwd.r0" in fast.regions
    for each in (tq.load(saved(fast)), fast):
        eager, traces = copy.deepcopy(each.original), each.stats.traces
        assert_close(each(x), eager(x))
        with torch.no_grad():
            assert not each.guard_check(x)
            assert each.eval().guard_check(x) and not each.guard_check(x[:2])
            assert_close(each(x), eager.eval()(x))
            with torch.autocast("cpu"):
                assert_close(each(x[:2]), eager(x[:2]))
            with pytest.raises(tq.GuardError) as refusal:
                each(torch.rand(5, 4))
        lines = str(refusal.value).splitlines()
        assert "x: expected float32[3, 4]" in lines[1] and "got float32[5, 4]" in lines[1]
        assert "autocast" in lines[2] and "grad mode: expected True, got False" in lines[3]
        assert each.stats.traces == traces


def test_a_miss_is_compiled_when_that_is_asked_for(x):
    model = Net().eval()
    loaded = tq.load(saved(ahead(model, x)), on_miss="compile")
    for each in (x, x[:2]):
        assert_close(loaded(each), model(each))
    assert loaded.stats.traces == 1 and "g1.fwd.r0" in loaded.regions
    assert tq.load(saved(loaded)).guard_check(x[:2])


@pytest.mark.parametrize("breaks", [False, True])
def test_compiling_ahead_changes_no_weight_buffer_argument_or_random_state(x, breaks):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.drop = Net(), nn.Dropout()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x, log):
            self.count = self.count + 1
            with torch.no_grad():
                self.net.first.bias.mul_(0.5)
            log.append(x.add_(1).sum())
            if breaks:
                torch._dynamo.graph_break()
            return self.drop(self.net(x)) * random.random()

    def state():
        draws = random.getstate(), np.random.get_state()[1].tolist(), len(log)
        return copy.deepcopy((model.state_dict(), x, torch.get_rng_state())), draws

    model, log = Restless(), []
    before = state()
    fast = ahead(model, x, log)
    assert_close(state()[0], before[0], rtol=0, atol=0)
    assert state()[1] == before[1] and all(p.grad is None for p in model.parameters())
    fast(x, log).sum().backward()
    assert model.count == 1 and fast.stats.fallbacks == 0


def test_dynamic_dimensions_serve_other_sizes_with_their_gradients(x):
    model = Net().eval()
    torch._dynamo.mark_dynamic(x, 0)
    loaded, other = tq.load(saved(ahead(model, x))), torch.rand(7, 4)
    for each in (model, loaded):
        each(other).sum().backward()
    assert_close(loaded.first.weight.grad, model.first.weight.grad)
    assert not loaded.guard_check(torch.rand(1, 4)) and not loaded.guard_check(torch.rand(7, 5))


def test_any_spelling_of_a_call_is_accepted(x):
    model, bias = Net().eval(), torch.rand(4)
    loaded = tq.load(saved(ahead(model, x, bias=bias, gain=1.0)))
    spellings = [
        ((), {"gain": 1.0, "bias": bias, "x": x}),
        ((x, bias), {}),
        ((x, bias, 1.0), {}),
    ]
    for args, kwargs in spellings:
        assert loaded.guard_check(*args, **kwargs)
        assert_close(loaded(*args, **kwargs), model(x, bias))
    assert not loaded.guard_check(x) and not loaded.guard_check(x, bias, 2.0)
    assert not loaded.guard_check(x, bias, x=x) and not loaded.guard_check(x, bias, other=1)


@torch.no_grad()
def test_a_library_model_takes_other_spellings_and_notices_its_config():
    model, make = models.gpt2(1)
    ids, mask = make()["input_ids"], torch.ones(2, 8, dtype=torch.long)
    loaded = tq.load(
        saved(ahead(model.eval(), input_ids=ids, attention_mask=mask, use_cache=False))
    )
    assert_close(loaded(ids, use_cache=False, attention_mask=mask).logits, model(ids).logits)
    loaded.config.output_hidden_states = True
    with pytest.raises(tq.GuardError, match="output_hidden_states"):
        loaded(ids, use_cache=False, attention_mask=mask)


def test_a_changed_global_attribute_or_hook_is_named(x, monkeypatch):
    loaded = tq.load(saved(ahead(Net().eval(), x)))
    for owner, name in ((subjects, "SCALE"), (loaded, "power")):
        loaded(x)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, 3)
            with pytest.raises(tq.GuardError, match=rf"{name}: expected 2.*got 3"):
                loaded(x)
    loaded.first.register_forward_hook(lambda *_: None)
    with pytest.raises(tq.GuardError, match=r"first\._forward_hooks"):
        loaded(x)


def test_guards_can_be_turned_off(x):
    model = Net().eval()
    for examples in ([(x,)], [(x,), (x[:2],)]):
        loaded = tq.load(saved(tq.aot_compile(model, examples, QUICK)))
        loaded.disable_guard_check()
        loaded.power = 3
        assert not loaded.guard_check(x)
        for (each,) in examples:
            assert_close(loaded(x=each), model(each))


class Marker:
    def __init__(self, value):
        self.value = value


MARKERS = {"plain": Marker(1), "opaque": Marker(iter(()))}


@pytest.mark.parametrize("kind", MARKERS)
def test_an_identity_becomes_a_check_of_value_or_is_listed(x, kind, monkeypatch, recwarn):
    def function(x):
        return x + 1 if id(MARKERS[kind]) else x

    data = saved(ahead(function, x))
    listed = tq.read_manifest(data)["unstored_guards"]
    warned = [str(each.message) for each in recwarn if each.category is tq.QuiltWarning]
    assert [("MARKERS" in each) for each in (*listed, *warned)] == [True] * 2 * (kind == "opaque")
    monkeypatch.setitem(MARKERS, kind, Marker(1))
    assert tq.load(data).guard_check(x)
    monkeypatch.setitem(MARKERS, kind, Marker(2))
    assert tq.load(data).guard_check(x) == (kind == "opaque")


@pytest.mark.parametrize(
    "call",
    [
        lambda: tq.aot_compile(Net(), []),
        lambda: tq.aot_compile(Net(), torch.rand(3, 4)),
        lambda: tq.aot_compile(Net(), [3]),
        lambda: tq.aot_compile(Net(), [()], on_miss="ignore"),
        lambda: tq.aot_compile(nn.LazyLinear(2), [torch.rand(3, 4)]),
        lambda: tq.aot_compile(torch.sin, [tq.Example(torch.rand(2), contexts="eval")]),
        lambda: tq.Example((), contexts=["fast"]),
        lambda: tq.Example((), [1]),
    ],
)
def test_bad_examples_are_refused(call):
    with pytest.raises(tq.QuiltError):
        call()


def test_an_example_that_the_model_rejects_raises_the_models_error(x):
    with pytest.raises(RuntimeError, match="shapes") as caught:
        tq.aot_compile(Net(), [(x,), (torch.rand(3, 5),)], QUICK)
    assert "example 1" in caught.value.__notes__[-1]
