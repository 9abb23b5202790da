"""The trace of one block serves another only if all that it read is the same."""

import collections.abc
import types
import warnings

import pytest
import torch
from torch.testing import assert_close

import torchquilt as tq
from tests.torchquilt.blocks.stacks import HOLDERS, VALUES, Stack, imported

READINGS = [(name, i) for name, (_, _, ways) in HOLDERS.items() for i in range(len(ways))]


def check(value, holder, reading, order):
    model = imported(Stack(value=value, holder=holder, reading=reading), order[0]).Stack()

    def call(block, x):
        return block(x, model.plain, [], None, None)

    fast, x = tq.compile(call, []), torch.randn(3, 4)
    for index in order:
        try:
            expected = call(model.blocks[index], x)
        except TypeError:
            return
        with warnings.catch_warnings(action="ignore"):
            found = fast(model.blocks[index], x)
        assert_close(found, expected, msg=f"{value}, {holder} {reading}, block {index} of {order}")


@pytest.mark.parametrize("value", VALUES)
def test_a_changed_attribute_is_noticed(value):
    check(value, "attribute", 0, (0, 3))


@pytest.mark.parametrize("reading", [0, 1])
def test_a_missing_field_reaches_the_models_own_handler(reading):
    check("present", "named tuple", reading, (0, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: type("Settings", (), {}),
        lambda: type("Settings", (), {})(),
        lambda: types.ModuleType("settings"),
        lambda: lambda: None,
        lambda: torch.ones(2),
        torch.nn.Identity,
    ],
    ids=["class", "object", "module", "function", "tensor", "layer"],
)
def test_an_attribute_that_comes_and_goes_is_noticed(make):
    def scaled(x, holder):
        try:
            return x * holder.gain
        except AttributeError:
            return x + 1

    fast, x, holder = tq.compile(scaled, []), torch.randn(2), make()
    for _ in range(2):
        assert_close(fast(x, holder), x + 1)
        holder.gain = 2.0
        assert_close(fast(x, holder), x * 2)
        del holder.gain


@pytest.mark.parametrize(
    "ask",
    [
        lambda t: t.is_leaf,
        lambda t: t.grad_fn is None,
        lambda t: t._base is None,
        lambda t: t._version,
    ],
    ids=["leaf", "grad_fn", "view", "version"],
)
def test_a_question_about_a_tensors_history_is_asked_of_each_tensor(ask):
    def scaled(t):
        return t * (2 + ask(t))

    fast, leaf = tq.compile(scaled, []), torch.ones(2, requires_grad=True)
    for t in (leaf, leaf * 2, leaf.repeat(2)[:2], (leaf * 2).add_(1), leaf):
        assert_close(fast(t), scaled(t))


def test_hooks_that_change_places_run_in_their_new_order():
    model, x = torch.nn.Linear(2, 2), torch.randn(2)
    model.register_forward_hook(lambda module, args, out: out + 1)
    fast = tq.compile(model, [])
    for prepend in (False, True, False):
        with model.register_forward_hook(lambda module, args, out: out * 2, prepend=prepend):
            for _ in range(3):
                assert_close(fast(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize(("holder", "reading"), READINGS)
@pytest.mark.parametrize("order", [(0, 3), (3, 0)])
def test_every_value_is_guarded_however_it_is_read(holder, reading, order):
    for value in VALUES:
        check(value, holder, reading, order)


def test_a_trace_through_the_standard_library_is_saved(tmp_path):
    fast, x = tq.compile(through_a_mapping, []), torch.randn(2)
    fast(x)
    fast.save(tmp_path / "model.quilt")
    loaded = tq.load(tmp_path / "model.quilt")
    assert_close(loaded(x), x * 2)
    assert loaded.stats.traces == 0


class Gains(collections.abc.Mapping):
    def __getitem__(self, key):
        return {"a": 2.0}[key]

    def __iter__(self):
        return iter("a")

    def __len__(self):
        return 1


def through_a_mapping(x):
    return x * Gains().get("b", 2.0)
