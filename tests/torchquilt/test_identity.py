"""Two names lead to one object in one call and to two in another, and each call does as eager."""

import itertools
import random

import pytest
import torch

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")

#: How to make an object, to change `a`, and to read `b`.
KINDS = {
    "object": ("Gain()", "a.k += 1", "b.k"),
    "list": ("[1.0]", "a[0] += 1", "b[0]"),
    "dict": ("{'k': 1.0}", "a['k'] += 1", "b['k']"),
    "set": ("{1}", "a.add(2)", "len(b)"),
    "deque": ("deque([1.0])", "a.append(1.0)", "len(b)"),
    "tuple": ("tuple([1.0, 2.0])", "pass", "b[0]"),
    "module": ("Layer()", "a.k += 1", "b.k"),
    "function": ("new_function()", "pass", "b()"),
    "tensor": ("torch.rand(2)", "a.add_(1)", "b"),
    "parameter": ("nn.Parameter(torch.rand(2), False)", "a.add_(1)", "b"),
}
#: How the model reaches an object, and how its caller puts one there.
PLACES = {
    "argument": ("{0}", "pass"),
    "global": ("GLOBAL_{0}", "globals()['GLOBAL_{0}'] = {0}"),
    "attribute": ("self.held_{0}", "model.held_{0} = {0}"),
    "default": ("self.get_{0}()", "model.get_{0} = lambda value={0}: value"),
    "closure": ("self.get_{0}()", "model.get_{0} = lambda: {0}"),
}
USES = {
    "is": "return x * (2 if a is b else 3)",
    "is not": "return x * (2 if operator.is_not(a, b) else 3)",
    "id": "return x * (2 if id(a) == id(b) else 3)",
    "in": "return x * (2 if a in [b] else 3)",
    "key": "return x * len({{a: 1, b: 2}})",
    "write": "{write}; return x * {read}",
    "read": "b, c = a, b; x = x * {read}; b = c; return x + {read}",
}
SOURCE = """
import operator, torch
from collections import deque
from torch import nn

class Gain:
    def __init__(self): self.k = 1.0

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.k = 1.0

def new_function(): return lambda: 1.0

class Model(nn.Module):
    def forward(self, x, first, second):
        a, b = {first}, {second}
        {use}

def call(model, fast, is_one):
    first = {make}
    second = first if is_one else {make}
    {put_first}
    {put_second}
    return fast(torch.ones(2), first, second)
"""


def source(kind, first, second, use):
    make, write, read = KINDS[kind]
    return SOURCE.format(
        make=make,
        use=USES[use].format(write=write, read=read),
        first=PLACES[first][0].format("first"),
        second=PLACES[second][0].format("second"),
        put_first=PLACES[first][1].format("first"),
        put_second=PLACES[second][1].format("second"),
    )


def results(text, wrap, order):
    exec(text, space := {"__name__": "identity"})
    torch.manual_seed(0)
    model = space["Model"]()
    fast = wrap(model)
    return [space["call"](model, fast, is_one).tolist() for is_one in order], fast


def check(kind, first, second, use, starts_as_one):
    text, order = source(kind, first, second, use), [starts_as_one] * 2 + [not starts_as_one] * 2
    try:
        expected, _ = results(text, lambda model: model, order * 2)
    except (TypeError, RuntimeError):  # it cannot be a key, or has no one truth value
        return
    found, _ = results(text, lambda model: tq.compile(model, []), order * 2)
    assert found == expected, text


CASES = list(itertools.product(KINDS, PLACES, PLACES, USES, (True, False)))


@pytest.mark.parametrize(
    "count", [80, pytest.param(len(CASES), marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_a_trace_serves_only_calls_whose_objects_are_the_same_ones(count):
    for case in random.Random(0).sample(CASES, count):
        check(*case)


@pytest.mark.parametrize(
    "case",
    [
        ("object", "default", "global", "is", True),
        ("tensor", "argument", "global", "read", True),
        ("list", "argument", "argument", "write", False),
        ("parameter", "attribute", "attribute", "key", False),
        ("function", "closure", "argument", "in", True),
        ("tuple", "argument", "global", "is", True),
    ],
    ids=str,
)
def test_each_kind_of_mistaken_identity(case):
    check(*case)


def test_lists_that_are_only_read_may_be_one_list_or_two():
    text = source("list", "argument", "argument", "read")
    _, fast = results(text, lambda model: tq.compile(model, []), [False, True])
    assert fast.stats.traces == 1
