"""tq.compile, tq.backend and Compiled, as a user meets them."""

import copy
import gc
import inspect
import subprocess
import sys
import warnings
import weakref
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.models import MODELS, gpt2, llama


def runner_only():
    return [tq.ShareRepeats(), tq.CUDAGraphRunner()]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_a_library_model_matches_eager_in_outputs_gradients_and_buffers(name):
    model, inputs = MODELS[name]()
    twin, fast = copy.deepcopy(model), tq.compile(model)
    for seed in range(5):
        given, results = inputs(), []
        for each in (fast, twin):
            each.zero_grad()
            torch.manual_seed(seed)
            output = each(**given)[0]
            output.square().mean().backward()
            results.append((output, gradients(each), dict(each.named_buffers()), torch.rand(1)))
        assert_close(*results, rtol=1e-4, atol=1e-5)
    assert fast.stats.replays >= 6
    assert fast.stats.compiled_regions > 0
    assert fast.stats.fallbacks == 0


@pytest.mark.parametrize("name", MODELS)
def test_a_library_model_matches_eager_in_inference(name):
    model, inputs = MODELS[name]()
    fast = tq.compile(model.eval(), runner_only())
    with torch.no_grad():
        for _ in range(5):
            given = inputs()
            assert_close(fast(**given)[0], model(**given)[0])
    assert (fast.stats.traces, fast.stats.captures, fast.stats.replays) == (1, 1, 4)


def test_nested_inputs_and_outputs_keep_their_structure():
    Pair = namedtuple("Pair", "low high")

    def function(batch, *, scale=2):
        x, (y, z) = batch["x"], batch["rest"]
        return {"pair": Pair(x.minimum(y), x.maximum(z)), "more": [x * scale, None, "text"]}

    fast = tq.compile(function, runner_only())
    for _ in range(4):
        batch = {"x": torch.randn(3), "rest": (torch.randn(3), torch.randn(3))}
        got, wanted = fast(batch, scale=3), function(batch, scale=3)
        assert type(got["pair"]) is Pair
        assert got["more"][1:] == [None, "text"]
        assert_close([got["pair"], got["more"][0]], [wanted["pair"], wanted["more"][0]])
    assert fast.stats.replays == 3


def test_both_sides_of_a_graph_break_replay_and_the_break_has_a_line(capsys):
    def function(x):
        y = x.sin() + 1
        print("between")
        return y.cos() * 2

    fast = tq.compile(function, runner_only())
    for _ in range(4):
        x = torch.randn(3)
        assert_close(fast(x), (x.sin() + 1).cos() * 2)
    assert capsys.readouterr().out == "between\n" * 4
    assert list(fast.regions) == ["g0.inf.r0", "g1.inf.r0"]
    assert fast.stats.replays == 6
    line = function.__code__.co_firstlineno + 2
    assert f"test_front.py:{line}" in str(fast.explain())


def test_fullgraph_names_the_line_of_the_break():
    def function(x):
        print(x)
        return x + 1

    with pytest.raises(tq.QuiltError, match=r"fullgraph=True.*test_front.py:\d+"):
        tq.compile(function, [], fullgraph=True)(torch.ones(2))


def test_it_decorates_functions_and_methods():
    @tq.compile(transforms=[])
    def double(x):
        """Twice x."""
        return x * 2

    class Scaled(nn.Linear):
        @tq.compile(transforms=[])
        def forward(self, x):
            return x @ self.weight * 3

    model, x = Scaled(2, 2), torch.ones(2)
    assert_close(double(x), x * 2)
    assert_close(model(x), x @ model.weight * 3)
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert double.stats.traces == Scaled.forward.stats.traces == 1


def test_torch_compile_takes_a_backend_object():
    model, runner = mlp(), tq.CUDAGraphRunner()
    fast = torch.compile(model, backend=tq.backend([runner]))
    for _ in range(4):
        x = torch.randn(3, 4)
        assert_close(fast(x), model(x))
    assert sum(capture.replays for capture in runner.cache.values()) > 0
    model[0].register_forward_hook(lambda module, args, output: output * 0)
    assert_close(fast(x), model(x))


