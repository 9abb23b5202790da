"""Stacking passes, and what a pass that goes wrong is told."""

import copy
import operator
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import torchquilt as tq
from torchquilt import testing
from torchquilt.torch_compile import default_backend


@dataclass(frozen=True)
class FastGelu(tq.Transform):
    stage = tq.Stage.REWRITE

    def apply(self, program: tq.Program) -> tq.Program:
        for node in program.graph_module.graph.nodes:
            if node.target is torch.nn.functional.gelu:
                node.update_kwarg("approximate", "tanh")
        return program


class Plain(tq.Transform):
    stage = tq.Stage.PARTITION

    def __init__(self, size, name="plain"):
        self.size, self.name, self.seen = size, name, []

    def apply(self, program):
        return program


@tq.transform
def scale_sines(program, by=2.0):
    graph = program.graph_module.graph
    for node in tq.find_nodes(program, torch.sin):
        with graph.inserting_after(node):
            scaled = graph.call_function(operator.mul, (node, by))
        node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)
    return program


def model(x):
    y = x.sin()
    return y.cos() + 1


SIN_LINE = f"test_pipeline.py:{model.__code__.co_firstlineno + 1}"


def editing(edit, stage=tq.Stage.REWRITE):
    """A pass that hands ``edit`` the graph and the model's sine."""

    @tq.transform(stage)
    def faulty(program):
        edit(program.graph_module.graph, *tq.find_nodes(program, "sin"))
        return program

    return faulty


def test_a_rewritten_op_gets_its_own_gradient():
    x = torch.linspace(-3, 3, 16, dtype=torch.float64, requires_grad=True)
    found, expected = tq.compile(nn.GELU(), [FastGelu()])(x), F.gelu(x, approximate="tanh")
    grads = [torch.autograd.grad(y.sum(), x)[0] for y in (found, expected, F.gelu(x))]
    torch.testing.assert_close([found, grads[0]], [expected, grads[1]])
    assert not torch.allclose(grads[0], grads[2])


def test_a_pipeline_prints_as_the_code_that_builds_it():
    inner = tq.Pipeline([tq.SplitAt(F.gelu, torch.ops.aten.mm), tq.SplitByModule(nn.Linear)])
    pipeline = tq.Pipeline(FastGelu(), inner, "Inductor", ("CheckNaN", {"inf": True}))
    assert repr(pipeline) == (
        "Pipeline([FastGelu(), Pipeline([SplitAt(torch.nn.functional.gelu, torch.ops.aten.mm), "
        "SplitByModule(torch.nn.Linear)]), 'Inductor', ('CheckNaN', {'inf': True})])"
    )
    names = {name: getattr(tq, name) for name in ("Pipeline", "SplitAt", "SplitByModule")}
    assert eval(repr(pipeline), {**names, "torch": torch, "FastGelu": FastGelu}) == pipeline


def test_plain_classes_and_functions_print_their_options():
    assert repr(tq.Pipeline(scale_sines(by=3), Plain(2))) == (
        "Pipeline([scale_sines(by=3), Plain(size=2)])"
    )


def test_a_pass_may_have_options_called_like_its_methods():
    @dataclass(frozen=True)
    class Tag(tq.Transform):
        stage = tq.Stage.WRAP
        name: str
        options: tuple = ()
        cut: int = 0

        def apply(self, program):
            return program

    assert Tag("a", (1,)).as_code() == "Tag(name='a', options=(1,))"
    testing.assert_matches_eager(model, torch.randn(3), [Tag("a", (1,))], calls=1)


def test_passes_run_in_the_order_listed_however_they_nest():
    x = torch.randn(3)
    to_sin = tq.ReplacePattern(torch.cos, torch.sin)
    first = tq.compile(model, [tq.Pipeline([to_sin]), scale_sines(by=3.0)])
    second = tq.compile(model, [scale_sines, [to_sin]])
    torch.testing.assert_close(first(x), (x.sin() * 3).sin() * 3 + 1)
    torch.testing.assert_close(second(x), (x.sin() * 2).sin() + 1)


