import copy
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests import models
from torchquilt.regions.repeats import first_difference

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


class Block(nn.Module):
    def __init__(self, scale=0.5, act=torch.tanh, transposed=False, dtype=torch.float32):
        super().__init__()
        weight = torch.randn(8, 8, dtype=dtype) / 3
        self.weight = nn.Parameter(weight.t() if transposed else weight)
        self.scale, self.act = scale, act

    def forward(self, x):
        return x + self.act(x.to(self.weight.dtype) @ self.weight).float() * self.scale


def stack(depth):
    return nn.Sequential(*(Block() for _ in range(depth)))


class Looped(nn.Module):
    """Runs ``body(self, x)`` over blocks, a stack of weights, and one cell."""

    def __init__(self, body, depth):
        super().__init__()
        self.body, self.depth = body, depth
        self.blocks, self.cell = nn.ModuleList(stack(depth)), Block()
        self.nested = nn.ModuleList(stack(depth) for _ in range(2))
        self.linears = nn.ModuleList(nn.Linear(8, 8) for _ in range(depth))
        self.stacked = nn.Parameter(torch.randn(depth, 8, 8) / 3)

    def forward(self, x):
        return self.body(self, x.cos()).sum(1)


def nested_lists(self, x):
    for stage in self.nested:
        x = stage(x)
    return x


def glued(self, x):
    for block in self.blocks:
        x = x + block(x.softmax(-1))
    return x


def one_cell(self, x):
    for _ in range(self.depth):
        x = self.cell(x)
    return x


def bare_layers(self, x):
    for linear in self.linears:
        x = x + F.gelu(linear(x))
    return x


def stacked_weights(self, x):
    for i in range(self.depth):
        x = (x @ self.stacked[i]).tanh()
    return x


def cut(model, *args, passes=None, **kwargs):
    """``model`` cut into regions, after a check of its result and gradients against eager's."""
    eager, fast = copy.deepcopy(model), tq.compile(model, passes or [tq.ShareRepeats()])
    results = []
    for run in (fast, eager):
        torch.manual_seed(0)
        result = run(*args, **kwargs)
        result = result if torch.is_tensor(result) else result[0]
        if result.requires_grad:
            result.square().mean().backward()
        results.append([result, *(p.grad for p in run.parameters() if p.grad is not None)])
    assert_close(*results)
    return fast


def blocks_of(fast, direction="inf"):
    return [r for name, r in fast.regions.items() if "block" in r.data and direction in name]


def distinct(regions):
    return len({region.fingerprint for region in regions})


@pytest.mark.parametrize("body", [nested_lists, glued, one_cell, bare_layers, stacked_weights])
@torch.no_grad()
def test_every_iteration_of_a_loop_is_the_same_region(body):
    for depth in (4, 9):
        fast = cut(Looped(body, depth), torch.randn(3, 8))
        assert len(blocks_of(fast)) == depth * (2 if body is nested_lists else 1)
        assert distinct(blocks_of(fast)) == 1
        assert len(fast.regions) == len(blocks_of(fast)) + 2


@pytest.mark.parametrize("body", [glued, one_cell, bare_layers])
def test_a_loops_backward_does_not_grow_with_its_length(body):
    short, long = (cut(Looped(body, depth), torch.randn(3, 8)) for depth in (6, 12))
    assert distinct(short.regions.values()) == distinct(long.regions.values())
    assert max(Counter(r.fingerprint for r in blocks_of(long, "bwd")).values()) >= 10


@pytest.mark.parametrize(("name", "kinds"), [("bert", 1), ("gpt2", 1), ("llama", 1), ("t5", 2)])
@torch.no_grad()
def test_a_library_model_has_one_region_per_kind_of_block(name, kinds):
    model, inputs = models.MODELS[name](4)
    fast = cut(model.eval(), **inputs())
    assert len(blocks_of(fast)) == 4 * kinds
    assert distinct(blocks_of(fast)) == kinds


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("bert", "llama", "t5"))]
)
def test_training_shares_forward_and_backward_whatever_the_depth(name):
    counts = []
    for depth in (4, 6):
        model, inputs = models.MODELS[name](depth)
        fast = cut(model.train(), **inputs())
        counts.append([distinct(blocks_of(fast, direction)) for direction in ("fwd", "bwd")])
        assert len(blocks_of(fast, "bwd")) >= depth
    assert counts[0] == counts[1]
    assert name != "gpt2" or counts[0] == [1, 1]


@torch.no_grad()
def test_both_kinds_of_flux_block_are_found():
    pytest.importorskip("diffusers")
    from benchmarks.workloads import build

    workload = build("flux", depth=2)
    blocks = blocks_of(cut(workload.model, **workload.inputs))
    kinds = Counter(region.data["block"]["type"] for region in blocks)
    assert kinds == {"FluxTransformerBlock": 2, "FluxSingleTransformerBlock": 4}
    assert distinct(blocks) == 2


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_layers_share_though_each_has_its_own_index_into_a_cache(cache):
    model, inputs = models.llama(4)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": cache}
    tokens, fast = inputs()["input_ids"], tq.compile(model.eval(), [tq.ShareRepeats()])
    assert torch.equal(fast.generate(tokens, **options), model.generate(tokens, **options))
    assert len(blocks_of(fast)) == 4 * fast.stats.traces
    assert distinct(blocks_of(fast)) <= fast.stats.traces


