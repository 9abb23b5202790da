"""Tensors that passes own: buffers that they add, and what they derive from weights."""

import copy
import gc
import pickle
import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")
RUNNER = "CUDAGraphRunner"
made = Counter()


@pytest.fixture(autouse=True)
def _count_from_zero():
    made.clear()


def squash(weight):
    made["squash"] += 1
    return (3 * weight).tanh()


def to_int8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scale).round().to(torch.int8), scale


@tq.transform
def derived(program, function=squash):
    for node in tq.find_nodes(program, F.linear):
        node.update_arg(1, tq.derive(program, function, node.args[1]))
    return program


@tq.transform
def quantised(program):
    graph = program.graph_module.graph
    for node in tq.find_nodes(program, F.linear):
        parts = tq.derive(program, to_int8, node.args[1])
        with graph.inserting_before(node):
            node.update_arg(1, graph.call_function(torch.mul, parts))
    return program


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.fc(x).sin()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(x @ self.fc.weight)


def blocks(count=3):
    return nn.Sequential(*(Block() for _ in range(count)))


def expected(model, x, function=lambda w: (3 * w).tanh()):
    for block in model:
        x = x + F.linear(x, function(block.fc.weight), block.fc.bias).sin()
    return x


@torch.no_grad()
def test_it_is_made_once_per_block_and_static_in_captures(device):
    model, x = blocks().to(device), torch.randn(4, 8, device=device)
    fast = tq.compile(model, [derived, "ShareRepeats", RUNNER])
    for rows in (x, x, x, x[:2], x):
        assert_close(fast(rows), expected(model, rows))
    assert made["squash"] == 3 and fast.stats.traces == 2 and fast.stats.replays > 0
    regions = [region for name, region in fast.regions.items() if name.startswith("g0.")]
    ports = {port.name: port for region in regions for port in region.inputs}
    assert all(ports[f"squash({i}.fc.weight)"].static for i in range(3))
    assert len(regions) == 3 and len({region.fingerprint for region in regions}) == 1


def replace(layer):
    layer.weight = nn.Parameter(torch.randn(8, 8))


def through_numpy(layer):
    layer.weight.detach().numpy()[0, 0] += 1


def through_a_replay(layer, scale=tq.compile(lambda w: w.data.mul_(0.9).sum(), [RUNNER])):  # noqa: B008
    scale(layer.weight)


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(0.9),
    "through data": lambda layer: layer.weight.data[1, 2].add_(1),
    "through a state dict": lambda layer: layer.state_dict()["weight"].neg_(),
    "loaded": lambda layer: layer.load_state_dict(nn.Linear(8, 8).state_dict()),
    "foreach": lambda layer: torch._foreach_add_([layer.weight.data], 0.1),
    "data set": lambda layer: setattr(layer.weight, "data", torch.randn(8, 8)),
    "there and back": lambda layer: layer.half().float(),
    "replaced": replace,
    "numpy": through_numpy,
    "replay": through_a_replay,
    "address taken": lambda layer: layer.weight.data_ptr(),
    "nothing": lambda layer: None,
}


@torch.no_grad()
def test_two_compiled_models_follow_any_run_of_changes():
    model, x, rng = blocks(), torch.randn(4, 8), random.Random(0)
    both = [tq.compile(model, [derived, RUNNER]), tq.compile(model, [derived, "ShareRepeats"])]
    for name in [*CHANGES, *["replay"] * 6, *rng.choices(list(CHANGES), k=150)]:
        CHANGES[name](model[0 if name == "replay" else rng.randrange(3)].fc)
        for fast in rng.sample(both, rng.randint(0, 2)):
            assert_close(fast(x), expected(model, x), msg=name)
    assert [fast.stats.traces for fast in both] == [1, 1] and both[0].stats.replays > 0


@torch.no_grad()
def test_a_write_remakes_that_tensor_alone_and_keeps_the_capture(device):
    model, x = blocks().to(device), torch.randn(4, 8, device=device)
    fast = tq.compile(model, [derived, RUNNER])
    for _ in range(4):
        fast(x)
    before = dict(fast.stats)
    model[1].fc.weight.data.mul_(2)
    assert_close(fast(x), expected(model, x))
    assert made["squash"] == 4 and dict(fast.stats) == {**before, "replays": before["replays"] + 1}


