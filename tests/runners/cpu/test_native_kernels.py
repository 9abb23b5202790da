"""The native library's kernels against torch's in float64, for each instruction set."""

import functools
import inspect
import random
import runpy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from torchquilt.runners.cpu import choice, dropout
from torchquilt.runners.cpu.driver import CpuDriver
from torchquilt.runners.cpu.kernel import Kernel
from torchquilt.runners.cpu.library import Library, library
from torchquilt.runners.cpu.operators import Operators, _is_narrow

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
SETS = ["DEFAULT", "AVX2", "AVX512"]


@functools.cache
def built_for(instructions):
    """A library of its own: the process's is loaded once, for the first set that is asked for."""
    fresh = runpy.run_path(inspect.getfile(Library))["library"]
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: instructions):
        return fresh.load()


@pytest.fixture(params=SETS, autouse=True)
def _instructions(request, monkeypatch):
    best = torch.backends.cpu.get_cpu_capability()
    if request.param not in SETS[: SETS.index(best) + 1 if best in SETS else 1]:
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setattr(library, "load", lambda: built_for(request.param))
    if library.load() is None:
        pytest.skip("needs a C compiler")
    prefer(monkeypatch)


def prefer(monkeypatch, name=None):
    """Have ``name`` win wherever it is a rival, and otherwise the first of ours."""
    monkeypatch.setattr(choice, "fastest", lambda _, all_, __: name if name in all_ else all_[0])


class AsCompiledCode(torch.overrides.TorchFunctionMode):
    """Sends torch's functions to our operators, in the forms that compiled code uses."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, ours = kwargs or {}, Operators()
        if function in (torch.mm, torch.bmm, torch.addmm, torch.baddbmm):
            out = args[0].new_empty(*args[-2].shape[:-1], args[-1].shape[-1])
            return getattr(ours, function.__name__)(*args, **kwargs, out=out)
        if function is F.conv2d:
            steps = {"stride": 1, "padding": 0, "dilation": 1, **kwargs}.values()
            pairs = [(step, step) if isinstance(step, int) else step for step in steps]
            return ours.convolution(*(*args, None)[:3], *pairs, False, (0, 0), 1)
        return (ours.attention if function is flash else function)(*args, **kwargs)


def replayed(function, *args, native=True):
    def region(*args):
        with AsCompiledCode():
            result = function(*args)
        return result if isinstance(result, tuple) else [result]

    region.transparent = True
    recording = CpuDriver().record(region, args, torch.device("cpu"), None)
    assert all(isinstance(step.function, Kernel) for step in recording.steps) == native
    for output in recording.outputs:
        output.fill_(torch.nan)
    recording.replay()
    torch.testing.assert_close(recording.outputs, region(*args), rtol=0, atol=0, equal_nan=True)
    return recording.outputs


def check(function, *args, terms=1, native=True):
    """Within float32's rounding of a sum of ``terms`` products of unit size."""
    exact = function(*[arg.double() for arg in args])
    exact = exact if isinstance(exact, tuple) else [exact]
    for got, want in zip(replayed(function, *args, native=native), exact, strict=True):
        torch.testing.assert_close(
            got.double(), want, rtol=2e-6, atol=1e-6 + 2e-7 * terms, equal_nan=True
        )


def laid_out(rng, *shape):
    """Random values in a random layout, with NaN in every gap and on both sides."""
    order = rng.choice([(-2, -1), (-1, -2)])
    gap, step = rng.choice([(0, 1), (0, 1), (3, 1), (1, 2)])
    *batch, rows, columns = (*shape[:-2], shape[order[0]], shape[order[1]])
    frame = torch.full((*batch, rows + 2, columns * step + gap), torch.nan)
    inner = frame[..., 1:-1, gap::step].normal_()
    return inner if order[0] == -2 else inner.mT


def test_products_of_any_size_and_layout_are_right():
    rng = random.Random(0)
    sizes = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 33, 48, 64, 70, 97, 130, 200, 390, 530, 1100]
    for _ in range(250):
        m, n, k = (rng.choice(sizes) for _ in range(3))
        if m * n * k > 2e7:
            continue
        a, b = laid_out(rng, m, k), laid_out(rng, k, n)
        if bias := rng.choice([None, (n,), (m, n), (1, n)]):
            check(torch.addmm, torch.randn(bias), a, b, terms=k)
        else:
            check(torch.mm, a, b, terms=k)


def test_batched_and_expanded_products_are_right():
    rng = random.Random(0)
    for _ in range(40):
        m, n, k = (rng.randint(1, 70) for _ in range(3))
        a, b = laid_out(rng, 3, m, k), laid_out(rng, 3, k, n)
        check(torch.bmm, a, b[:1].expand(3, k, n), terms=k)
        check(torch.bmm, a[:, :, :1].expand(3, m, k), b, terms=k)
        check(torch.baddbmm, torch.randn(3, 1, n), a, b, terms=k)


