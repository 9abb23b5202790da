"""Freeze gives eager's results, layouts and writes, and follows the weights."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchquilt as tq
from tests import models
from tests.runners.cpu.test_native_kernels import prefer
from torchquilt.runners.cpu import choice, packed

packs = pytest.mark.skipif(not packed.has_kernel(), reason="this processor has no packed kernel")
NORMS = "batch_norm", "_native_batch_norm_legit_no_training"
FASTEST = choice.fastest
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _packing_wins(monkeypatch):
    prefer(monkeypatch, "packed")


def count(fast, *ops):
    return sum(len(tq.find_nodes(region, *ops)) for region in fast.regions.values())


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
                tensor.data.uniform_(0.5, 1.5)
    return model.eval()


def resnet():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[128], depths=[3])
    return with_statistics(hf.ResNetModel(config))


@torch.no_grad()
def test_a_resnet_is_folded_and_follows_its_weights(device):
    model, x = resnet().to(device), torch.randn(2, 3, 30, 26, device=device)
    fast = tq.compile(model, [tq.Freeze(), tq.ShareRepeats(), tq.CUDAGraphRunner()])
    plain, layer = copy.deepcopy(model), "encoder.stages.0.layers.1.layer.1"
    for name in ("convolution.weight", "normalization.running_var") * 2:
        for each in model, plain:
            each.state_dict()[f"{layer}.{name}"].data.mul_(1.5)
        assert_close(fast(x).to_tuple(), plain(x).to_tuple(), check_stride=True, **CLOSE)
    assert not count(fast, *NORMS) and (fast.stats.replays, fast.stats.fallbacks) == (3, 0)
    if device.type == "cpu" and packed.has_kernel():
        assert (count(fast, packed.CONV2D), count(fast, "relu", "add", "convolution")) == (11, 0)
        assert count(fast, "clone") <= 3  # in, after the pool, and out


@packs
@pytest.mark.slow
@torch.no_grad()
def test_it_is_compiled_for_any_size_and_saved(tmp_path):
    model = resnet()
    fast = tq.compile(model, [tq.Freeze(), "ShareRepeats", "Inductor", "CUDAGraphRunner"])
    images = [torch.randn(size) for size in [(2, 3, 20, 20), (3, 3, 33, 24), (4, 3, 25, 40)]]
    for x in images * 2:
        assert_close(fast(x)[0], model(x)[0], **CLOSE)
    assert fast.stats.traces == 2 and fast.stats.replays and not fast.stats.fallbacks
    fast.save(tmp_path / "frozen.quilt")
    loaded = tq.load(tmp_path / "frozen.quilt")
    for x in images:
        assert torch.equal(loaded(x)[0], fast(x)[0])


class Tangle(nn.Module):
    """Convolutions among sums, writes and views, any of which may forbid a shortcut."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.layers = nn.ModuleList(
            nn.Conv2d(
                32,
                32,
                window := rng.choice([1, 3]),
                padding=rng.choice(["same", window // 2]),
                bias=rng.random() < 0.5,
                groups=rng.choice([1, 1, 1, 2]),
            )
            for _ in range(3)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(32, affine=rng.random() < 0.7) for _ in range(2))
        kinds = ["layer", "layer", "block", "block", *STEPS]
        self.steps = [(rng.choice(kinds), *rng.choices(range(6), k=3)) for _ in range(12)]
        self.returned = rng.sample(range(-4, 0), 2)

    def forward(self, x):
        made = [x, x * 2, x + 1, x - 1]
        for kind, i, j, k in self.steps:
            a, b = made[-1 - i // 3], made[-1 - j % 4]
            if kind == "layer":
                made.append(self.layers[k % 3](a))
            elif kind == "block":
                y = self.norms[k % 2](self.layers[k % 3](a))
                if j % 2:
                    a.mul_(0.5)
                y += b
                made.append(F.relu(y, inplace=i % 2 == 0))
            elif kind == "norm":
                made.append(self.norms[k % 2](a))
            else:
                made.append(STEPS[kind](a, b))
        return [made[i] for i in self.returned]


STEPS = {
    "norm": None,
    "sum": lambda a, b: b + a,
    "into": lambda a, b: b.add_(a),
    "scaled": lambda a, b: torch.add(a, b, alpha=2),
    "broadcast": lambda a, b: a + b.mean(1, keepdim=True),
    "relu": lambda a, b: a.relu_(),
    "pool": lambda a, b: F.max_pool2d(a, 3, 1, 1),
    "through a view": lambda a, b: (b[:, 1].fill_(1), a)[1],
}


@torch.no_grad()
@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 60))]
)
def test_any_tangle_of_layers_and_writes(seed):
    model, x = with_statistics(Tangle(seed)), torch.randn(2, 32, 5, 4)
    x = x.contiguous(memory_format=torch.channels_last) if seed % 3 == 0 else x
    fast, ours = tq.compile(model, [tq.Freeze()], fullgraph=True), x.clone()
    assert_close([fast(ours), ours], [model(x), x], check_stride=True, **CLOSE)


