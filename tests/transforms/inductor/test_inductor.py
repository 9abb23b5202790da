import copy
import json
import pickle
import random
import subprocess
import sys
import warnings

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._sympy.functions import FloorDiv

import torchquilt as tq
from torchquilt._compat import inductor
from torchquilt.transforms.inductor import CompiledRegion, batch
from torchquilt.transforms.inductor.shortcuts import linear_stride

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


@pytest.fixture(autouse=True)
def _no_disk_cache(monkeypatch):
    monkeypatch.setenv("TORCHQUILT_CACHE_MB", "0")


def compilers(fast):
    return [region.compiler for region in fast.regions.values()]


def around_a_product(x, w):
    return ((x.sin() + 1) @ w).cos() * 2


def test_a_small_function_is_compiled_and_shows_its_code(device):
    fast = tq.compile(around_a_product, [tq.ShareRepeats(), tq.Inductor()])
    x, w = torch.randn(2, 4, 4, device=device)
    assert_close(fast(x, w), around_a_product(x, w))
    assert compilers(fast) == ["Inductor"]
    assert fast.stats.compiled_regions == 1
    assert "def call(" in fast.regions["g0.inf.r0"].code


def test_compiling_leaves_torch_as_it_was():
    before = inductor.cpp_codegen.stride_at_vec_range, inductor.config.get_config_copy()
    tq.compile(lambda a, b: a @ b, [tq.Inductor()])(torch.eye(2), torch.eye(2))
    assert (inductor.cpp_codegen.stride_at_vec_range, inductor.config.get_config_copy()) == before


def test_the_shortcut_to_a_stride_agrees_with_sympy_or_declines():
    x, y, size = sympy.symbols("x y size", integer=True, nonnegative=True)
    factors = [1, 3, x, x, y, size, size + 1, x + 2, FloorDiv(x, 4), FloorDiv(y, 4), x % size]
    draw, answered = random.Random(0), 0
    for _ in range(200):
        index = sympy.Add(*(sympy.Mul(*draw.choices(factors, k=2)) for _ in range(3)))
        if (stride := linear_stride(index, x)) is not None:
            assert sympy.expand(index.subs(x, x + 1) - index - stride) == 0, index
            answered += 1
    assert answered > 20


def test_a_size_that_turns_out_to_equal_another_is_still_an_input():
    def padded(x, y, n):
        ones = x.new_ones(n)
        return ones.cumsum(0) * 2, x + y + ones

    fast = tq.compile(padded, [tq.SplitAt(aten.cumsum), tq.Inductor()], dynamic=True)
    for n in 5, 7:
        x, y = torch.randn(2, n)
        assert_close(fast(x, y.clone(), n), padded(x, y, n))
    assert set(compilers(fast)) == {"Inductor"}


def test_random_draws_are_eagers_even_when_unused_or_transposed():
    def noisy(x):
        torch.rand(3)
        dropped = F.dropout(x.t() * 2, 0.5) + torch.rand_like(x.t())
        coins = torch.bernoulli(x.sigmoid()) + torch.randint(5, x.shape) + torch.randn_like(x)
        return dropped, coins, torch.empty_like(x).exponential_(), torch.randperm(7)

    fast, x = tq.compile(noisy, [tq.Inductor()]), torch.randn(6, 20)
    for seed in range(3):
        torch.manual_seed(seed)
        expected, state = noisy(x), torch.get_rng_state()
        torch.manual_seed(seed)
        assert_close(fast(x), expected)
        assert torch.equal(torch.get_rng_state(), state)
    assert compilers(fast) == ["Inductor"]


def test_outputs_have_exactly_the_traced_strides():
    def views(x, w):
        y = F.conv2d(x, w).relu()
        return y, (y + 1)[:, :, ::2, 1:], (y * 2).transpose(1, 3), y.sum(1, True).expand_as(y)

    args = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3)
    fast = tq.compile(views, [tq.Inductor()])
    assert_close(fast(*args), views(*args))
    region = fast.regions["g0.inf.r0"]
    assert region.compiler == "Inductor"
    results = region.callable(*region.example_inputs())
    assert [each.stride() for each in results] == [port.strides for port in region.outputs]


def test_an_input_is_changed_in_place_without_a_copy_of_it():
    def remember(cache, position, value):
        cache.index_copy_(0, position, value.tanh())
        return cache.sum(0)

    fast = tq.compile(remember, [tq.Inductor()])
    ours, theirs = torch.zeros(2, 50, 4).unbind()
    ours = ours.clone()
    for step in range(3):
        args = torch.tensor([step]), torch.randn(1, 4)
        assert_close(fast(ours, *args), remember(theirs, *args))
        assert_close(ours, theirs)
    assert "empty_strided_cpu((50, 4)" not in fast.regions["g0.inf.r0"].code