def test_infinities_stay_in_their_own_row_and_column():
    for m, k in [(3, 37), (20, 5)]:
        a, weight = torch.randn(m, k), torch.randn(21, k)
        a[1, -1], weight[-1, -1], weight[2, 0] = torch.inf, -torch.inf, torch.nan
        check(torch.mm, a, weight.T, terms=k)


def test_other_products_are_left_to_torch():
    a, b, column = torch.randn(4, 5), torch.randn(5, 6), torch.randn(4, 1)
    check(lambda *args: torch.addmm(*args, alpha=2), column, a, b, terms=5, native=False)
    check(lambda *args: torch.addmm(*args, beta=0), a @ b / 0, a, b, terms=5, native=False)
    check(torch.addmm, column, a, b, terms=5, native=False)
    check(torch.mm, a[:, :0], b[:0], native=False)
    check(torch.mm, a.double(), b.double(), native=False)


def test_sizes_that_do_not_fit_get_torchs_error():
    a, ours = torch.randn(4, 4), Operators()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ours.mm(a, a[:3], out=torch.empty(4, 4))
    with pytest.raises(RuntimeError, match="must match"):
        ours.addmm(a[0, :3], a, a, out=torch.empty(4, 4))
    with pytest.raises(RuntimeError, match="must match"):
        ours.attention(*torch.randn(3, 1, 1, 4, 4), attn_mask=a[:, :3])


def test_only_large_work_is_left_to_a_faster_torch(monkeypatch):
    prefer(monkeypatch, choice.TORCH)
    check(torch.mm, torch.randn(16, 300), torch.randn(300, 300), terms=300)
    check(torch.mm, torch.randn(80, 5), torch.randn(5, 6), terms=5)
    check(torch.mm, torch.randn(80, 200), torch.randn(200, 200), terms=200, native=False)
    check(flash, *torch.randn(3, 1, 1, 60, 8), terms=8)
    check(flash, *torch.randn(3, 1, 1, 70, 8), terms=8, native=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_in_half_precision_is_rounded_once(dtype):
    rng = random.Random(0)
    for _ in range(30):
        queries, keys = (rng.choice([1, 5, 16, 33, 110]) for _ in range(2))
        width, shared = rng.choice([1, 8, 20, 64]), rng.choice([1, 2, 4])
        q = torch.randn(2, queries, 4, width, dtype=dtype).transpose(1, 2)
        k, v = torch.randn(2, 2, shared, keys, width, dtype=dtype)
        mask = torch.randn(2, 1, queries, keys, dtype=rng.choice([dtype, torch.float32]))
        mask[mask < -0.5] = -torch.inf
        for attend, given in [
            (lambda *args: flash(*args, is_causal=True), (q, k, v)),
            (lambda *args: flash(*args[:3], attn_mask=args[3]), (q, k, v, mask)),
        ]:
            got, exact = replayed(attend, *given), attend(*(arg.double() for arg in given))
            assert [each.dtype for each in got] == [dtype, torch.float32]
            for each, wanted in zip(got, exact, strict=True):
                step = torch.finfo(each.dtype).eps / 2
                torch.testing.assert_close(each.double(), wanted, rtol=step, atol=1e-5)


def test_attention_is_right_with_masks_groups_and_causality():
    rng = random.Random(0)
    for _ in range(60):
        queries, keys = (rng.choice([1, 5, 8, 16, 33, 50, 130]) for _ in range(2))
        width, shared = rng.choice([1, 8, 20, 32, 80]), rng.choice([1, 2, 4])
        q = torch.randn(2, queries, 4, width).transpose(1, 2)
        k, v = torch.randn(2, 2, shared, keys, width)
        options = {"is_causal": rng.random() < 0.5, "scale": rng.choice([None, 0.1])}
        check(lambda *args, o=options: flash(*args, **o), q, k, v, terms=width)
        mask = torch.randn(rng.choice([(queries, keys), (2, 1, 1, keys), (2, 4, queries, keys)]))
        mask[mask < -0.5] = -torch.inf
        check(lambda q, k, v, mask: flash(q, k, v, attn_mask=mask), q, k, v, mask, terms=width)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, torch.nan])
def test_a_wholly_masked_row_gets_what_torch_gives_it(hidden):
    q, k, v = torch.randn(3, 1, 2, 20, 8)
    mask = torch.zeros(20, 20)
    mask[3] = hidden
    got = replayed(lambda q, k, v, mask: flash(q, k, v, attn_mask=mask), q, k, v, mask)
    torch.testing.assert_close(got[0], flash(q, k, v, attn_mask=mask)[0], equal_nan=True)


@pytest.mark.parametrize("later", [torch.nan, torch.inf])
def test_causal_attention_keeps_later_values_out_of_earlier_rows(later):
    q, k, v = torch.randn(3, 1, 2, 70, 8)
    want = flash(q, k, v, is_causal=True)[0][:, :, :60]
    v[:, :, 60:] = later
    got = replayed(lambda *args: flash(*args, is_causal=True), q, k, v)[0]
    torch.testing.assert_close(got[:, :, :60], want)
    assert not got[:, :, 60:].isfinite().any()