@pytest.mark.parametrize("has_library", [True, False])
def test_the_kernel_on_any_shape(has_library, monkeypatch):
    if not has_library:
        monkeypatch.setattr(packed.library, "load", lambda: None)
    rng = random.Random(0)
    for _ in range(150):
        winograd = rng.random() < 0.4
        window, stride, dilation = (rng.choices(range(1, n), k=2) for n in (5, 4, 3))
        channels, padding = rng.choice([1, 3, 16, 50]), rng.choices(range(4), k=2)
        if winograd:
            window, stride, dilation, channels = [3, 3], [1, 1], [1, 1], rng.choice([16, 48])
        sizes = (
            d * (w - 1) + rng.choice([1, 2, 7, 18]) for d, w in zip(dilation, window, strict=True)
        )
        x = torch.randn(rng.choice([0, 1, 1, 3]), channels, *sizes)
        weight = torch.randn(16 * rng.randint(1, 9), channels, *window) / channels
        bias, relu = rng.choice([None, torch.randn(len(weight))]), rng.random() < 0.5
        wanted = F.conv2d(x, weight, bias, stride, padding, dilation).permute(0, 2, 3, 1)
        residual = rng.choice([None, torch.randn_like(wanted)])
        wanted = wanted if residual is None else wanted + residual
        given = x.permute(0, 2, 3, 1), packed.pack(weight, winograd), bias, residual
        got = packed.CONV2D(*given, [*stride, *padding, *dilation], relu, winograd)
        assert_close(got, wanted.relu() if relu else wanted, **CLOSE)


@packs
@torch.no_grad()
@pytest.mark.parametrize("winner", ["packed", "unpacked"])
def test_weights_are_packed_only_where_that_is_timed_to_win(winner, monkeypatch, tmp_path):
    def race(trials):
        results = [trial() for trial in trials.values()]
        if "packed" in trials:
            ours, plain = (each if isinstance(each, list) else [each] for each in results)
            assert_close(ours, [each.movedim(1, -1) for each in plain])
        return {name: 1 + (name != winner) for name in trials}, True

    monkeypatch.setattr(choice, "fastest", FASTEST)
    monkeypatch.setattr(choice, "_chosen", {})
    monkeypatch.setattr(choice, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(choice, "_race", race)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Linear(6, 16))
    fast, x = tq.compile(with_statistics(model), [tq.Freeze()]), torch.randn(2, 3, 8, 8)
    assert_close(fast(x), model(x), **CLOSE)
    assert count(fast, packed.CONV2D, packed.LINEAR) == 2 * (winner == "packed")
    assert count(fast, *NORMS) == 0


@pytest.mark.parametrize("window", [(1, 1), (100, 1), (4, 5)])
def test_a_long_sum_keeps_its_small_terms(window):
    x = torch.full((7, 20_000), 2.0**-14)
    x[:, 0], x[:, -1] = 4096, -4096
    x = x.view(7, *window, -1)
    weight = packed.pack(torch.ones(80, x.shape[-1], *window), winograd=False)
    got = packed.CONV2D(x, weight, None, None, [1, 1, 0, 0, 1, 1], False, False)
    assert_close(got, torch.full_like(got, 20_000 * 2.0**-14), rtol=0.03, atol=0)


@packs
@pytest.mark.parametrize("winograd", [False, True])
def test_threads_do_not_change_the_kernels_bits(winograd):
    x, weight = torch.randn(3, 21, 19, 32), packed.pack(torch.randn(208, 32, 3, 3), winograd)
    results = []
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            results.append(packed.CONV2D(x, weight, None, None, [1] * 6, False, winograd))
    finally:
        torch.set_num_threads(1)
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("winograd", [False, True])
def test_a_nan_reaches_the_pixels_that_see_it_and_no_others(winograd):
    x, weight = torch.randn(1, 16, 9, 9), torch.randn(16, 16, 3, 3)
    x[0, 2, 4, 3] = torch.nan
    given = x.permute(0, 2, 3, 1), packed.pack(weight, winograd), None, None
    got = packed.CONV2D(*given, [1] * 6, True, winograd).permute(0, 3, 1, 2)
    assert_close(got, F.conv2d(x, weight, padding=1).relu(), equal_nan=True, **CLOSE)
    with pytest.raises(tq.QuiltError, match="cannot take"):
        packed.CONV2D(x, *given[1:], [1] * 6, True, winograd)


