"""A library model's layer is traced once, with its key-value cache and its dynamic sizes."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.models import gpt2, llama
from tests.torchquilt.blocks.test_blocks import notes
from torchquilt.front.blocks import inline


def generates_as_eager_does(fast, model, length, **options):
    tokens = torch.randint(3, 128, (2, length))
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    got, expected = (
        each.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
        for each in (fast, model)
    )
    assert_close(got.logits, expected.logits)


@pytest.mark.parametrize(("make", "cache"), [(llama, None), (gpt2, "static")])
def test_each_trace_of_generate_takes_one_layer_and_all_layers_share_their_code(
    make, cache, lowered_whole
):
    model = make(3)[0].eval()
    fast = tq.compile(model, [tq.ShareRepeats()])
    generates_as_eager_does(fast, model, 5, cache_implementation=cache)
    if cache is None:
        generates_as_eager_does(fast, model, 8)
    assert fast.stats.traces == 2
    assert not notes(fast, "block refused") and not lowered_whole
    assert ["once for 3 calls" in each for each in notes(fast, "block")] == [
        True
    ] * fast.stats.traces
    layers = [region for region in fast.regions.values() if "block" in region.data]
    assert len(layers) == 3 * len({region.fingerprint for region in layers})


class Store:
    def __init__(self):
        self.rows = []

    def add(self, row):
        self.rows.append(row)
        return row * 2


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, store):
        return self.second(store.add(self.first(x).sin())) + x


def test_an_opened_call_beside_closed_ones_keeps_its_own_values(monkeypatch):
    verdicts = iter([False, True])
    monkeypatch.setattr(inline, "_is_pure", lambda block: next(verdicts))
    model, x, stores = Readers(Halves() for _ in range(3)), torch.randn(2, 4), (Store(), Store())
    fast = tq.compile(model, [tq.ShareRepeats()])
    with torch.no_grad():
        assert_close((fast(x, stores[0]), stores[0].rows), (model(x, stores[1]), stores[1].rows))
    assert "autograd sees each call" in str(notes(fast, "block refused"))


class Log:
    """A layer never learns how long its past is, so only the shared symbol ties the lengths."""

    def __init__(self, lengths):
        self.rows = [torch.ones(length, 4) for length in lengths]

    def mean(self, index):
        return self.rows[index].sum(0) / (len(self.rows[index]) + 1)


class Reader(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.linear, self.index = nn.Linear(4, 4), index

    def forward(self, x, log):
        return self.linear(x) + log.mean(self.index)


class Readers(nn.ModuleList):
    def forward(self, x, log):
        for layer in self:
            x = layer(x, log)
        return x


@torch.no_grad()
def test_layers_share_the_symbol_of_a_length_only_while_theirs_are_equal():
    model = Readers(map(Reader, range(4)))
    fast, x = tq.compile(model, [tq.ShareRepeats()]), torch.randn(4)
    for lengths, traces in ([2] * 4, 1), ([3] * 4, 2), ([5] * 4, 2), ([5, 5, 7, 5], 3):
        assert_close(fast(x, Log(lengths)), model(x, Log(lengths)))
        assert fast.stats.traces == traces
    inputs = fast._scope.traced["g1"].placeholders
    assert sum(type(node.meta["example_value"]) is torch.SymInt for node in inputs) == 1


class Layer(nn.Module):
    """It keeps its cache in a buffer, as hand-written decoders do."""

    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(4, 8)
        self.register_buffer("keys", torch.zeros(8, 4))

    def forward(self, x, positions):
        q, k = self.qk(x).split(4, dim=-1)
        self.keys[positions] = k
        return x + (q @ self.keys.T).softmax(-1) @ self.keys


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x, positions):
        for layer in self.layers:
            x = layer(x, positions)
        return x


@torch.no_grad()
def test_a_cache_in_a_buffer_is_written_as_in_eager_and_survives_saving():
    model, twin, file = Decoder(), Decoder(), io.BytesIO()
    twin.load_state_dict(model.state_dict())
    fast = tq.compile(model, [tq.ShareRepeats(), tq.CUDAGraphRunner()])

    def call(each, length):
        given = torch.randn(length, 4), torch.randperm(8)[:length]
        assert_close((each(*given), each.state_dict()), (twin(*given), twin.state_dict()))

    for length in (2, 2, 2, 3, 4, 4, 4):
        call(fast, length)
    assert len(notes(fast, "block")) == fast.stats.traces == 2
    assert fast.stats.replays > 0
    fast.save(file)
    call(tq.load(file.getvalue()), 5)
