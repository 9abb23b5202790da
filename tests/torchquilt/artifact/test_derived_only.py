"""A file can do without the weights that only passes read, and so can the process that loads it."""

import copy
import io

import pytest
import torch
import transformers as hf
from torch import nn

import torchquilt as tq
from torchquilt.runners import stamps


def saved(fast, **options):
    fast.save(file := io.BytesIO(), **options)
    return file.getvalue()


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.also_read = nn.Linear(256, 1024), nn.Linear(1024, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.also_read(self.small(x)) * self.also_read.weight.sum()


@pytest.fixture
def shipped(device):
    fast = tq.compile(Counted().to(device), [tq.QuantizeWeights(), tq.CUDAGraphRunner()])
    x = torch.randn(2, 256, device=device)
    with torch.no_grad():
        fast(x)
        fast.original.small.weight.data.mul_(2)  # after its last call
        yield fast, saved(fast, derived_only=True), x


def test_the_file_is_small_and_gives_the_same_bits(shipped):
    fast, file, x = shipped
    assert len(saved(fast)) - len(file) > 0.7 * fast.original.small.weight.nbytes
    assert tq.read_manifest(file)["left_out_weights"] == ["small.weight"]
    loaded = tq.load(file)
    for each in loaded, tq.load(saved(tq.load(file), derived_only=True)):
        assert all(torch.equal(each(x), fast(x)) for _ in range(3))
        assert (each.stats.traces, each.stats.replays, each.stats.fallbacks) == (0, 2, 0)
    assert stamps.of_tensors().read(tuple(loaded.parameters())) or not stamps.library.load()
    for each in fast, loaded:
        each.original.also_read.weight.mul_(2)
    assert torch.equal(loaded(x), fast(x))
    assert torch.equal(tq.load(file, model=fast.original)(x), fast(x))


def test_a_weight_that_was_left_out_says_so_and_can_be_replaced(shipped):
    fast, file, x = shipped
    loaded = tq.load(file, on_miss="compile")
    model, state = loaded.original, fast.original.state_dict()
    weight = model.small.weight
    assert (weight.shape, weight.device) == ((1024, 256), x.device)
    for use in (
        lambda: model(x),
        lambda: loaded(x[:1]),
        lambda: weight[3].sum(),
        lambda: weight.data.zero_(),
        lambda: weight.half(),
        lambda: copy.deepcopy(model),
        lambda: torch.save(weight, io.BytesIO()),
        lambda: model.load_state_dict(state),
    ):
        with pytest.raises(RuntimeError, match=r"small\.weight was left out"):
            use()
    with pytest.raises(tq.ArtifactError, match=r"without small\.weight"):
        saved(loaded)
    with pytest.warns(tq.QuiltWarning, match=r"lacks \['small\.weight'\]"):
        assert "small.weight" not in tq.read_weights(file)
    fast.original.small.weight.neg_()
    model.small.weight.data = fast.original.small.weight.clone()
    assert torch.equal(loaded(x), fast(x))


def test_it_is_refused_where_it_would_need_the_weights(shipped, monkeypatch):
    fast, file, _ = shipped
    with pytest.raises(tq.ArtifactError, match="weights=False"):
        saved(fast, derived_only=True, weights=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "VSX")
    with pytest.raises(tq.ArtifactError, match="lacks the weights to be compiled again"):
        tq.load(file, on_miss="compile")


def test_a_weight_that_gets_a_gradient_stays():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)).eval(), torch.randn(2, 2, 5)
    fast = tq.compile(model, [tq.Freeze()])
    with torch.no_grad():
        wanted = fast(x)
        assert torch.equal(tq.load(saved(fast, derived_only=True))(x), wanted)
    fast(x)
    with pytest.warns(tq.QuiltWarning, match="left nothing out"):
        loaded = tq.load(saved(fast, derived_only=True))
    assert torch.equal(loaded(x), model(x))


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(("bits", "cache"), [(8, None), (4, "static")])
def test_gpt2_generates_from_its_small_weights(bits, cache):
    config = hf.GPT2Config(
        n_layer=2, n_embd=64, n_head=2, vocab_size=600, bos_token_id=0, eos_token_id=None
    )
    passes = [tq.QuantizeWeights(bits=bits), "ShareRepeats", "CUDAGraphRunner"]
    model = hf.GPT2LMHeadModel(config).eval()
    bounds = [tq.Generate(batch=1, length=16)]
    fast = tq.compile(model, passes) if cache else tq.aot_compile(model, bounds, passes)
    given = {"input_ids": torch.arange(5)[None], "max_new_tokens": 6, "cache_implementation": cache}
    wanted = fast.generate(**given)
    file = saved(fast, derived_only=True)
    assert len(tq.read_manifest(file)["left_out_weights"]) == 2 * 4 + 2
    loaded = tq.load(file)
    assert torch.equal(loaded.generate(**given), wanted) and loaded.stats.traces == 0
    assert loaded.stats.replays and not loaded.stats.fallbacks
