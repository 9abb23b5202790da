"""Each kernel that can take a linear layer, against float64, for each dtype and instruction set."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.runners.cpu.test_native_kernels import _instructions, built_for, prefer, replayed  # noqa: F401
from torchquilt.runners.cpu import products
from torchquilt.runners.cpu.kernel import Kernel
from torchquilt.runners.cpu.layouts import layout_of
from torchquilt.runners.cpu.library import library
from torchquilt.runners.cpu.operators import Operators

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 33, 48, 64, 70, 97, 130, 390]


KERNELS = [
    *((name, dtype) for name in ("stream", "broadcast") for dtype in DTYPES),
    ("stream_pairs", torch.bfloat16),
    ("broadcast_pairs", torch.bfloat16),
]


@pytest.fixture
def force(monkeypatch):
    """Sends products of every size to one kernel, and gives the layouts of b that it takes."""

    def to(name):
        if name not in library.load().kernels:
            pytest.skip("this instruction set lacks it")
        monkeypatch.setattr(products, "_plan", products._plan.__wrapped__)
        monkeypatch.setattr(products, "_rivals", lambda *_: [name])
        by_columns = [] if name == "stream_pairs" else [lambda b: b.T.contiguous().T]
        return by_columns + ([torch.Tensor.contiguous] if "broadcast" not in name else [])

    return to


def framed(rng, rows, columns, dtype):
    """Random values with NaN on every side."""
    gap = rng.choice([0, 3])
    return torch.full((rows + 2, columns + gap), torch.nan, dtype=dtype)[1:-1, gap:].normal_()


def assert_rounded_once(got, exact, terms):
    step = torch.finfo(got.dtype).eps / 2
    assert_close(got.double(), exact, rtol=step + 2e-6, atol=1e-6 + 2e-7 * terms, equal_nan=True)


@pytest.mark.parametrize(("name", "dtype"), KERNELS)
def test_products_of_any_size_are_rounded_once(force, name, dtype):
    rng = random.Random(0)
    force(name)
    for _ in range(40):
        m, n, k = rng.choice(SIZES[:-1]), rng.choice([*SIZES, 8300]), rng.choice([*SIZES, 1700])
        m, k = min(m, 10**7 // (n * k) + 1), k + k % 2 * ("pairs" in name)
        by_rows = name == "stream_pairs" or (name == "stream" and rng.random() < 0.5)
        a = framed(rng, m, k, dtype)
        b = framed(rng, k, n, dtype) if by_rows else framed(rng, n, k, dtype).T
        bias = framed(rng, rng.choice([1, m]), n, dtype)
        [got] = replayed(torch.addmm, bias, a, b)
        assert_rounded_once(got, a.double() @ b.double() + bias, k)


@pytest.mark.parametrize(("name", "dtype"), [*KERNELS, ("matmul", torch.float32)])
def test_a_long_sum_keeps_its_small_terms(force, name, dtype):
    """Each is lost if it is added to the first, as in the gradient of a softmax over words."""
    for (m, k), layout in itertools.product([(1, 140_000), (7, 40_002)], force(name)):
        a = torch.full((m, k), 2.0**-14, dtype=dtype)
        a[:, 0], a[:, -1] = 4096, -4096
        [got] = replayed(torch.mm, a, layout(torch.ones(k, 35, dtype=dtype)))
        assert_close(got.float(), torch.full((m, 35), k * 2.0**-14), rtol=0.03, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["stream", "digits", "broadcast"])
def test_int8_weights_are_scaled_by_column(force, name, dtype):
    rng = random.Random(0)
    force(name)
    for _ in range(20):
        m, n, k = (rng.choice(SIZES) for _ in range(3))
        a, scales = framed(rng, m, k, dtype), torch.rand(n, dtype=dtype) / 128
        weight = torch.randint(-128, 128, (n, k), dtype=torch.int8)
        [got] = replayed(Operators()._weight_int8pack_mm, a, weight, scales)
        assert_rounded_once(got, a.double() @ weight.double().T * scales, k)


@pytest.mark.parametrize("peak", [0, 1e-38, 1, 4 - 2**-22, 3e3, 1e7, 1e35, torch.inf, torch.nan])
def test_one_huge_input_does_not_drown_the_rest_of_its_row(force, peak):
    force("digits")
    for rest in (0, 1e-37, 1):
        a, weight = torch.randn(2, 128) * rest, torch.randint(-128, 128, (9, 128)).char()
        a[1, 5], weight[:4, 5] = peak, 0
        [got] = replayed(Operators()._weight_int8pack_mm, a, weight, torch.ones(9))
        exact, size = a.double() @ weight.double().T, a.double().abs() @ weight.double().abs().T
        assert torch.equal(got.isfinite(), exact.isfinite())
        assert not ((got - exact).abs() > 2e-4 * size).any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("in_digits", [False, True])
def test_int4_weights_are_scaled_by_group(monkeypatch, dtype, in_digits):
    rng, code = random.Random(0), library.load()
    monkeypatch.setattr(code, "nibbles_in_digits", in_digits and code.nibbles_in_digits)
    # Another instruction set packs them in another way, which must be noticed.
    native = (
        code is built_for(torch.backends.cpu.get_cpu_capability()) and "nibbles" in code.kernels
    )
    for _ in range(12):
        m, n, group = (
            rng.choice([1, 2, 3, 3, 4, 17, 97]),
            rng.choice([16, 64, 192]),
            rng.choice([32, 64, 256]),
        )
        k = group * rng.randint(1, 4)
        a, weight = framed(rng, m, k, dtype), torch.randint(16, (n, k), dtype=torch.int32)
        scales = torch.randn(k // group, n, 2, dtype=dtype) / 8
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight, 1)
        args = (a, packed, torch.tensor(group), scales)
        [got] = replayed(Operators().int4_mm, *args, native=native and n > 16)
        step, middle = scales.double().repeat_interleave(group, 0).unbind(2)
        assert_rounded_once(got, a.double() @ ((weight.T - 8) * step + middle), 4 * k)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_half_is_read_and_rounded_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    for factor in (1, 1.5, 0.3):
        a = torch.tensor([[factor, 0]], dtype=dtype)
        b = torch.stack([every, torch.zeros_like(every)])
        for layout in (b, b.T.contiguous().T):
            [got] = replayed(torch.mm, a, layout)
            assert_close(got[0], every * a[0, 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "dtype"), KERNELS)
def test_infinities_stay_in_their_own_row_and_column(force, name, dtype):
    a, b = torch.randn(7, 70, dtype=dtype), torch.randn(70, 45, dtype=dtype)
    a[1, -1], a[3, 1], b[-1, -1], b[0, 2], b[3, 5] = torch.inf, torch.nan, -torch.inf, torch.nan, 0
    for layout in force(name):
        assert_rounded_once(*replayed(torch.mm, a, layout(b)), a.double() @ b.double(), 70)


@pytest.mark.parametrize(("name", "dtype"), KERNELS)
def test_the_number_of_threads_changes_no_bit(force, name, dtype):
    a, b = torch.randn(7, 514, dtype=dtype), torch.randn(514, 1001, dtype=dtype)
    for layout in force(name):
        alone = replayed(torch.mm, a, layout(b))
        torch.set_num_threads(3)
        try:
            assert_close(replayed(torch.mm, a, layout(b)), alone, rtol=0, atol=0)
        finally:
            torch.set_num_threads(1)


def test_every_rival_that_is_offered_gives_the_right_result(monkeypatch):
    rng, code, seen = random.Random(0), library.load(), set()
    for dtype, m, by_rows in itertools.product(DTYPES, (3, 7, 13, 20, 50), (True, False)):
        n, k = rng.choice([513, 520]), rng.choice([513, 514])
        a = framed(rng, m, k, dtype)
        b = framed(rng, k, n, dtype) if by_rows else framed(rng, n, k, dtype).T
        rivals = products._plan(code, *map(layout_of, (a, b, None, a.new_empty(m, n)))).rivals
        for name in set(rivals) - {"torch"}:
            prefer(monkeypatch, name)
            assert_rounded_once(*replayed(torch.mm, a, b), a.double() @ b.double(), k)
            seen.add(name)
    assert {"matmul", "stream", "broadcast"} <= seen


@pytest.mark.parametrize("name", ["stream", "digits"])
def test_streams_that_are_moved_pages_apart_cover_every_column(force, name):
    force(name)
    for n, k in itertools.product([57, 121, 230, 912, 1105], [64, 256, 768]):
        a, weight = torch.randn(5, k), torch.randint(-128, 128, (n, k), dtype=torch.int8)
        [got] = replayed(Operators()._weight_int8pack_mm, a, weight, torch.full((n,), 2**-7))
        assert_rounded_once(got, a.double() @ weight.double().T / 128, k)


def test_mixed_dtypes_get_torchs_error():
    a = torch.randn(4, 4)
    for b in (a.bfloat16(), a.to(torch.int8)):
        with pytest.raises(RuntimeError, match="dtype"):
            Operators().mm(a, b, out=torch.empty(4, 4))


@torch.no_grad()
def test_a_compiled_layer_streams_its_live_weight():
    layer, x = nn.Linear(64, 48, dtype=torch.bfloat16), torch.randn(1, 64).bfloat16()
    fast = tq.compile(layer, [tq.Inductor(), runner := tq.CUDAGraphRunner()])
    for _ in range(3):
        layer.weight.data.mul_(2)
        assert_rounded_once(fast(x), x.double() @ layer.weight.double().T + layer.bias, 64)
    [capture] = runner.cache.values()
    assert [type(step.function) for step in capture.recording.steps] == [Kernel]