@torch.no_grad()
def test_it_follows_a_model_to_another_dtype_and_frees_the_old_tensors():
    held = []

    @tq.transform
    def look(program):
        held.extend(weakref.ref(each.untyped_storage()) for each in program.graph_module.buffers())
        return program

    model, x = blocks(1), torch.randn(4, 8)
    fast = tq.compile(model, [derived, look])
    fast(x)
    model.double()
    assert_close(fast(x.double()), expected(model, x.double()))
    gc.collect()
    assert [each() is None for each in held] == [True, False]


@pytest.mark.parametrize("stack", [[RUNNER], ["Inductor", RUNNER]])
@torch.no_grad()
def test_a_weight_that_the_graph_also_reads_is_not_derived_again(stack):
    model, x = Tied(), torch.randn(4, 8)
    fast = tq.compile(model, [derived, *stack])
    for step in range(8):
        if step == 4:
            model.fc.weight.data.mul_(0.5)
        weight, bias = model.fc.weight, model.fc.bias
        assert_close(fast(x), F.linear(x @ weight, (3 * weight).tanh(), bias))
    assert made["squash"] == 2 and fast.stats.replays > 0


@torch.no_grad()
def test_layers_that_take_turns_in_one_graph_each_have_their_own():
    class Breaking(Block):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x + self.fc(x).sin()

    model, x = nn.Sequential(*(Breaking() for _ in range(3))), torch.randn(4, 8)
    fast = tq.compile(model, [derived, RUNNER])
    for _ in range(4):
        assert_close(fast(x), expected(model, x))
    assert made["squash"] == 3


@torch.no_grad()
def test_weights_that_are_mapped_from_a_file_are_followed(tmp_path):
    model, x = blocks(1), torch.randn(4, 8)
    save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    fast = tq.compile(model, [derived, RUNNER])
    for _ in range(3):
        model[0].fc.weight.data.mul_(0.5)
        assert_close(fast(x), expected(model, x))


@torch.no_grad()
def test_memory_that_is_not_torchs_is_compared_and_the_user_is_told():
    model, x, array = blocks(1), torch.randn(4, 8), np.ones((8, 8), np.float32)
    model[0].fc.weight = nn.Parameter(torch.from_numpy(array))
    fast = tq.compile(model, [derived])
    with pytest.warns(tq.QuiltWarning, match="derived: a weight is compared with a copy"):
        fast(x)
    fast(x)
    array[3, 3] = -1
    assert_close(fast(x), expected(model, x))
    assert made["squash"] == 2


@torch.no_grad()
def test_the_user_is_told_only_if_every_call_derives_in_vain():
    model, x = blocks(1), torch.randn(4, 8)
    fast = tq.compile(model, [derived])
    for _ in range(4):
        fast(x), model[0].fc.weight.data_ptr(), fast(x)
    with pytest.warns(tq.QuiltWarning, match="derived again on every call"):
        for _ in range(3):
            model[0].fc.weight.data_ptr(), fast(x)


def test_no_mode_of_the_first_call_is_kept():
    model, x, square = blocks(1), torch.randn(4, 8), lambda w: w @ w
    fast = tq.compile(model, [derived(function=square)])
    with torch.inference_mode(), torch.autocast("cpu"):
        fast(x)
    assert_close(fast(x), expected(model, x, square))
    fast(x).sum().backward()
    with torch.inference_mode():
        model = blocks(1)
        fast = tq.compile(model, [derived])
        for _ in range(2):
            model[0].fc.weight.mul_(2)
            assert_close(fast(x), expected(model, x))


@pytest.mark.parametrize("stack", [[RUNNER], ["ShareRepeats", RUNNER]])
def test_training_gives_eagers_gradients(stack):
    model, x = blocks(), torch.randn(4, 8)
    twin, fast = copy.deepcopy(model), tq.compile(model, [derived, *stack])
    for _ in range(5):
        for owner, out in (model, fast(x)), (twin, expected(twin, x)):
            owner.zero_grad()
            out.square().mean().backward()
            torch.optim.SGD(owner.parameters(), 0.01).step()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert fast.stats.replays > 0 and fast.stats.captures == 2