def test_torch_compile_takes_transforms_as_an_option():
    x, options = torch.randn(3), {"transforms": [scale_sines, "SplitAt('cos')"]}
    # In a bare checkout there is no entry point to find the name by.
    backend = "torchquilt" if "torchquilt" in torch.compiler.list_backends() else default_backend
    fast = torch.compile(lambda x: model(x), backend=backend, options=options)
    torch.testing.assert_close(fast(x), (x.sin() * 2).cos() + 1)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([3], r"3 \(of type int\), which is not a transform"),
        ([FastGelu], r"class FastGelu.*Write FastGelu\(\)"),
        ([model], "@tq.transform"),
        ([Plain(1), FastGelu()], r"FastGelu \(REWRITE\), plain \(PARTITION\)"),
        (["Inductor", tq.Pipeline([FastGelu()])], r"FastGelu \(REWRITE\), Inductor \(COMPILE\)"),
        (["SplitAt(torch.relu)"], "options are literals"),
        ([("CheckNaN", {"nan": 1})], "Cannot build the pass 'CheckNaN'.*inf"),
        ([type("Lost", (tq.Transform,), {"apply": None})()], "Lost has no stage"),
    ],
)
def test_a_bad_list_is_refused_with_the_fix(transforms, message):
    with pytest.raises(tq.QuiltError, match=message):
        tq.compile(model, transforms)


def test_declared_order_is_enforced():
    late = tq.transform(runs_after=[FastGelu])(lambda program: program)
    early = tq.transform(runs_before=["fast_gelu"])(lambda program: program)
    needy = tq.transform(requires=[FastGelu])(lambda program: program)
    assert len(tq.compile(model, [early, FastGelu(), late, tq.Pipeline([needy])]).pipeline) == 4
    for wrong, message in [
        ([late, FastGelu()], "must run after FastGelu"),
        ([FastGelu(), early], "must run before FastGelu"),
        ([needy], "requires FastGelu"),
    ]:
        with pytest.raises(tq.QuiltError, match=message):
            tq.compile(model, wrong)


class SineToTanh(torch.fx.Transformer):
    def call_method(self, target, args, kwargs):
        return super().call_method("tanh" if target == "sin" else target, args, kwargs)


class InPlace(PassBase):
    def call(self, graph_module):
        on_graph(graph_module.graph)
        return PassResult(graph_module, True)


def on_graph(graph):
    for node in graph.find_nodes(op="call_method", target="sin"):
        node.target = "tanh"


def on_module(gm):
    return SineToTanh(gm).transform()


@pytest.mark.parametrize(
    "fx_pass", [on_graph, on_module, InPlace(), tq.FxPass(lambda m: on_module(m))]
)
def test_an_fx_pass_is_used_as_it_is(fx_pass):
    x = torch.randn(3, requires_grad=True)
    fast = tq.compile(model, [fx_pass])
    torch.testing.assert_close(fast(x), x.tanh().cos() + 1)
    region = fast.regions["g0.fwd.r0"]
    assert region.inputs[0].name == "x"
    assert str(region.source[0]) == SIN_LINE


@pytest.mark.parametrize("whole", [False, True])
def test_cuts_survive_a_pass_that_returns_a_new_module_or_program(whole):
    @tq.transform(tq.Stage.PARTITION)
    def copying(program):
        module = torch.fx.GraphModule(
            program.graph_module, copy.deepcopy(program.graph_module.graph)
        )
        next(n for n in module.graph.nodes if n.name == "sin").target = torch.ops.aten.tanh.default
        if whole:
            return tq.Program(program.name, program.direction, module)
        program.graph_module = module
        return program

    x, fast = torch.randn(3), tq.compile(model, [tq.SplitAt("cos"), copying])
    torch.testing.assert_close(fast(x), x.tanh().cos() + 1)
    assert len(fast.regions) == 3


def shrink(graph, sine):
    with graph.inserting_after(sine):
        part = graph.call_function(torch.ops.aten.slice.Tensor, (sine, 0, 0, 2))
    sine.replace_all_uses_with(part, lambda user: user is not part)


def shrink_a_copy(gm):
    module = torch.fx.GraphModule(gm, copy.deepcopy(gm.graph))
    shrink(module.graph, *module.graph.find_nodes(op="call_method", target="sin"))
    return module


@pytest.mark.parametrize("stage", [tq.Stage.REWRITE, tq.Stage.PARTITION])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda graph, sine: 1 / 0, r"failed on g0.*ZeroDivisionError"),
        (lambda graph, sine: sine.next.append(sine), "'\\w+' is used before it is defined"),
        (lambda graph, sine: sine.update_kwarg("bogus", 1), f"cannot run.*{SIN_LINE}"),
        (shrink, r"output 0 was torch.float32\[3\].* now torch.float32\[2\]"),
        (lambda graph, sine: graph.call_function(torch.neg, (sine,)), "stands after the output"),
        (lambda graph, sine: graph.erase_node(graph.output_node()), "no output"),
    ],
)
def test_a_faulty_pass_is_named_with_its_package_graph_and_line(stage, edit, message):
    with pytest.raises(tq.TransformError, match=message) as caught:
        tq.compile(model, [editing(edit, stage)])(torch.randn(3))
    for part in ("faulty (from ", "test_pipeline)", " g0", "test_pipeline.py:"):
        assert part in str(caught.value)


