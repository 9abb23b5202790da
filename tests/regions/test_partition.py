"""Cuts never change a result: the known hazards, then random graphs with random cuts."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torchquilt as tq
from torchquilt import testing
from torchquilt.regions.tidy import tidy

aten = torch.ops.aten


def aten_program(function, *args, mode="fake"):
    """The ops as eager runs them, with the writes that autograd would have taken out."""
    module = make_fx(function, tracing_mode=mode, _allow_non_fake_inputs=True)(*args)
    tidy(module.graph)
    return tq.Program("g0.inf", "inf", module)


def assert_well_cut(program):
    nodes = [n for n in program.graph_module.graph.nodes if n.op not in ("placeholder", "output")]
    assert [node for region in program.regions.values() for node in region.nodes] == nodes
    ready = set(program.placeholders)
    for region in program.regions.values():
        assert ready >= {port.node for port in region.inputs}, "a region reads a later one"
        ready.update(port.node for port in region.outputs)
        for port in (*region.inputs, *region.outputs):
            value = port.node.meta["val"]
            assert isinstance(value, torch.Tensor | torch.SymInt | torch.SymBool | int), value


def assert_runs_as_eager(program, function, *args):
    ours, theirs = [x.clone() for x in args], [x.clone() for x in args]
    torch.manual_seed(1)
    found = program.link()(list(ours))
    state = torch.get_rng_state()
    torch.manual_seed(1)
    expected = function(*theirs)
    assert torch.equal(state, torch.get_rng_state())
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close([found, ours], [expected, theirs])


def gather(program, *ops):
    """Ask for one region of all calls of ``ops``, and one of all the rest."""
    tq.partition(program, lambda node: node.target in ops, "test")
    assert_well_cut(program)


def test_a_diamond_with_one_arm_apart_makes_no_cycle():
    def diamond(x):
        top = x.sin()
        return top.cos() + top.erf()

    x = torch.randn(3)
    program = aten_program(diamond, x)
    gather(program, aten.erf.default)
    assert len(program.regions) == 3
    assert_runs_as_eager(program, diamond, x)


def test_nodes_with_one_label_are_gathered_when_nothing_forbids_it():
    def apart(x):
        return x.sin(), x.erf(), x.cos(), x.erf()

    program = aten_program(apart, torch.randn(3))
    gather(program, aten.erf.default)
    assert len(program.regions) == 2


def test_reads_stay_on_their_side_of_a_write_through_a_view():
    def read_write_read(x):
        base = x + 1
        row = base[0]
        before = base.sin()
        row.mul_(2)
        return before, base.sin()

    x = torch.randn(2, 3)
    for ops in ([aten.sin.default], [aten.mul_.Tensor], [aten.select.int, aten.mul_.Tensor]):
        program = aten_program(read_write_read, x)
        gather(program, *ops)
        assert_runs_as_eager(program, read_write_read, x)
    testing.assert_matches_eager(read_write_read, x, [tq.SplitAt("sin")], calls=2)


def test_independent_draws_keep_their_order():
    def draws(x):
        return torch.rand(3), torch.randn(3), torch.rand(3) + x

    x = torch.zeros(3)
    program = aten_program(draws, x)
    gather(program, aten.randn.default)
    assert_runs_as_eager(program, draws, x)


def residual_chain(length):
    graph = torch.fx.Graph()
    last = skip = graph.placeholder("x")
    for index in range(length):
        op, args = (aten.add.Tensor, (last, skip)) if index % 10 else (aten.tanh.default, (last,))
        last, skip = graph.call_function(op, args), last
    graph.output((last,))
    for node in graph.nodes:
        node.meta["val"] = torch.empty(3, device="meta")
    return torch.fx.GraphModule({}, graph)


def test_a_long_residual_chain_is_cut_without_recursion():
    module, x = residual_chain(4000), torch.randn(3)
    expected = module(x)
    program = tq.Program("g0.inf", "inf", module)
    gather(program, aten.tanh.default)
    assert len(program.regions) == 800
    torch.testing.assert_close(program.link()([x]), list(expected))


def test_no_tuple_crosses_a_cut():
    def several(x):
        left, right = x.split(2)
        values, indices = (left * right).topk(2)
        return F.layer_norm(values, [2]), indices

    x = torch.randn(4, 4, requires_grad=True)
    fast = testing.assert_matches_eager(several, x, [tq.SplitAt("split", "topk", F.layer_norm)])
    assert sum(name.startswith("g0.fwd") for name in fast.regions) >= 4
    ports = [port for region in fast.regions.values() for port in region.outputs]
    assert all(port.is_tensor for port in ports)


def test_tuples_whose_users_interleave_stay_whole():
    program = aten_program(lambda x: (*x.split(2), *x.topk(1)), torch.randn(4, 4))
    first, second = tq.find_nodes(program, "split", "topk")
    first.append(second)
    program.refresh()
    tq.partition(program, lambda node: node.name, "test")
    assert_well_cut(program)


def test_a_size_taken_before_a_cut_is_usable_after_it():
    def sized(x):
        shape = x.shape
        return x.flatten().erf().reshape(shape) * shape[0]

    fast = tq.compile(sized, [tq.SplitAt(torch.erf)], dynamic=True)
    for rows in (3, 5, 7):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x), sized(x))
    assert fast.stats.traces == 1
    assert len(fast.regions) >= 3
    for program in fast._scope.programs.values():
        assert_well_cut(program)


def test_a_cut_inside_a_mode_keeps_the_mode_and_leaks_none():
    def modes(x, w):
        with torch.no_grad():
            frozen = (x @ w).erf() * 2
        with torch.autocast("cpu", torch.bfloat16):
            low = (x @ w).erf() @ w
        return frozen, low, x @ w

    inputs = (torch.randn(4, 4, requires_grad=True), torch.randn(4, 4))
    fast = testing.assert_matches_eager(modes, inputs, [tq.SplitAt("erf")])
    frozen, low, plain = fast(*inputs)
    assert (frozen.requires_grad, low.dtype, plain.dtype) == (False, torch.bfloat16, torch.float32)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert len(fast.regions) > 3


@settings(max_examples=80)
@given(
    testing.programs(max_ops=12, differentiable=False),
    st.lists(testing.cuts(), min_size=1, max_size=3),
)
def test_random_cuts_of_graphs_with_writes_give_eagers_result(random, cuts):
    inputs = random.inputs()
    program = aten_program(random.function(), *inputs)
    tq.Pipeline(cuts).apply(program)
    assert_well_cut(program)
    assert_runs_as_eager(program, random.function(), *inputs)


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@settings(max_examples=20)
@given(testing.programs(), testing.cuts())
def test_random_cuts_of_random_programs_give_eagers_result(random, cuts):
    passes = [cuts, tq.CUDAGraphRunner()]
    fast = testing.assert_matches_eager(random.function(), random.inputs, passes)
    for program in fast._scope.programs.values():
        assert_well_cut(program)


@pytest.mark.parametrize("seed", range(2))
def test_a_checkpoint_with_dropout_can_be_cut_anywhere(seed):
    def recomputed(x):
        return checkpoint(lambda y: F.dropout(y.sin()).cos(), x, use_reentrant=False)

    x = torch.randn(8, requires_grad=True)
    fast = testing.assert_matches_eager(recomputed, x, [testing.RandomCuts(seed, 9)], calls=2)
    for region in fast.regions.values():
        assert all(
            port.node.target is not torch._prims.rng_prims.run_and_save_rng_state
            for port in region.outputs
        )
