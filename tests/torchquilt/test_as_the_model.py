"""Whatever is done to a compiled module ends as it would on the model."""

import copy
import io
import pickle
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import torchquilt as tq
from torchquilt.front.model_class import SHARED_NAMES

X = torch.tensor([[1.0, -2.0]])


class Model(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def twice(self, x):
        return self.forward(x) * 2

    def note(self, module, args, output):
        return output + self.bias


def shifted(module, args, output):
    return output + 10


def negated(self, x):
    return -self.bias * x


def replaced(m):
    m.register_forward_hook(shifted)
    m.forward = lambda x: x * 2
    return m(X), m.forward(X)


def wrapped(m):
    m.register_forward_hook(shifted)
    m.register_forward_pre_hook(lambda _, args: args[0] + 1)
    before, old = m(X), m.forward
    m.forward = lambda x: old(x) * 2
    return before, m(X), m(X), m.forward(X)


def put_back(m):
    m.register_forward_hook(shifted)
    old = m.forward
    m.forward = lambda x: x
    m.forward = old
    return m(X)


def patched(m):
    with mock.patch.object(m, "forward", lambda x: x):
        inside = m(X)
    return inside, m(X)


def wrapped_inside_another(m):
    old, outer = m.forward, nn.Sequential(m, nn.Tanh())
    m.register_forward_hook(lambda _, args, output: output / 8)
    m.forward = lambda x: old(x) * 2
    return (tq.compile(outer, []) if isinstance(m, tq.Compiled) else outer)(X)


def forward_from_a_method(m):
    m.register_forward_hook(shifted)
    return m.twice(X), m(X), m.twice(X)


def copied_with_a_replaced_forward(m):
    m(X)
    m.forward = types.MethodType(negated, m)
    twin = copy.deepcopy(m)
    twin.bias.data += 1
    return m(X), twin(X), copy.copy(m)(X)


def pickled_with_a_replaced_forward(m):
    m.forward = torch.tanh
    return pickle.loads(pickle.dumps(m))(X)


def copied_with_its_method_as_a_hook(m):
    m.register_forward_hook(m.note)
    m(X)
    twin = copy.deepcopy(m)
    twin.bias.data += 1
    return m(X), twin(X)


def given_another_class(m):
    before = m(X)
    m.__class__ = type("Negated", (m.__class__,), {"forward": negated})
    return before, m(X), m.twice(X)


def parametrised(m, through=lambda m: m):
    results = [m(X)]
    parametrize.register_parametrization(through(m), "weight", nn.Tanh())
    results += [m(X), m.weight, copy.deepcopy(m)(X), m.state_dict()]
    parametrize.remove_parametrizations(m, "weight")
    return [*results, m(X), m.weight]


def parametrised_through_the_original(m):
    return parametrised(m, lambda m: getattr(m, "original", m))


@pytest.mark.parametrize(
    "steps",
    [
        *(replaced, wrapped, put_back, patched, wrapped_inside_another, forward_from_a_method),
        *(copied_with_a_replaced_forward, pickled_with_a_replaced_forward, given_another_class),
        *(copied_with_its_method_as_a_hook, parametrised, parametrised_through_the_original),
    ],
)
def test_the_same_steps_give_the_same_results(steps):
    model = Model()
    wanted, fast = steps(copy.deepcopy(model)), tq.compile(model, [])
    assert_close(steps(fast), wanted)
    assert isinstance(fast, tq.Compiled)
    assert fast.stats.fallbacks == 0


def test_a_wrapped_forward_with_hooks_is_still_replayed():
    fast = tq.compile(Model().requires_grad_(False), [tq.CUDAGraphRunner()])
    fast.register_forward_hook(shifted)
    old = fast.forward
    fast.forward = lambda x: old(x) * 2
    for _ in range(4):
        assert_close(fast(X), fast.original.forward(X) * 2 + 10)
    assert (fast.stats.traces, fast.stats.replays) == (1, 3)


def test_saving_says_that_a_replaced_forward_is_left_out():
    fast = tq.compile(Model(), [])
    fast.forward = torch.tanh
    with pytest.warns(tq.QuiltWarning, match="forward .* is not saved"):
        fast.save(io.BytesIO())


@pytest.mark.parametrize("kind", ["child", "buffer", "attribute"])
@pytest.mark.parametrize("name", SHARED_NAMES)
def test_the_models_methods_see_its_own_attribute_of_one_of_our_names(name, kind):
    class Named(nn.Module):
        def put(self, value):
            (self.register_buffer if kind == "buffer" else self.__setattr__)(name, value)

        def get(self):
            return [getattr(self, name) for _ in range(1)][0]  # noqa: RUF015

    value = {"child": nn.Tanh(), "buffer": torch.ones(1), "attribute": 3}[kind]
    model = Named()
    fast = tq.compile(model, [])
    fast.put(value)
    assert fast.get() is value
    assert getattr(model, name) is value
    assert fast.original is model
    assert fast.stats.traces == 0


def test_every_name_of_ours_gives_way_to_the_models():
    ours = {name for name in vars(tq.Compiled) if not name.startswith(("__", "_quilt"))}
    for_libraries = {"forward", "_repr_html_", "_valid_auto_compile_criteria"}
    assert ours - for_libraries == set(SHARED_NAMES)


def test_asking_whether_a_call_matches_changes_no_later_call():
    traces = []
    for ask in (False, True):
        fast = tq.compile(lambda x: x + 1, [])
        fast(X)
        if ask:
            assert (fast.guard_check(X), fast.guard_check(x=X)) == (True, False)
            fast.source_info(), fast.save(io.BytesIO(), weights=False)
        fast(x=X)
        traces.append(fast.stats.traces)
    assert traces == [2, 2]


def test_asking_whether_a_call_matches_leaves_the_order_in_which_traces_are_tried():
    fast = tq.compile(lambda x: x + 1, [], dynamic=False)
    fast(X), fast(X[0])
    before = copy.copy(fast._dispatcher.tracer.frames)
    assert fast.guard_check(X) and not fast.guard_check(X.double())
    assert (fast._dispatcher.tracer.frames, fast.stats.traces) == (before, 2)