def test_torch_compile_finds_the_backend_by_name_with_no_import():
    script = """
import sys, torch
model = torch.nn.Linear(4, 4)
fast = torch.compile(model, backend="torchquilt", options={"transforms": ["CUDAGraphRunner"]})
for _ in range(4):
    x = torch.randn(2, 4)
    torch.testing.assert_close(fast(x), model(x))
assert "torchquilt" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_torch_compile_refuses_an_unknown_option():
    fast = torch.compile(lambda x: x + 1, backend="torchquilt", options={"passes": []})
    with pytest.raises(tq.QuiltError, match="Unknown option 'passes'"):
        fast(torch.ones(1))


@pytest.mark.parametrize(
    ("given", "message"),
    [(3, "not int"), (None, "not NoneType"), (nn.Linear, r"Pass Linear\(...\)")],
)
def test_what_is_no_model_is_refused(given, message):
    with pytest.raises(tq.QuiltError, match=message):
        tq.compile(given)


def test_an_error_in_the_model_arrives_as_itself_and_the_next_call_compiles():
    class Picky(nn.Linear):
        def forward(self, x):
            if x.ndim != 2:
                raise KeyError("two dimensions, please")
            return super().forward(x).relu()

    model = Picky(4, 4)
    fast = tq.compile(model, runner_only())
    with pytest.raises(KeyError, match="two dimensions"):
        fast(torch.ones(4))
    with pytest.raises(RuntimeError, match="mat1 and mat2") as raised:
        fast(torch.ones(2, 5))
    assert type(raised.value) is RuntimeError
    for _ in range(3):
        x = torch.randn(2, 4)
        assert_close(fast(x), model(x))
    assert fast.stats.replays > 0
    assert fast.stats.fallbacks == 0


def test_compiling_changes_nothing_in_the_model():
    model, inputs = llama()
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    call = nn.Module.__call__
    tq.compile(model, runner_only())(**inputs()).logits.sum().backward()
    assert before == [(type(module), dict(vars(module))) for module in model.modules()]
    assert not any("dynamo" in str(vars(t)) for t in (*model.parameters(), *model.buffers()))
    assert nn.Module.__call__ is call


def test_it_behaves_as_the_original_module(tmp_path):
    model, inputs = gpt2()
    fast = tq.compile(model, [])
    assert isinstance(fast, tq.Compiled)
    assert isinstance(fast, type(model))
    assert list(fast.state_dict()) == list(model.state_dict())
    assert fast.config is model.config
    assert list(inspect.signature(fast.forward).parameters)[:1] == ["input_ids"]
    assert fast.eval() is fast
    assert not model.training
    fast.load_state_dict(gpt2()[0].state_dict())
    assert fast.to(torch.float64) is fast
    given = inputs()
    assert_close(fast(**given).logits, model(**given).logits)
    fast.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path, dtype=torch.float64)
    assert again.config.architectures == ["GPT2LMHeadModel"]
    assert_close(again(**given).logits, fast(**given).logits)


def test_a_slice_of_a_compiled_sequential_is_a_plain_one():
    assert type(tq.compile(mlp(), [])[:2]) is nn.Sequential


def test_hooks_on_it_run_once_with_each_call():
    model, seen = mlp(), []
    fast, x = tq.compile(model, runner_only()), torch.ones(1, 4)
    fast(x)
    handle = fast.register_forward_hook(lambda module, args, output: seen.append(output))
    fast(x), fast(x)
    handle.remove()
    fast(x)
    assert_close(seen, [model(x)] * 2)


def test_a_wrapped_forward_leaves_the_original_alone():
    model, x = mlp(), torch.ones(1, 4)
    fast = tq.compile(model, [])
    inner = fast.forward
    fast.forward = lambda x: inner(x) + 1
    assert_close(fast(x), model(x) + 1)
    assert fast.stats.traces == 1


class Broken(nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        return y * 2 if y.sum() > -100 else y


def test_twenty_models_of_one_class_all_compile_and_stay_static():
    for size in range(1, 21):
        model, x = Broken(2, 2), torch.randn(size, 2)
        fast = tq.compile(model, [])
        with torch.no_grad():
            assert_close(fast(x), model(x))
        assert fast.stats.traces == 2
        assert not any(region.is_dynamic for region in fast.regions.values())


def test_a_reset_of_torch_compile_costs_no_trace():
    fast, x = tq.compile(Broken(2, 2), []), torch.ones(1, 2)
    first = fast(x)
    torch.compiler.reset()
    assert_close(fast(x), first)
    assert fast.stats.traces == 2


def test_dropping_it_frees_the_model_even_after_a_graph_break():
    model = Broken(2, 2)
    fast, alive = tq.compile(model, runner_only()), weakref.ref(model.weight)
    for _ in range(3):
        fast(torch.ones(1, 2)).sum().backward()
    del fast, model
    gc.collect(), gc.collect()
    assert alive() is None


def test_a_compiled_module_works_inside_another():
    inner = tq.compile(mlp(), [])
    outer, x = nn.Sequential(inner, nn.Tanh()), torch.randn(2, 4)
    assert_close(tq.compile(outer, [])(x), inner.original(x).tanh())


def test_a_weight_behind_an_unused_output_gets_no_gradient():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            return self.a(h := self.body(x)), self.b(h)

    model = Heads()
    twin, fast = copy.deepcopy(model), tq.compile(model, runner_only())
    for head in (0, 1, 0, 1):
        x = torch.randn(3, 2)
        for each in (fast, twin):
            each.zero_grad()
            each(x)[head].sum().backward()
        assert_close(gradients(fast), gradients(twin))


@pytest.mark.parametrize("front", ["tq", "torch"])
def test_inputs_that_come_to_share_memory_give_eagers_result(front):
    def function(a, b):
        a.mul_(2)
        return a + b

    torch.compiler.reset()
    backend = tq.backend(runner_only())
    fast = (
        tq.compile(function, runner_only())
        if front == "tq"
        else torch.compile(function, backend=backend)
    )
    cuts = [(0, 4), (0, 4), (0, 1), (2, 0), (0, 0), (0, 4)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tq.QuiltWarning)
        assert_close(fast(torch.ones(4), torch.ones(4)), torch.full((4,), 3.0))
        for i, j in cuts:
            ours = torch.randn(8)
            eagers = ours.clone()
            got = fast(ours[i : i + 4], ours[j : j + 4])
            assert_close((got, ours), (function(eagers[i : i + 4], eagers[j : j + 4]), eagers))


def test_torch_func_transforms_run_eagerly_and_say_so():
    fast, x = tq.compile(lambda x: x.sin().sum(), []), torch.randn(3)
    with pytest.warns(tq.QuiltWarning, match="torch.func"):
        assert_close(torch.func.grad(fast)(x), x.cos())


def test_endless_retracing_stops_and_names_the_input():
    fast = tq.compile(lambda x, mode: x + len(mode), [])
    with pytest.warns(tq.QuiltWarning, match="mode has changed again"):
        for n in range(34):
            assert_close(fast(torch.zeros(1), "m" * n), torch.full((1,), float(n)))
    assert (fast.stats.traces, fast.stats.fallbacks) == (32, 2)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_draw_whose_result_is_unused_still_moves_the_generator(requires_grad):
    def function(x):
        torch.rand(3)
        return x + torch.rand(3)

    x, results = torch.zeros(3, requires_grad=requires_grad), []
    for each in (tq.compile(function, runner_only()), function):
        torch.manual_seed(0)
        results.append([each(x) for _ in range(3)])
    assert_close(*results)


def test_a_default_device_is_traced_and_guarded():
    model, inputs = llama()
    fast, given = tq.compile(model.eval(), runner_only()), inputs()
    for _ in range(3):
        with torch.device("cpu"), torch.no_grad():
            assert_close(fast(**given).logits, model(**given).logits)
    assert (fast.stats.traces, fast.stats.replays, fast.stats.fallbacks) == (1, 2, 0)
    make = tq.compile(lambda x: (x + 1, torch.ones(2)), [])
    for device in ("cpu", "meta"):
        x = torch.ones(2)
        with torch.device(device):
            assert make(x)[1].device.type == device


def test_a_model_of_which_nothing_can_be_traced_says_so():
    model, x = nn.LSTM(2, 2), torch.randn(200, 1, 2)
    fast = tq.compile(model, [])
    with pytest.warns(tq.QuiltWarning, match="nothing was compiled"):
        assert_close(fast(x), model(x))
    assert "recurrent layer" in str(fast.explain())
