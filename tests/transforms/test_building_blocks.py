"""Finding nodes, regrouping them, and changing what runs a region."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchquilt as tq
from tests.models import llama
from torchquilt import testing

aten = torch.ops.aten


def chain(x):
    a = x.sin()
    b, c = a.cos(), x.erf()
    return (b * c).topk(2).values.tanh()


def step(edit, stage=tq.Stage.PARTITION):
    @tq.transform(stage)
    def edits(program):
        if program.direction != "bwd":
            edit(program)
        return program

    return edits


def layout(fast):
    return [[node.name for node in region.nodes] for region in fast.regions.values()]


def check(*passes):
    return testing.assert_matches_eager(chain, torch.randn(3, 4), list(passes))


@pytest.mark.parametrize("stage", [tq.Stage.REWRITE, tq.Stage.PARTITION])
def test_nodes_are_found_by_op_and_by_module(stage):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Sequential(nn.ReLU(), nn.Tanh()))

    def count(program):
        queries = [((F.relu,), ()), ((nn.ReLU, "tanh"), "2"), ((), nn.Tanh), ((torch.relu,), "2.*")]
        found.extend(len(tq.find_nodes(program, *ops, module=module)) for ops, module in queries)

    found = []
    testing.assert_matches_eager(model, torch.randn(2, 3), [step(count, stage)], gradients=False)
    assert found == [2, 2, 1, 1]


def test_partition_passes_compose():
    model, inputs = llama(2)
    passes = [tq.SplitByModule("layers.*.mlp", "LlamaAttention"), tq.SplitAt(F.silu)]
    fast = testing.assert_matches_eager(model, inputs, passes, calls=1)
    paths = {
        direction: [
            {call.path for call in region.modules if call.path.endswith(("mlp", "self_attn"))}
            for name, region in fast.regions.items()
            if direction in name
        ]
        for direction in ("fwd", "bwd")
    }
    assert all(len(held) <= 1 for held in [*paths["fwd"], *paths["bwd"]])
    assert paths["fwd"].count({"model.layers.1.mlp"}) == 3
    assert paths["fwd"].count({"model.layers.1.self_attn"}) == 1
    assert {"model.layers.1.self_attn"} in paths["bwd"]


def test_an_op_that_torch_lowers_stays_in_one_region():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.ReLU())
    fast = testing.assert_matches_eager(
        model, torch.ones(2, 3), [tq.SplitAt(F.linear)], gradients=False
    )
    assert layout(fast) == [["t", "addmm"], ["t_1", "addmm_1"], ["relu"]]


def test_a_split_that_finds_nothing_suggests_the_nearest_and_bad_choices_are_refused():
    with pytest.warns(tq.QuiltWarning, match="'Linaer'; the nearest: Linear"):
        tq.compile(nn.Sequential(nn.Linear(3, 3)), [tq.SplitByModule("Linaer")])(torch.ones(3))
    for make in (
        tq.SplitAt,
        tq.SplitByModule,
        lambda: tq.SplitAt(3),
        lambda: tq.SplitByModule(nn.ReLU()),
    ):
        with pytest.raises(tq.QuiltError, match="takes"):
            make()


def test_a_region_is_made_across_cuts_and_keeps_a_tuple_whole():
    def make(program):
        region = tq.make_region(program, tq.find_nodes(program, "cos", "mul", "topk"), "mine")
        region.data["owner"] = "me"

    fast = check(tq.SplitAt("erf"), step(make))
    assert [names[0] for names in layout(fast)] == ["sin", "erf", "cos", "tanh"]
    made = fast.regions["g0.inf.r2"]
    assert (made.cut, made.data["owner"], made.nodes[-1].name[:7]) == ("mine", "me", "getitem")


def test_nodes_with_another_between_them_cannot_be_a_region():
    with pytest.raises(tq.TransformError, match=r"edits .*'cos' must run after some of them"):
        check(step(lambda program: tq.make_region(program, tq.find_nodes(program, "sin", "mul"))))
    with pytest.raises(tq.TransformError, match="only after autograd"):
        check(step(lambda program: tq.make_region(program, []), tq.Stage.REWRITE))


def test_regions_split_and_merge():
    def split(program):
        tq.split_region(program, "g0.inf.r0", *tq.find_nodes(program, "cos"))
        _, last = tq.split_region(program, "g0.inf.r1", *tq.find_nodes(program, "tanh"))
        assert last.name == "g0.inf.r2"

    assert [names[0] for names in layout(check(step(split)))] == ["sin", "cos", "tanh"]
    merge = step(lambda program: tq.merge_regions(program, "g0.inf.r0", "g0.inf.r1"))
    assert [names[0] for names in layout(check(step(split), merge))] == ["sin", "tanh"]


def test_a_node_that_replaces_another_takes_its_region():
    def swap(program):
        graph, (old,) = program.graph_module.graph, tq.find_nodes(program, "erf")
        with graph.inserting_after(old):
            new = graph.call_function(aten.erf.default, old.args)
        old.replace_all_uses_with(new)
        graph.erase_node(old)

    assert layout(check(tq.SplitAt("erf"), step(swap)))[1] == ["erf_default"]


def taking(
    function, replace=lambda program, region, function: tq.replace_callable(region, function)
):
    return [
        tq.SplitAt("erf"),
        step(lambda p: replace(p, p.regions["g0.inf.r1"], function), tq.Stage.COMPILE),
    ]


def test_a_replaced_callable_is_left_alone_by_inductor_and_gets_the_traced_strides():
    def column_major_erf(x):
        calls.append(x)
        return x.t().contiguous().erf().t()

    calls = []
    fast = check(*taking(column_major_erf), tq.Inductor(), tq.CUDAGraphRunner())
    assert fast.regions["g0.inf.r1"].compiler == "column_major_erf"
    assert len(calls) >= 5 and fast.stats.replays


def test_a_callable_that_returns_the_wrong_shape_is_named():
    with pytest.raises(tq.TransformError, match=r"<lambda> gave g0.inf.r1 .*\[4\].*\[3, 4\]"):
        check(*taking(lambda x: x[0]))


def numpy_cos(x):
    return np.cos(x.numpy())


@pytest.mark.parametrize(
    "function", [numpy_cos, lambda x: (x.t() + torch.tensor(torch.pi / 2)).sin_().t()]
)
def test_a_whole_region_is_replaced_in_the_graph(function):
    swap = step(lambda program: tq.replace_region(program, "g0.inf.r1", function))
    fast = tq.compile(chain, [tq.SplitAt("cos"), swap, tq.CUDAGraphRunner()], dynamic=True)
    for rows in (3, 5, 5, 5):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x), chain(x))
    assert len(fast.regions) == 3 and fast.stats.replays and fast.stats.traces == 1
    assert not tq.find_nodes(fast.regions["g0.inf.r1"], aten.cos)


def test_a_region_alone_is_a_callable():
    region, x = check(tq.SplitAt("erf")).regions["g0.inf.r1"], torch.randn(3, 4)
    torch.testing.assert_close(tq.to_callable(region)(x), (x.erf(),))


def test_a_callable_that_could_never_run_is_refused():
    def wrap(program):
        region = program.regions["g0.inf.r0"]
        region.callable = tq.to_callable(region)

    with pytest.raises(tq.TransformError, match="would never be called"):
        check(tq.SplitAt("erf"), tq.CUDAGraphRunner(), tq.TimeRegions(), step(wrap, tq.Stage.WRAP))