def test_a_new_module_is_verified_too():
    with pytest.raises(tq.TransformError, match=r"shrink_a_copy .*output 0"):
        tq.compile(model, [shrink_a_copy])(torch.randn(3))


@pytest.mark.parametrize("front", ["tq.compile", "torch.compile"])
def test_a_pass_that_returns_nothing_reaches_the_user_as_a_transform_error(front):
    @tq.transform
    def forgetful(program):
        pass

    fast = tq.compile(model, [forgetful])
    if front == "torch.compile":
        fast = torch.compile(lambda x: model(x), backend=tq.backend([forgetful]))
    with pytest.raises(tq.TransformError, match=r"forgetful .* returned None .*return program"):
        fast(torch.randn(3))


def test_an_error_raised_on_purpose_keeps_its_type():
    def refuse(graph, sine):
        raise tq.GuardError("not this one")

    with pytest.raises(tq.GuardError, match="not this one"):
        tq.compile(model, [editing(refuse)])(torch.randn(3))


def reshaped_in_place(x):
    y = x.sin()
    y.unsqueeze_(0)
    return y.expand(2, 3).t_().clone()


def under_modes(x):
    with torch.autocast("cpu", torch.bfloat16):
        low = x[None].sin() @ x[:, None]
    with torch.no_grad():
        frozen = x.sin()
    return low, frozen, x * 2


def with_control_flow(x):
    return torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1, (x.sin(),))


def with_unknown_sizes(x):
    return x[x.sin() > 0].sin().sum()


def mapped(x):
    return torch.vmap(lambda y: y.sin() + 1)(x)


@pytest.mark.parametrize(
    "function", [reshaped_in_place, under_modes, with_control_flow, with_unknown_sizes, mapped]
)
def test_verifying_an_edit_is_safe_in_any_torch_level_graph(function):
    fast = tq.compile(function, [scale_sines(by=1.0)], fullgraph=True)
    x = torch.randn(3, requires_grad=True)
    torch.testing.assert_close(fast(x), function(x))
    assert "mul(" in fast._scope.traced["g0"].history[0].diff
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_shapes_and_source_lines_follow_an_edit():
    def widen(graph, sine):
        with graph.inserting_before(sine):
            wide = graph.call_method("double", sine.args)
            narrow = graph.call_method("float", (graph.call_method("tanh", (wide,)),))
        sine.replace_all_uses_with(narrow)
        graph.erase_node(sine)

    @tq.transform
    def look(program):
        dtypes.extend(tq.value_of(node).dtype for node in tq.find_nodes(program, "tanh"))
        return program

    dtypes, fast = [], tq.compile(model, [editing(widen), look, tq.SplitAt("tanh")])
    fast(torch.randn(3))
    assert dtypes == [torch.float64]
    assert [str(line) for line in fast.regions["g0.inf.r1"].source] == [SIN_LINE]


def test_a_pass_that_changes_nothing_runs_no_op_and_compiles_no_code(monkeypatch):
    program = tq.Program("g0", "traced", torch.fx.symbolic_trace(model))
    monkeypatch.setattr("torchquilt.transforms.toolkit.verify.propagate", None)
    monkeypatch.setattr(type(program.graph_module), "recompile", None)
    tq.Pipeline([FastGelu()]).apply(program)
    assert [(record.transform, record.diff) for record in program.history] == [("FastGelu", "")]


def test_passes_that_hold_ops_and_functions_survive_pickle():
    pipeline = tq.Pipeline(
        tq.ReplacePattern(torch.ops.aten.gelu, torch.Tensor.relu),
        scale_sines(by=3),
        tq.SplitAt(torch.ops.aten.mm.default, F.softmax),
        tq.CastRegions(nn.Linear, dtype=torch.float16),
    )
    for twin in (pickle.loads(pickle.dumps(pipeline)), copy.deepcopy(pipeline)):
        assert repr(twin) == repr(pipeline)
        assert twin[2] == pipeline[2]
