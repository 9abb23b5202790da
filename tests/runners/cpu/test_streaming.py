"""The kernel that streams weights, against float64, for each dtype and instruction set."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.runners.cpu.test_native_kernels import _instructions, replayed  # noqa: F401
from torchquilt.runners.cpu import streaming
from torchquilt.runners.cpu.kernel import Kernel
from torchquilt.runners.cpu.library import library
from torchquilt.runners.cpu.operators import Operators

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 33, 48, 64, 70, 97, 130, 390]


@pytest.fixture(autouse=True)
def _every_size_streams(_instructions, monkeypatch):  # noqa: F811
    if not library.load().streams:
        pytest.skip("it needs AVX2 or AVX-512")
    monkeypatch.setattr(streaming, "plan", streaming.plan.__wrapped__)
    monkeypatch.setattr(streaming, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(streaming, "most_rows", lambda _: 1000)


def framed(rng, rows, columns, dtype):
    """Random values with NaN on every side."""
    gap = rng.choice([0, 3])
    return torch.full((rows + 2, columns + gap), torch.nan, dtype=dtype)[1:-1, gap:].normal_()


def assert_rounded_once(got, exact, terms):
    step = torch.finfo(got.dtype).eps / 2
    assert_close(got.double(), exact, rtol=step + 2e-6, atol=1e-6 + 2e-7 * terms, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_of_any_size_are_rounded_once(dtype):
    rng = random.Random(0)
    for _ in range(80):
        m, n, k = rng.choice(SIZES[:-2]), rng.choice([*SIZES, 8300]), rng.choice(SIZES)
        a = framed(rng, m, k, dtype)
        b = framed(rng, k, n, dtype) if rng.random() < 0.5 else framed(rng, n, k, dtype).T
        bias = framed(rng, rng.choice([1, m]), n, dtype)
        [got] = replayed(torch.addmm, bias, a, b)
        assert_rounded_once(got, a.double() @ b.double() + bias, k)


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_weights_are_scaled_by_column(dtype):
    rng = random.Random(0)
    for _ in range(40):
        m, n, k = (rng.choice(SIZES) for _ in range(3))
        a, scales = framed(rng, m, k, dtype), torch.rand(n, dtype=dtype) / 64
        weight = torch.randint(-128, 128, (n, k), dtype=torch.int8)
        [got] = replayed(Operators()._weight_int8pack_mm, a, weight, scales)
        assert_rounded_once(got, a.double() @ weight.double().T * scales, k)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_half_is_read_and_rounded_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    for factor in (1, 1.5, 0.3):
        a = torch.tensor([[factor, 0]], dtype=dtype)
        b = torch.stack([every, torch.zeros_like(every)])
        for layout in (b, b.T.contiguous().T):
            [got] = replayed(torch.mm, a, layout)
            assert_close(got[0], every * a[0, 0], rtol=0, atol=0, equal_nan=True)


def test_infinities_stay_in_their_own_row_and_column():
    a, weight = torch.randn(3, 37).bfloat16(), torch.randn(21, 37).bfloat16()
    a[1, -1], weight[-1, -1], weight[2, 0] = torch.inf, -torch.inf, torch.nan
    for b in (weight.T, weight.T.contiguous()):
        assert_rounded_once(*replayed(torch.mm, a, b), a.double() @ b.double(), 37)


def test_the_number_of_threads_changes_no_bit():
    a, weight = torch.randn(2, 515).bfloat16(), torch.randn(1001, 515).bfloat16()
    for b in (weight.T, weight.T.contiguous()):
        alone = replayed(torch.mm, a, b)
        torch.set_num_threads(3)
        try:
            assert_close(replayed(torch.mm, a, b), alone, rtol=0, atol=0)
        finally:
            torch.set_num_threads(1)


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