def whole_step(model, passes):
    def step(x):
        model(x).square().mean().backward()

    return tq.compile(step, passes)


def test_a_compiled_step_takes_the_gradient_through_the_function_too():
    model, x = blocks(1), torch.randn(4, 8)
    weight = model[0].fc.weight
    halved = derived(function=lambda w: w / 2)
    (step := whole_step(model, [by_layer, halved]))(x)
    assert step.stats.traces == 1
    loss = expected(model, x, lambda w: w / 2).square().mean()
    assert_close(weight.grad, torch.autograd.grad(loss, weight)[0])
    with pytest.raises(tq.TransformError, match="no gradient"):
        whole_step(model, [signs])(x)


@tq.transform
def signs(program):
    (node,) = tq.find_nodes(program, F.linear)
    positive = tq.derive(program, lambda w: w > 0, node.args[1])
    with node.graph.inserting_before(node):
        node.update_arg(1, node.graph.call_method("float", (positive,)))
    return program


def test_a_second_derivative_goes_through_the_function():
    model, x = blocks(1), torch.randn(4, 8)
    fast, weight = tq.compile(model, [derived]), model[0].fc.weight

    def second(out):
        (first,) = torch.autograd.grad(out.square().sum(), weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), weight)

    with pytest.warns(tq.QuiltWarning, match="runs again in eager"):
        assert_close(second(fast(x)), second(expected(model, x)), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("bias", [True, False])
def test_a_gradient_that_cannot_reach_its_weight_is_an_error(bias):
    model, x = nn.Linear(8, 8, bias), torch.randn(4, 8)
    for rounding in quantised, derived(function=lambda w: torch.from_numpy(w.numpy().round(1))):
        out = tq.compile(model, [rounding])(x)
        with pytest.raises(tq.TransformError, match=rf"{rounding.name} derived .*no gradient"):
            out.sum().backward()


def test_other_gradients_pass_an_integer_tensor():
    model, x = blocks(1), torch.randn(4, 8, requires_grad=True)
    fast, plain = tq.compile(model, [quantised]), lambda w: torch.mul(*to_int8(w))
    (wanted,) = torch.autograd.grad(expected(model, x, plain).sum(), x)
    assert_close(torch.autograd.grad(fast(x).sum(), x)[0], wanted)
    model[0].fc.weight.requires_grad_(False)
    fast(x).sum().backward()
    assert_close(x.grad, wanted)


def test_a_backward_is_not_given_newer_values_than_its_forward_had():
    model, x = blocks(1).requires_grad_(False), torch.randn(4, 8, requires_grad=True)
    fast = tq.compile(model, [derived])
    first, second = fast(x), fast(x)
    model[0].fc.weight.data_ptr()
    fast(x)
    first.sum().backward()
    model[0].fc.weight.mul_(2)
    fast(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


@tq.transform
def by_layer(program):
    """Its lambda reads the loop's variable, and it replaces every use of the weight."""
    for number, node in enumerate(tq.find_nodes(program, F.linear), 1):
        weight = node.args[1]
        weight.replace_all_uses_with(tq.derive(program, lambda w: w / number, weight))  # noqa: B023
    return program


@torch.no_grad()
def test_what_is_derived_in_a_copy_of_the_graph_follows_its_weight():
    @tq.transform
    def in_a_copy(program):
        module = program.graph_module
        program.graph_module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        return derived.apply(program)

    model, x = blocks(2), torch.randn(4, 8)
    fast = tq.compile(model, [in_a_copy, RUNNER])
    for _ in range(3):
        model[1].fc.weight.data.mul_(0.5)
        assert_close(fast(x), expected(model, x))


REOPEN = {
    "as it is": lambda fast, file: fast,
    "saved": lambda fast, file: (fast.save(file), tq.load(file))[1],
    "pickled": lambda fast, file: pickle.loads(pickle.dumps(fast)),
    "copied": lambda fast, file: copy.deepcopy(fast),
}


@pytest.mark.parametrize("how", REOPEN)
def test_derived_tensors_stack_and_survive_saving(how, tmp_path):
    def wanted(weights):
        out = x
        for i in range(3):
            weight = (3 * weights[f"{i}.fc.weight"] / (i + 1)).tanh()
            out = out + F.linear(out, weight, weights[f"{i}.fc.bias"]).sin()
        return out

    x, fast = torch.randn(4, 8), tq.compile(blocks(), [by_layer, derived, "ShareRepeats", RUNNER])
    fast(x)
    fast = REOPEN[how](fast, tmp_path / "model.quilt")
    traces, weights = fast.stats.traces, dict(fast.named_parameters())
    for _ in range(4):
        weights["0.fc.weight"].data.mul_(1.5)
        assert_close(out := fast(x), wanted(weights))
    first = weights["0.fc.weight"]
    assert_close(*(torch.autograd.grad(y.sum(), first) for y in (out, wanted(weights))))
    assert fast.stats.traces == traces == (how == "as it is") and fast.stats.replays > 0


@tq.transform
def scaled(program, how="buffer"):
    module, graph = program.graph_module, program.graph_module.graph
    for i, node in enumerate(tq.find_nodes(program, torch.sin)):
        scale = torch.full((8,), i + 2.0)
        with graph.inserting_before(node):
            if how == "module":
                module.add_module(f"scale{i}", layer := nn.Linear(8, 8, bias=False))
                layer.weight.data = scale.diag()
                node.update_arg(0, graph.call_module(f"scale{i}", node.args))
                continue
            if how == "buffer":
                module.register_buffer(f"scale{i}", scale)
                module.register_buffer(f"unused{i}", scale)
            else:
                setattr(module, f"scale{i}", nn.Parameter(scale) if how == "parameter" else scale)
            node.update_arg(
                0, graph.call_function(torch.mul, (*node.args, graph.get_attr(f"scale{i}")))
            )
    return program


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("how", ["buffer", "attribute", "parameter", "module"])
def test_a_tensor_that_a_pass_adds_just_works(how, tmp_path):
    model, x = blocks(), torch.randn(4, 8)
    wanted = x
    for i, block in enumerate(model):
        wanted = wanted + (block.fc(wanted) * (i + 2)).sin()
    fast = tq.compile(model, [scaled(how=how), "ShareRepeats", RUNNER])
    gradients = [torch.autograd.grad(y.sum(), model[0].fc.weight) for y in (fast(x), wanted)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
    fast.save(tmp_path / "model.quilt")
    loaded = tq.load(tmp_path / "model.quilt")
    for _ in range(4):
        assert_close(loaded(x), wanted, rtol=1e-4, atol=1e-4)
    assert loaded.stats.traces == 0 and loaded.stats.replays > 0


@torch.no_grad()
def test_a_buffer_works_after_autograd_too():
    late = tq.transform(tq.Stage.PARTITION)(late_buffer)
    x = torch.randn(4, 8)
    assert_close(tq.compile(lambda x: x.sin(), [late, RUNNER])(x), (2 * x).sin())


def late_buffer(program):
    graph, (node,) = program.graph_module.graph, tq.find_nodes(program, torch.sin)
    program.graph_module.register_buffer("two", torch.full((8,), 2.0))
    with graph.inserting_before(node):
        given = node.args[0], graph.get_attr("two")
        node.update_arg(0, graph.call_function(torch.ops.aten.mul.Tensor, given))
    return program


@torch.no_grad()
def test_the_graph_that_runs_when_inputs_overlap_derives_too():
    class Adding(Tied):
        def forward(self, x, y):
            return self.fc(x.add_(1) + y)

    model, x = Adding(), torch.zeros(5, 8)
    fast = tq.compile(model, [derived])
    fast(torch.zeros(4, 8), torch.zeros(4, 8))
    model.fc.weight.data = torch.randn(8, 8)
    with pytest.warns(tq.QuiltWarning, match="overlaps"):
        got = fast(x[:4], x[1:])
    assert_close(got, F.linear(x[:4] + x[1:], squash(model.fc.weight), model.fc.bias))


def test_it_works_under_torch_compile_and_in_a_plan():
    model, x = blocks(), torch.randn(4, 8)
    assert_close(torch.compile(model, backend=tq.backend([derived]))(x), expected(model, x))
    assert "squash(0.fc.weight)" in str(tq.plan(model, x, transforms=[derived, RUNNER]).to_dict())


def from_the_argument(program):
    tq.derive(program, squash, tq.find_nodes(program, F.linear)[0].args[0])


def from_traced_values(program):
    (node,) = tq.find_nodes(program, F.linear)
    program.graph_module.register_buffer("half_weight", tq.value_of(node.args[1]) / 2)
    with node.graph.inserting_before(node):
        node.update_arg(1, node.graph.get_attr("half_weight"))


def writing_to_it(program):
    (node,) = tq.find_nodes(derived.apply(program), F.linear)
    with node.graph.inserting_before(node):
        node.graph.call_method("mul_", (node.graph.call_method("detach", node.args[1:2]), 2))


def without_a_derivative(program):
    (node,) = tq.find_nodes(program, torch.sin)
    node.op, node.target, node.args = "call_function", torch.special.zeta, node.args * 2


MISTAKES = {
    from_the_argument: "got 'input'. tq.is_weight",
    from_traced_values: "hold no numbers",
    writing_to_it: "writes to it or to its weight",
    without_a_derivative: "cannot go through autograd.*zeta",
    derived(function=lambda w: w.mul_(2)).apply: "wrote to its weight",
    derived(function=lambda w: w.tolist()).apply: "must be a dense tensor",
    derived(function=lambda w: w.view(3)).apply: "raised RuntimeError",
}


@pytest.mark.parametrize(("edit", "message"), MISTAKES.items())
def test_a_pass_that_cannot_be_applied_is_an_error_that_names_it(edit, message):
    @tq.transform
    def mistaken(program):
        edit(program)
        return program

    fast = tq.compile(blocks(1), [mistaken])
    for _ in range(2):
        with pytest.raises(tq.TransformError, match=message) as caught:
            fast(torch.randn(4, 8))
        assert "mistaken" in str(caught.value)


@torch.no_grad()
def test_a_shape_that_follows_the_values_is_an_error_when_it_changes():
    model, x = nn.Linear(8, 8, bias=False), torch.randn(4, 8)
    model.weight.fill_(1)
    fast = tq.compile(model, [derived(function=lambda w: w[w.sum(1) > 0])])
    fast(x)
    model.weight[0] = 0
    for _ in range(2):
        with pytest.raises(tq.TransformError, match=r"derived derived.*\[8, 8\].*\[7, 8\]"):
            fast(x)


@pytest.mark.parametrize("bind", [lambda f: lambda w: f(w), lambda f: lambda w, f=f: f(w)])
def test_a_helper_of_the_function_keeps_its_variables_too(bind):
    @tq.transform
    def scaled(program):
        for factor, node in enumerate(tq.find_nodes(program, F.linear), 2):
            helper = bind(lambda w: w * factor)  # noqa: B023
            node.update_arg(1, tq.derive(program, helper, node.args[1]))
        return program

    model, x = nn.Sequential(nn.Linear(8, 8, False), nn.Linear(8, 8, False)), torch.randn(2, 8)
    fast = tq.compile(model, [scaled])
    for _ in range(2):
        assert_close(fast(x), model(x) * 6)
        model[0].weight.data.mul_(0.5)


def test_a_result_that_was_derived_stays_as_it_was_returned():
    @tq.transform
    def folded(program):
        for node in tq.find_nodes(program, torch.exp):
            node.replace_all_uses_with(tq.derive(program, torch.exp, node.args[0]))
        return program

    class Table(nn.Linear):
        def forward(self, x):
            return self.weight.exp(), self.bias.exp()[1:], x + 1

    model, x = Table(8, 8).requires_grad_(False), torch.ones(1)
    fast, results = tq.compile(model, [folded]), []
    for _ in range(2):
        results.append((fast(x), model(x)))
        model.weight.add_(1), model.bias.add_(1)
    assert_close(*zip(*results, strict=True))


def test_a_graph_that_sets_the_data_of_a_followed_weight_is_refused():
    class Shrinking(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight / 2
            return super().forward(x)

    with pytest.raises(tq.TransformError, match="writes to it or to its weight"):
        tq.compile(Shrinking(8, 8).requires_grad_(False), [derived])(torch.ones(8))
