"""Decoding with a cache that grows: the work on the new token replays, and the cache is eager's."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.runners.twins import Twins

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


class Decoder(nn.Module):
    """Attention written out, with a list of pairs for a cache."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))

    def forward(self, x, cache):
        grown = []
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            query, key, value = layer(x).chunk(3, -1)
            keys, values = torch.cat([keys, key], 1), torch.cat([values, value], 1)
            x = (x + (query @ keys.mT).softmax(-1) @ values).tanh()
            grown.append((keys, values))
        return x, grown


@torch.no_grad()
def decode(model, x, cache, steps):
    kept = []
    for _ in range(steps):
        x, cache = model(x, cache)
        kept.append((x, cache))
    return kept


def start(length, device="cpu"):
    pairs = [tuple(torch.randn(2, length, 8, device=device) for _ in "kv") for _ in range(2)]
    return torch.randn(2, 1, 8, device=device), pairs


def test_a_hand_written_decoder_replays_and_every_cache_on_the_way_is_kept(device):
    twins = Twins(Decoder().to(device))
    for length in (3, 9, 40):
        before, given = twins.stats, start(length, device)
        assert_close(*(decode(model, *given, 20) for model in (twins.fast, twins.eager)))
    assert twins.stats.captures == before.captures and not twins.stats.fallbacks
    assert twins.stats.replays == before.replays + 3 * 20


class Prefix(Decoder):
    """Its cache has a fixed size, and a Python number says where the next token goes."""

    def forward(self, x, cache, position):
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            end = position + 1
            query, keys[:, position:end], values[:, position:end] = layer(x).chunk(3, -1)
            x = (x + (query @ keys[:, :end].mT).softmax(-1) @ values[:, :end]).tanh()
        return x


@torch.no_grad()
def test_a_position_in_python_replays_around_the_attention(device):
    twins, (x, cache) = Twins(Prefix().to(device)), start(40, device)
    own = copy.deepcopy(cache)
    for position in range(3, 30):
        before, wanted = twins.stats, twins.eager(x, own, position)
        assert_close((twins.fast(x, cache, position), cache), (wanted, own))
    assert twins.stats.replays == before.replays + 3
    assert twins.stats.captures == 3 and not twins.stats.fallbacks


def test_the_pieces_of_one_step_count_as_one_capture():
    twins = Twins(Decoder(), max_captures=1, dynamic=True)
    given = start(3)
    assert_close(*(decode(model, *given, 6) for model in (twins.fast, twins.eager)))
    assert len(twins.runner.cache) == 3 and not twins.stats.fallbacks


def test_decodings_in_threads_never_see_each_others_cache():
    twins, given = Twins(Decoder()), [start(length) for length in (3, 3, 5, 8)]
    decode(twins.fast, *start(4), 5)
    before = twins.stats.replays
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda each: decode(twins.fast, *each, 40), given))
    assert_close(got, [decode(twins.eager, *each, 40) for each in given])
    assert twins.stats.replays > before + 300


@torch.no_grad()
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.cat([x, y.sin()]),
        lambda x, y: torch.cat([x, y.sin()]).cos(),
        lambda x, y: ((joined := torch.cat([x, y])), joined.cos()),
    ],
    ids=["only returned", "only used", "nothing is computed"],
)
def test_another_concatenation_stays_in_its_capture(function):
    fast = tq.compile(function, [tq.CUDAGraphRunner()], dynamic=True)
    fast(torch.randn(5, 3), torch.randn(2, 3))
    assert [region.data["capture"]["captured"] for region in fast.regions.values()] == [True]


class Window(Decoder):
    """Its cache is full and keeps its length, while the mask grows."""

    def forward(self, x, cache, mask):
        x, grown = super().forward(x * mask.mean(), cache)
        return x, [(keys[:, 1:], values[:, 1:]) for keys, values in grown]


@torch.no_grad()
def test_a_full_window_replays_while_the_mask_grows(device):
    twins, (x, cache) = Twins(Window().to(device)), start(4, device)
    for length in range(5, 30):
        before, mask = twins.stats, torch.rand(2, length, device=device)
        got, wanted = (model(x, cache, mask) for model in (twins.fast, twins.eager))
        assert_close(got, wanted)
        x, cache = wanted
    assert twins.stats.replays > before.replays and not twins.stats.fallbacks