def test_an_op_that_changes_nothing_still_gives_new_memory():
    def unchanged(x, n):
        return x.to(copy=True), F.pad(x, (0, 0)), x.repeat(1), torch.cat([x]), x**1, n.round()

    args = torch.randn(4), torch.arange(4)
    fast = tq.compile(unchanged, [tq.Inductor()])
    assert_close(fast(*args), unchanged(*args))
    region = fast.regions["g0.inf.r0"]
    given = region.example_inputs()
    addresses = [each.data_ptr() for each in (*given, *region.callable(*given))]
    assert region.compiler == "Inductor"
    assert len(set(addresses)) == len(addresses)


def test_dynamic_sizes_compile_once_forward_and_backward():
    def pooled(x):
        return (x.softmax(0) * x.shape[0]).flatten().cumsum(0)

    fast = tq.compile(pooled, [tq.SplitAt(aten.cumsum), tq.Inductor()], dynamic=True)
    for rows in (3, 17, 40):
        x = torch.randn(rows, 5, requires_grad=True)
        got, expected = fast(x), pooled(x)
        assert_close(got, expected)
        weights = torch.randn_like(got)
        assert_close(
            torch.autograd.grad(got, x, weights),
            torch.autograd.grad(expected, x, weights),
            atol=1e-4,
            rtol=1e-4,
        )
    assert fast.stats.traces == 1
    assert set(compilers(fast)) == {"Inductor"}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_bad_index_is_an_error_and_not_the_end_of_the_process(threads):
    def look_up(table, index):
        return table[index].exp()

    torch.set_num_threads(threads)
    try:
        fast = tq.compile(look_up, [tq.Inductor()])
        table, index = torch.randn(10, 256), torch.randint(10, (512,))
        assert_close(fast(table, index), look_up(table, index))
        assert ("omp parallel" in fast.regions["g0.inf.r0"].code) == (threads > 1)
        with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
            fast(table, index.index_fill(0, torch.tensor([500]), 10))
        assert_close(fast(table, index), look_up(table, index))
    finally:
        torch.set_num_threads(1)


def test_an_offset_into_a_storage_is_not_taken_from_a_view():
    def window(x):
        return (x * 2)[3:].as_strided((2, 2), (2, 1), 1) + 1

    fast, x = (
        tq.compile(window, [tq.SplitAt(aten.as_strided), tq.Inductor(aten.mul.Tensor)]),
        torch.randn(9),
    )
    assert_close(fast(x), window(x))
    assert any("addresses memory" in region.notes["Inductor"] for region in fast.regions.values())


def test_collectives_run_in_compiled_code():
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as collectives

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fast = tq.compile(
            lambda x: collectives.all_reduce(x * 2, "sum", dist.group.WORLD) + 1, [tq.Inductor()]
        )
        x = torch.randn(5)
        assert_close(fast(x), x * 2 + 1)
        assert "all_reduce" in fast.regions["g0.inf.r0"].code
    finally:
        dist.destroy_process_group()


def products(x, w):
    return torch.bmm((x @ w)[None], w[None])


@pytest.mark.parametrize(
    "skip",
    ["g0.inf.r0", "*.r0", aten.mm, [aten.mm.default], torch.mm, "mm", lambda r: r.name[-1] == "0"],
)
def test_skipped_regions_keep_their_callables(skip):
    fast = tq.compile(products, [tq.SplitAt(aten.mm), tq.Inductor(skip=skip)])
    x, w = torch.randn(2, 4, 4)
    assert_close(fast(x, w), products(x, w))
    assert compilers(fast) == [None, "Inductor"]
    assert fast.stats.compiled_regions == 1


def test_a_callable_from_an_earlier_pass_stays():
    class Doubles(tq.Transform):
        stage = tq.Stage.COMPILE

        def apply(self, program):
            program.regions["g0.inf.r0"].callable = lambda x, w: [2 * (x @ w)]
            return program

    x, w = torch.randn(2, 4, 4)
    fast = tq.compile(products, [tq.SplitAt(aten.mm), Doubles(), tq.Inductor()])
    assert_close(fast(x, w), 2 * products(x, w))