def test_channels_last_convolutions_are_right():
    rng = random.Random(0)
    for _ in range(60):
        channels, filters = rng.choice([2, 3, 16, 70]), rng.choice([1, 5, 64, 90])
        window = rng.choice([(1, 1), (1, 1), (3, 3), (2, 5)])
        image = torch.randn(2, rng.randint(9, 14), rng.randint(9, 14), channels).permute(0, 3, 1, 2)
        weight = torch.randn(filters, *window, channels).permute(0, 3, 1, 2)
        options = {
            "stride": rng.choice([1, 1, 2, (1, 3)]),
            "padding": rng.choice([0, 0, 1, (3, 0)]),
            "dilation": rng.choice([1, 1, (1, 2), 2]),
        }
        args = [image, weight, torch.randn(filters)][: rng.choice([2, 3])]
        pairs = [(step, step) if isinstance(step, int) else step for step in options.values()]
        ours = not _is_narrow(image.shape, weight.shape, *pairs)
        convolve = functools.partial(F.conv2d, **options)
        check(convolve, *args, terms=weight[0].numel(), native=ours)


def test_results_do_not_depend_on_the_number_of_threads():
    image = torch.randn(1, 30, 30, 16).permute(0, 3, 1, 2)
    cases = [
        (torch.mm, torch.randn(8, 600), torch.randn(333, 600).T),
        (torch.mm, torch.randn(500, 300), torch.randn(300, 200)),
        (flash, *torch.randn(3, 2, 3, 100, 32)),
        (F.conv2d, image, torch.randn(130, 3, 3, 16).permute(0, 3, 1, 2)),
    ]
    alone, before = [replayed(*case) for case in cases], torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close([replayed(*case) for case in cases], alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


def record_dropout(x, p):
    def region(x):
        return torch.native_dropout(x, p, True)

    region.transparent = True
    if dropout._faithful_kernel(library.load()) is None:
        pytest.skip("this build of torch draws its masks from MKL")
    return CpuDriver().record(region, [x], x.device, None)


@pytest.mark.parametrize(("size", "p"), [(1024, 0.1), (1248, 0.5), (1251, 1e-20), (40001, 0.999)])
def test_dropout_gives_eagers_bits_and_random_state(size, p):
    x = torch.randn(size)
    x[:8] = torch.tensor([torch.inf, torch.nan]).repeat(4)
    recording = record_dropout(x, p)
    for earlier_draws in (0, 1, 623, 624, 625):
        torch.manual_seed(size)
        torch.rand(earlier_draws)
        before = torch.get_rng_state()
        expected, after = torch.native_dropout(x, p, True), torch.get_rng_state()
        torch.set_rng_state(before)
        with torch.profiler.profile() as profile:
            recording.replay()
        assert "aten::native_dropout" not in {event.name for event in profile.events()}
        torch.testing.assert_close(recording.outputs, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(torch.get_rng_state(), after)


def test_dropout_does_not_reuse_numbers_that_were_drawn_meanwhile(monkeypatch):
    x = torch.randn(2000)
    recording = record_dropout(x, 0.5)
    kernel = dropout._faithful_kernel(library.load())
    entry = kernel.entry
    monkeypatch.setattr(kernel, "entry", lambda words: (torch.rand(5), entry(words))[1])
    torch.manual_seed(1)
    recording.replay()
    torch.manual_seed(1)
    torch.rand(5)
    assert torch.equal(recording.outputs[1], torch.native_dropout(x, 0.5, True)[1])


def test_small_arithmetic_and_copies_have_eagers_bits():
    def region(a, b, row, whole):
        sums = [a + b, a - row, b * row, row * a, a / b, -a, a**2, a * 0.1, b - 3]
        return [
            *sums,
            torch.cat([a, b], -1),
            torch.cat([whole, whole]),
            b.contiguous(),
            whole.mT.clone(),
        ]

    region.transparent = True
    rng = random.Random(0)
    for _ in range(60):
        shape = [rng.choice([1, 2, 3]) for _ in range(rng.randint(0, 2))] + [
            rng.randint(2, 9),
            rng.randint(1, 40),
        ]
        a, b = laid_out(rng, *shape), laid_out(rng, *shape)
        a[..., 0, 0] = rng.choice([0.0, -0.0, torch.inf, 1e-42])
        whole = (b * 50).to(rng.choice([torch.int8, torch.bfloat16, torch.int64]))
        args = [a, b, torch.randn(shape[-2], 1), whole]
        recording = CpuDriver().record(region, args, a.device, None)
        recording.replay()
        assert all(isinstance(step.function, Kernel) for step in recording.steps)
        for got, want in zip(recording.outputs, region(*args), strict=True):
            assert torch.equal(got, want) and torch.equal(got.signbit(), want.signbit())
