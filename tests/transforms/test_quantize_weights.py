"""QuantizeWeights gives what eager gives with the rounded weights."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import torchquilt as tq
from tests import models

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


def round_rows(rows, bits, group=64):
    if bits == 8:
        step = rows.abs().amax(1, keepdim=True) / 127
        return (rows / step).nan_to_num().round() * step
    groups = F.pad(rows, (0, -rows.shape[1] % group)).unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = (high - low) / 15
    return (((groups - low) / step).nan_to_num().round() * step + low).flatten(1)[
        :, : rows.shape[1]
    ]


def rounded(model, chosen="", bits=8, group=64):
    """A copy whose chosen layers hold what their small weights stand for."""
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and chosen in name:
            layer.weight.data = round_rows(layer.weight, bits, group)
        elif isinstance(layer, Conv1D) and chosen in name:
            layer.weight.data = round_rows(layer.weight.T, bits, group).T
    return model


def products(fast):
    nodes = (node for region in fast.regions.values() for node in region.nodes)
    return sum("pack_mm" in node.name for node in nodes)


def error(got, wanted):
    return (got.float() - wanted.float()).norm() / wanted.float().norm()


@torch.no_grad()
@pytest.mark.parametrize(("chosen", "count"), [("", 9), ("mlp", 4)])
def test_the_chosen_layers_are_rounded_and_follow_their_weights(device, chosen, count):
    model, inputs = models.gpt2(layers=2)
    model, tokens = model.eval().to(device), inputs()["input_ids"].to(device)
    quantize = tq.QuantizeWeights(*filter(None, [chosen]))
    fast = tq.compile(model, [quantize, tq.ShareRepeats(), tq.CUDAGraphRunner()])
    for _ in range(3):
        model.transformer.h[1].mlp.c_fc.weight.data.normal_(0, 0.1)
        got, wanted, exact = (
            each(tokens, use_cache=False).logits for each in (fast, rounded(model, chosen), model)
        )
        assert_close(got, wanted)
        assert 1e-4 < error(got, exact) < 0.02
    assert products(fast) == count and fast.stats.replays == 2


@torch.no_grad()
@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.slow)])
def test_blocks_compile_once_and_are_saved(tmp_path, bits):
    model, inputs = models.llama(layers=3)
    model, given = model.eval(), inputs()
    passes = [tq.QuantizeWeights(bits=bits), "ShareRepeats", "Inductor", "CUDAGraphRunner"]
    fast, wanted = tq.compile(model, passes), rounded(model, bits=bits)(**given).logits
    for _ in range(2):
        assert_close(fast(**given).logits, wanted)
    layers = [each for each in fast.regions.values() if tq.find_nodes(each, "silu")]
    assert len(layers) == 3 and len({each.fingerprint for each in layers}) == 1
    assert products(fast) == 22 and fast.stats.replays == 1
    fast.save(tmp_path / "small.quilt")
    assert_close(tq.load(tmp_path / "small.quilt")(**given).logits, wanted)


@torch.no_grad()
@pytest.mark.parametrize("seed", range(12))
def test_any_layer_and_any_input(device, seed):
    rng = random.Random(seed)
    inputs, outputs = rng.choice([9, 32, 100, 256]), rng.choice([1, 5, 64, 70])
    bits, group = [8, 4][seed % 2], rng.choice([32, 64, 128, 256])
    layer = rng.choice([nn.Linear(inputs, outputs, rng.random() < 0.5), Conv1D(outputs, inputs)])
    layer.weight.movedim(isinstance(layer, Conv1D) + 0, 0)[1:2] = 0
    shape = rng.choice([(), (0,), (1,), (3, 2), (20,)])
    x = torch.randn(*shape, 2 * inputs + 1, device=device)[..., 1::2]
    fast = tq.compile(layer.to(device), [tq.QuantizeWeights(bits=bits, group_size=group)])
    in_bfloat16 = {"rtol": 0, "atol": 0.15} if (device.type, bits) == ("cuda", 4) else {}
    assert_close(fast(x), rounded(layer, "", bits, group)(x), check_stride=True, **in_bfloat16)
    assert products(fast) == 1


@torch.no_grad()
@pytest.mark.parametrize(("bits", "most"), [(8, 0.02), (4, 0.15)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(device, dtype, bits, most):
    layer, x = nn.Linear(32, 300).to(device), torch.randn(3, 32, device=device)
    with torch.autocast(device.type, dtype):
        got = tq.compile(layer, [tq.QuantizeWeights(bits=bits)], dynamic=True)(x)
        assert got.dtype is dtype and error(got, layer(x)) < most
    got = tq.compile(layer.to(dtype), [tq.QuantizeWeights(bits=bits)])(x.to(dtype))
    assert got.dtype is dtype and error(got, layer(x.to(dtype))) < most


@torch.no_grad()
@pytest.mark.parametrize(("bits", "most"), [(8, 0.01), (4, 0.15)])
def test_a_tied_head_is_not_spoiled_by_a_huge_input(bits, most):
    table, head = nn.Embedding(500, 40), nn.Linear(40, 500, bias=False)
    head.weight = table.weight
    table.weight[:, 3] = torch.randn(500) / 200 - 2
    gain, tokens = torch.ones(40).index_fill(0, torch.tensor(3), 200), torch.arange(9)

    def model(tokens):
        return table(tokens), head(table(tokens) * gain).log_softmax(-1)

    fast = tq.compile(model, [tq.QuantizeWeights(bits=bits)])
    (rows, scores), (exact_rows, exact_scores) = fast(tokens), model(tokens)
    assert 0 < error(rows, exact_rows) < 0.01 and error(scores, exact_scores) < most
    assert all(p.name != "table.weight" for each in fast.regions.values() for p in each.inputs)


@torch.no_grad()
def test_a_layer_may_read_another_or_a_tied_embedding():
    model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 32), nn.Linear(32, 20))
    model[2].weight, tokens = model[0].weight, torch.arange(5)
    fast = tq.compile(model, [tq.QuantizeWeights("1", bits=4), tq.QuantizeWeights()])
    assert_close(fast(tokens), rounded(rounded(model, "1", bits=4), "2")(tokens))
    fast = tq.compile(model, [tq.QuantizeWeights()])
    assert_close(fast(tokens), rounded(model)(tokens))


def test_training_is_exact_and_is_told_so():
    layer, x = nn.Linear(32, 5), torch.randn(3, 32)
    fast = tq.compile(layer, [tq.QuantizeWeights()])
    with torch.no_grad():
        assert_close(fast(x), rounded(layer)(x))
    with pytest.warns(tq.QuiltWarning, match="left 1 of 1 layers.*no_grad"):
        got = fast(x)
    assert torch.equal(got, layer(x))
    assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (got, layer(x))))


@torch.no_grad()
def test_what_it_cannot_take_is_said():
    layer, x = nn.Linear(32, 5).double(), torch.randn(3, 32).double()
    with pytest.warns(tq.QuiltWarning, match="never matched.*in float32"):
        assert torch.equal(tq.compile(layer, [tq.QuantizeWeights()])(x), layer(x))
    for options in ({"bits": 3}, {"bits": 8.0}, {"group_size": 48}):
        with pytest.raises(tq.QuiltError, match=next(iter(options))):
            tq.QuantizeWeights(**options)
    with pytest.raises(tq.QuiltError, match="module classes"):
        tq.QuantizeWeights(4)


@torch.no_grad()
def test_a_model_that_torchao_quantised_is_saved_and_loaded(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)).eval()
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    fast, x = tq.compile(model, [tq.CUDAGraphRunner()]), torch.randn(4, 32)
    assert_close(fast(x), model(x))
    with pytest.warns(tq.QuiltWarning, match="traced again.*subclass"):
        fast.save(tmp_path / "ao.quilt")
    with pytest.warns(tq.QuiltWarning, match="subclass"):
        loaded = tq.load(tmp_path / "ao.quilt")
    for _ in range(3):
        assert_close(loaded(x), model(x))
    assert loaded.stats.replays == 2 and type(loaded.original[0].weight) is type(model[0].weight)