def test_a_failure_in_inductor_runs_aten_ops_and_says_why(monkeypatch):
    def fail(*_):
        raise KeyError("no such lowering")

    monkeypatch.setattr(batch, "lower", fail)
    fast, (x, w) = tq.compile(around_a_product, [tq.Inductor()]), torch.randn(2, 4, 4)
    with pytest.warns(tq.QuiltWarning, match="Inductor failed with KeyError.*no such lowering"):
        assert_close(fast(x, w), around_a_product(x, w))
    assert compilers(fast) == [None]
    assert fast.stats.fallbacks == 1


def test_without_a_compiler_it_warns_once_and_runs_aten_ops():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(3, 4)
    fast = tq.compile(model, [tq.Inductor()])
    with (
        inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        fast(x).sum().backward()
        assert_close(fast(x), model(x))
    assert sum("no C++ compiler" in str(each.message) for each in caught) == 1
    assert compilers(fast) == [None, None]
    assert fast.stats.compiled_regions == 0


def test_the_path_for_other_devices_matches_eager():
    def update(x, w):
        x.mul_(2)
        return F.dropout(x @ w)[:, ::2], x.t() + 1

    fast = tq.compile(update, [tq.Inductor(options={"freezing": True})])
    x, w = torch.randn(4, 4), torch.randn(4, 4)
    ours, theirs = x.clone(), x.clone()
    torch.manual_seed(1)
    got = fast(ours, w)
    torch.manual_seed(1)
    assert_close((got, ours), (update(theirs, w), theirs), check_stride=True)
    region = fast.regions["g0.inf.r0"]
    assert region.compiler == "Inductor" and not isinstance(region.callable, CompiledRegion)
    assert "def call(" in region.code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"skip": 3}, "cannot skip by a value of type int"),
        ({"skip": nn.ReLU()}, "cannot skip by a value of type ReLU"),
        ({"options": {"fast": True}}, "no option 'fast'"),
        ({"options": "fast"}, "Give a dict"),
        ({"min_saving": -1}, "number of seconds"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(tq.QuiltError, match=message):
        tq.Inductor(**arguments)


def test_the_pass_pickles_with_its_options():
    original = tq.Inductor([aten.mm, "*.r1"], options={"cpp.threads": 1}, min_saving=0)
    assert pickle.loads(pickle.dumps(original)) == original != tq.Inductor()


def with_a_constant(x, w):
    return (x @ w).sign() * torch.tensor([float(i * i) for i in range(12)])


@pytest.fixture(scope="module")
def region():
    fast = tq.compile(with_a_constant, [tq.Inductor()])
    fast(torch.randn(3, 4), torch.randn(4, 12))
    return fast.regions["g0.inf.r0"]


class TestCompiledRegion:
    def test_it_survives_json_pickle_and_copying(self, region):
        code, args = region.callable, region.example_inputs()
        assert code.constants
        loaded = CompiledRegion.from_data(json.loads(json.dumps(code.to_data())))
        for each in (loaded, pickle.loads(pickle.dumps(code)), copy.deepcopy(code)):
            assert_close(each(*args)[0], with_a_constant(*args))

    def test_it_loads_with_no_compiler_and_none_of_inductor(self, region, tmp_path):
        args = region.example_inputs()
        (tmp_path / "code").write_bytes(
            pickle.dumps((region.callable, args, with_a_constant(*args)))
        )
        program = (
            "import pickle, sys, torch\n"
            "code, args, expected = pickle.load(open(sys.argv[1], 'rb'))\n"
            "assert torch.allclose(code(*args)[0], expected, atol=1e-6)\n"
            "assert 'torch._inductor.graph' not in sys.modules"
        )
        environment = {"PATH": "", "PYTHONPATH": ":".join(sys.path)}
        subprocess.run(
            [sys.executable, "-c", program, tmp_path / "code"], env=environment, check=True
        )

    def test_code_for_another_processor_is_refused(self, region):
        data = region.callable.to_data()
        with pytest.raises(tq.QuiltError, match="a machine with avx4096"):
            CompiledRegion.from_data(data | {"features": [*data["features"], "avx4096"]})

    def test_other_strides_are_served_and_other_shapes_refused(self, region):
        x, w = torch.randn(4, 3).t(), torch.randn(4, 24)[:, ::2]
        assert_close(region.callable(x, w)[0], with_a_constant(x, w))
        for bad in (x[:2], x.double()):
            with pytest.raises(tq.QuiltError, match=r"compiled for torch.float32\[3, 4\]"):
                region.callable(bad, w)
