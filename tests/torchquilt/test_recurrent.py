"""Recurrent layers compile and replay with the layers around them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")
LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 4, batch_first=True),
    "projected LSTM": lambda: nn.LSTM(4, 5, bidirectional=True, proj_size=2),
    "LSTM with dropout": lambda: nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True),
    "GRU": lambda: nn.GRU(4, 2, bidirectional=True, bias=False),
    "RNN": lambda: nn.RNN(4, 4, 2, nonlinearity="relu", dropout=0.5),
}


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.layer, self.head = nn.Embedding(9, 4), layer, nn.Linear(4, 3)

    def forward(self, ids, lengths=None):
        x = self.embed(ids)
        if lengths is None:
            x, state = self.layer(x)
        else:
            x, state = self.layer(pack_padded_sequence(x, lengths))
            x, _ = pad_packed_sequence(x)
        return self.head(x), state


def assert_trains_as_eager(fast, *args):
    def outcome(run):
        torch.manual_seed(1)
        out = run(*args)
        return out, torch.autograd.grad(out[0].square().sum(), list(run.parameters()))

    assert_close(outcome(fast), outcome(fast.original), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_the_whole_model_replays(name):
    fast = tq.compile(Tagger(LAYERS[name]()), [tq.CUDAGraphRunner()], fullgraph=True)
    for _ in range(3):
        assert_trains_as_eager(fast, torch.randint(9, (3, 3)))
    assert (fast.stats.traces, fast.stats.captures, fast.stats.replays) == (1, 2, 4)


def test_it_is_compiled_and_notices_a_new_weight(device):
    model, ids = Tagger(LAYERS["LSTM"]()), torch.randint(9, (2, 3))
    fast = tq.compile(copy.deepcopy(model).to(device))
    with torch.no_grad():
        for _ in range(3):
            assert_close(fast(ids.to(device)), model(ids), check_device=False)
        assert any("tanh" in (region.code or "") for region in fast.regions.values())
        assert fast.stats.replays == 2
        for each in model, fast:
            each.layer.bias_hh_l0 = nn.Parameter(torch.ones_like(each.layer.bias_hh_l0))
        assert_close(fast(ids.to(device)), model(ids), check_device=False)


@pytest.mark.parametrize(
    "lengths", [[200] * 3, [2, 3, 5, 6, 7, 7], [3] * 3], ids=["long", "changing", "packed"]
)
def test_otherwise_the_layers_around_it_replay(lengths):
    fast = tq.compile(Tagger(LAYERS["GRU"]()), [tq.CUDAGraphRunner()])
    packed = [torch.tensor([3, 2])] if lengths[0] == 3 else []
    traces = []
    for length in lengths:
        assert_trains_as_eager(fast, torch.randint(9, (length, 2)), *packed)
        traces.append(fast.stats.traces)
    assert fast.stats.replays
    assert traces[-1] == traces[-3]
    assert packed or "recurrent layer runs beside" in str(fast.explain())