class Remembers(Block):
    def forward(self, x, past):
        past = torch.cat([past, super().forward(x)])
        return past.mean(0, keepdim=True), past


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Remembers() for _ in range(3))

    def forward(self, x, pasts):
        grown = []
        for layer, past in zip(self.layers, pasts, strict=True):
            x, past = layer(x, past)
            grown.append(past)
        return x, grown


@torch.no_grad()
def test_blocks_share_code_though_each_has_a_dynamic_size_of_its_own():
    model = Growing()
    fast = tq.compile(model, [tq.ShareRepeats(), tq.Inductor()], dynamic=True)
    for lengths in ((3, 4, 5), (9, 2, 40), (6, 5000, 7)):
        args = torch.randn(1, 8), [torch.randn(length, 8) for length in lengths]
        assert_close(fast(*args), model(*args))
        if 5000 not in lengths:
            assert (fast.stats.traces, fast.stats.compiled_regions) == (1, 1)
    assert {region.compiler for region in blocks_of(fast)} == {"Inductor"}


def test_a_first_block_that_needs_no_input_gradient_gets_its_own_backward():
    fast = cut(stack(5), torch.randn(3, 8), passes=[tq.ShareRepeats(), tq.Inductor()])
    backward = blocks_of(fast, "bwd")
    assert {region.compiler for region in backward} == {"Inductor"}
    assert backward[1].callable is backward[2].callable is not backward[-1].callable


CHANGES = [
    {"scale": 0.5000001},
    {"scale": -0.5},
    {"act": torch.sin},
    {"transposed": True},
    {"dtype": torch.float64},
]


@settings(max_examples=15)
@given(st.sampled_from(CHANGES), st.integers(3, 6), st.integers(0, 5))
@torch.no_grad()
def test_a_block_that_differs_in_one_thing_never_shares_code(change, depth, odd):
    model, odd = stack(depth), odd % depth
    model[odd] = Block(**change)
    fast = cut(model, torch.randn(3, 8), passes=[tq.ShareRepeats(), tq.Inductor()])
    others = blocks_of(fast)
    changed = others.pop(odd)
    assert changed.compiler == "Inductor"
    assert {region.callable for region in others} == {others[0].callable} != {changed.callable}


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"scale": 0.25}, r"mul.Tensor\(_, 0.5\) \(test_share_repeats.py:\d+\) where .*0.25"),
        ({"act": torch.sin}, "tanh.* where .*sin"),
        ({"transposed": True}, r"strides \[8, 1\].*0.weight.* where .*strides \[1, 8\].*2.weight"),
    ],
)
@torch.no_grad()
def test_the_first_difference_between_two_blocks_is_named(change, told):
    model = nn.Sequential(Block(), Block(), Block(**change))
    first, same, odd = blocks_of(cut(model, torch.randn(3, 8)))
    assert first_difference(first, same) is None
    assert re.search(told, first_difference(first, odd))


@torch.no_grad()
def test_small_work_outside_the_blocks_is_compiled_only_on_request():
    model, x = Looped(one_cell, 4), torch.randn(3, 8)
    for options, ends in (({}, None), ({"min_saving": 0}, "Inductor")):
        fast = cut(model, x, passes=[tq.ShareRepeats(), tq.Inductor(**options)])
        assert [r.compiler for r in fast.regions.values()] == [ends, *["Inductor"] * 4, ends]


@torch.no_grad()
def test_pointwise_loops_and_short_models_stay_whole():
    def pointwise(self, x):
        for _ in range(20):
            x = x.sin() * 1.5
        return x

    for model in (Looped(pointwise, 1), Looped(bare_layers, 2), stack(1)):
        assert len(cut(model, torch.randn(3, 8)).regions) == 1


@pytest.mark.parametrize(
    "share",
    [tq.ShareRepeats(Block), tq.ShareRepeats("Block"), tq.ShareRepeats(blocks=[Block, nn.GRU])],
)
@torch.no_grad()
def test_named_types_are_cut_even_if_they_do_not_repeat(share):
    fast = cut(Looped(one_cell, 1), torch.randn(3, 8), passes=[share])
    assert [region.data["block"] for region in blocks_of(fast)] == [
        {"path": "cell", "type": "Block"}
    ]


def test_a_misspelt_type_is_reported_and_an_instance_refused():
    with pytest.warns(tq.QuiltWarning, match="never matched.*the nearest: Block"):
        tq.compile(stack(2), [tq.ShareRepeats("Blok")])(torch.randn(3, 8))
    with pytest.raises(tq.QuiltError, match="got an instance of Block"):
        tq.ShareRepeats(Block())