@torch.no_grad()
@pytest.mark.parametrize(
    ("layer", "norm", "shape", "folds"),
    [
        (nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), (2, 4, 8), True),
        (nn.Conv3d(4, 6, 2, groups=2), nn.BatchNorm3d(6), (2, 4, 3, 3, 3), True),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (2, 4), True),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (2, 6, 4), False),
        (nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), (4, 8), False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*never matched")
def test_only_a_norm_over_the_layers_outputs_is_folded(layer, norm, shape, folds):
    model, x = with_statistics(nn.Sequential(layer, norm)), torch.randn(shape)
    fast = tq.compile(model, [tq.Freeze()])
    assert_close(fast(x), model(x))
    assert bool(count(fast, *NORMS)) != folds


def test_training_and_written_weights_are_left_alone():
    class Renormed(nn.Conv2d):
        def forward(self, x):
            self.weight.view(-1).div_(2)
            return super().forward(x)

    x = torch.randn(2, 16, 5, 5)
    for layer, grad in (nn.Conv2d(16, 16, 3), True), (Renormed(16, 16, 3), False):
        model = nn.Sequential(layer, nn.BatchNorm2d(16))
        plain, fast = copy.deepcopy(model), tq.compile(model, [tq.Freeze()])
        with torch.set_grad_enabled(grad), pytest.warns(tq.QuiltWarning, match="model.eval"):
            assert_close(fast(x), plain(x))
        assert_close(model.state_dict(), plain.state_dict())


def with_a_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model.conv(forward_ad.make_dual(x, x * 2))).tangent


@torch.no_grad()
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: (model.q(x).transpose_(0, 3), model.k(x)),
        lambda model, x: model.conv(x).relu_().transpose_(1, 3),
        lambda model, x: torch.vmap(lambda t: model.conv(t))(x[None]),
        lambda model, x: torch.func.grad(lambda t: (model.q(t) * model.k(t)).sum())(x),
        with_a_tangent,
    ],
)
@pytest.mark.filterwarnings("ignore:.*never matched")
def test_values_that_are_reshaped_or_transformed_are_left_alone(call):
    layers = {"conv": nn.Conv2d(16, 16, 1), "q": nn.Linear(16, 16), "k": nn.Linear(16, 16)}
    model, x = nn.ModuleDict(layers), torch.randn(2, 16, 16, 16)
    for each in tq.Freeze(), tq.MergeLinears():
        got = tq.compile(lambda x: call(model, x), [each], fullgraph=True)(x)
        assert_close(got, call(model, x), check_stride=True)


@torch.no_grad()
def test_a_write_to_another_view_of_a_weight_is_refused():
    layer, flat = nn.Conv1d(2, 2, 1), torch.ones(4)
    model = nn.Sequential(layer, nn.BatchNorm1d(2)).eval()
    model[1].running_mean, model[1].running_var = flat[:2], flat[2:]
    with pytest.raises(tq.TransformError, match="writes to it or to its weight"):
        tq.compile(lambda x: (flat.mul_(2), model(x))[1], [tq.Freeze()])(torch.randn(1, 2, 3))


@torch.no_grad()
@pytest.mark.parametrize("order", ["F", "FQ", "QF", "MQ"])
@pytest.mark.filterwarnings("ignore:Freeze.. never matched")
def test_projections_are_merged_once_and_the_passes_stack(order):
    model, _ = models.llama(layers=1)
    model, tokens = model.eval(), torch.randint(3, 50, (3, 8))
    passes = {"F": tq.Freeze(), "Q": tq.QuantizeWeights(), "M": tq.MergeLinears()}
    fast = tq.compile(model, [*map(passes.get, order), tq.CUDAGraphRunner()])
    plain = tq.compile(model, [passes["Q"]]) if "Q" in order else model
    for _ in range(3):
        model.model.layers[0].self_attn.k_proj.weight.mul_(2)
        assert_close(*(each(tokens, use_cache=False).logits for each in (fast, plain)))
    products = count(fast, "mm", "_weight_int8pack_mm", packed.LINEAR)
    assert products == (8 if order == "QF" else 5) and fast.stats.replays == 2
    joins = [node for each in fast.regions.values() for node in tq.find_nodes(each, "cat")]
    assert all(part.op != "placeholder" for node in joins for part in node.all_input_nodes)
