"""Padding up to a few sizes."""

import io
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchquilt as tq
from tests import models
from tests.runners.twins import Twins, mlp, stacks


@stacks
@torch.no_grad()
def test_many_sizes_take_one_trace_and_a_capture_per_bucket(device, before):
    twins = Twins(mlp(device), [tq.Buckets("input", dim=0, sizes=[8, 16]), *before], strict=True)
    for rows in (3, 5, 8, 7, 9, 16, 2, 12):
        twins.agree(torch.randn(rows, 4, device=device))
    assert (twins.stats.traces, twins.stats.captures, twins.stats.replays) == (1, 2, 6)


def test_gradients_pass_through_the_padding(device):
    twins = Twins(mlp(device), [tq.Buckets("input", sizes=[8])])
    for rows in (7, 3, 5, 2):
        x = torch.randn(rows, 4, device=device, requires_grad=True)
        found = []
        for out in twins.both(x):
            out.square().sum().backward()
            found.append(x.grad)
            x.grad = None
        assert_close(*found)
        twins.assert_same_gradients()
    assert (twins.stats.captures, twins.stats.replays) == (2, 6)


@torch.no_grad()
def test_old_rows_never_leak(device):
    twins = Twins(lambda x: x.sum(0), [tq.Buckets("x", sizes=[8])])
    for rows in (8, 8, 7, 3, 8, 2):
        twins.agree(torch.randn(rows, 4, device=device) + 100)
    assert twins.stats.replays == 5


@torch.no_grad()
def test_the_value_to_pad_with_can_be_chosen(device):
    buckets = tq.Buckets("x", dim=-1, sizes=[8], value=-torch.inf)
    twins = Twins(lambda x: x.softmax(-1), [buckets])
    for columns in (5, 3, 7):
        assert twins.agree(torch.randn(2, columns, device=device)).is_contiguous()
    assert twins.stats.replays == 2


@torch.no_grad()
def test_a_masked_sequence_gives_eagers_result(device):
    buckets = tq.Buckets(["input_ids", "attention_mask"], dim=1, sizes=[16])
    twins = Twins(models.bert(layers=1)[0].eval().to(device), [buckets], strict=True)
    for length in (5, 9, 16, 12):
        tokens = torch.randint(1, 128, (2, length), device=device)
        got, wanted = twins.both(input_ids=tokens, attention_mask=torch.ones_like(tokens))
        assert_close(got.to_tuple(), wanted.to_tuple())
        del got  # on CUDA, a result that is suddenly kept costs a capture
    assert (twins.stats.captures, twins.stats.replays) == (1, 3)


@torch.no_grad()
def test_two_dimensions_can_be_bucketed_at_once(device):
    passes = [tq.Buckets("x", 0, [4]), tq.Buckets("x", 1, [8])]
    twins = Twins(lambda x: x.sin().t() * 2, passes, strict=True)
    for shape in ((3, 5), (2, 7), (4, 6), (3, 8)):
        assert_close(*twins.both(torch.randn(shape, device=device)), check_stride=True)
    assert (twins.stats.captures, twins.stats.replays) == (1, 3)


@torch.no_grad()
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x - x.mean(0), "mean at test_buckets.py"),
        (lambda x: x[-1] * 2, "getitem at"),
        (lambda x: x.flatten() * 2, "cannot be told apart"),
        (lambda x: x.add_(1) * 2, "changes x in place"),
        (lambda x: x * 2 if x.shape[0] < 7 else x * 3, "another path"),
    ],
)
def test_padding_that_would_show_is_left_out(function, reason):
    fast = tq.compile(function, [tq.Buckets("x", sizes=[8]), tq.CUDAGraphRunner()])
    with pytest.warns(tq.QuiltWarning, match=reason):
        for rows in (5, 3, 5):
            x = torch.randn(rows, 4)
            twin = x.clone()
            assert_close(fast(x), function(twin))
            assert_close(x, twin)


@torch.no_grad()
def test_sizes_outside_the_buckets_run_unpadded():
    twins = Twins(mlp(), [tq.Buckets("input", sizes=[4])])
    for rows in (1, 0, 3):
        twins.agree(torch.randn(rows, 4))
    with pytest.warns(tq.QuiltWarning, match="larger than the largest size, 4"):
        twins.agree(torch.randn(6, 4))


@torch.no_grad()
def test_chosen_sizes_are_few_and_never_pass_the_largest_seen():
    table = torch.randn(100, 4)
    twins = Twins(lambda x: x + table[: len(x)], [tq.Buckets("x", sizes="auto")], strict=True)
    for rows in (100, *range(2, 101), 100):
        twins.agree(torch.randn(rows, 4))
    assert (twins.stats.traces, twins.stats.captures) == (1, 11)


SHOWING = {
    "softmax": lambda x: x.softmax(0),
    "flip": lambda x: x.flip(0) * 2,
    "length": lambda x: x / len(x),
    "largest": lambda x: (-x.abs()).amax(0),
    "order": lambda x: x.argsort(0),
    "under dropout": lambda x: F.dropout(x.softmax(0), 0.9),
}


@torch.no_grad()
@pytest.mark.parametrize("name", SHOWING)
def test_padding_is_tried_on_the_callers_batch(name):
    twins = Twins(SHOWING[name], [tq.Buckets("x", sizes="auto")])
    with pytest.warns(tq.QuiltWarning, match="padding changes what it computes: result 0"):
        for rows in (8, 5, 3):
            twins.agree(torch.randn(rows, 4))
    checked = Twins(SHOWING[name], [tq.Buckets("x", sizes=[8])], check=True)
    with pytest.raises(tq.QuiltError, match=r"Padding changes .*test_buckets\.py"):
        checked.fast(torch.randn(5, 4))


@torch.no_grad()
def test_a_little_padding_that_hides_in_rounding_proves_nothing_of_more():
    fast = tq.compile(lambda x: x * (1 + 2e-5 * len(x)), [tq.Buckets("x", sizes="auto")])
    for rows in (64, 63):
        fast(torch.ones(rows))
    with pytest.warns(tq.QuiltWarning, match="padding changes"):
        assert_close(fast(torch.ones(9)), torch.ones(9) + 18e-5)


class Learning(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.layer, self.gate = nn.Linear(4, 4, bias=False), nn.Parameter(torch.zeros(4))
        self.rest = rest

    def forward(self, x):
        return self.rest(self.layer(x), self.gate)


@pytest.mark.parametrize(
    "rest",
    [
        lambda h, gate: h + gate * h.softmax(0),
        lambda h, gate: gate + h / h.norm(dim=1, keepdim=True),
        lambda h, gate: checkpoint(
            lambda h: h + gate * F.dropout(h.softmax(0), 0.5), h, use_reentrant=False
        ),
    ],
    ids=["a gate that starts shut", "zero by zero", "under a checkpoint"],
)
def test_padding_that_shows_only_in_a_gradient_is_given_up(rest):
    twins = Twins(Learning(rest), [tq.Buckets("x", sizes="auto")])
    with pytest.warns(tq.QuiltWarning, match="padding changes what it computes: the gradient of"):
        for rows in (8, 5, 3):
            got, wanted = twins.both(torch.randn(rows, 4))
            (got.sin() + wanted.sin()).sum().backward()
            twins.assert_same_gradients()


def test_checking_mode_tries_the_gradients_and_every_batch():
    weight = torch.ones(4, requires_grad=True)
    passes = [tq.Buckets("x", sizes=[8]), tq.CUDAGraphRunner(check=True)]
    with pytest.raises(tq.QuiltError, match="the gradient of weight"):
        tq.compile(lambda x: (x * weight).sqrt(), passes)(torch.rand(5, 4))
    fast = tq.compile(lambda x: x.amax(0), passes)
    fast(torch.rand(5, 4))
    with pytest.raises(tq.QuiltError, match="Padding changes"):
        fast(-torch.rand(5, 4))


def test_checking_mode_passes_a_mask_and_labels_and_leaves_no_trace():
    twins = Twins(models.gpt2(1)[0], [tq.Buckets.for_tokens(sizes=[8])], check=True, strict=True)
    for length in (5, 7, 3):
        tokens = torch.randint(128, (2, length))
        given = {"attention_mask": torch.ones_like(tokens), "labels": tokens, "use_cache": False}
        got, wanted = twins.both(tokens, **given)
        assert_close(got.to_tuple(), wanted.to_tuple())
        (got.loss + wanted.loss).backward()
        twins.assert_same_gradients()
    assert twins.stats.replays


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 64)

    def forward(self, x):
        hidden = checkpoint(lambda x: F.dropout(self.fc(x), 0.3), x, use_reentrant=False)
        return F.dropout(hidden.transpose(0, 1)).transpose(0, 1) + F.dropout(self.fc.bias)


@stacks
def test_dropout_gets_the_masks_of_the_unpadded_size(device, before):
    buckets = tq.Buckets("x", 1, [16], same_dropout=True)
    twins = Twins(Dropping().to(device), [buckets, *before])
    for length in (5, 16, 11, 2):
        x, found = torch.randn(3, length, 64, device=device), []
        for model in twins.fast, twins.eager:
            torch.manual_seed(length)
            (out := model(x)).square().mean().backward()
            found.append((out.detach().clone(), torch.rand(2, device=device)))
            del out
        assert_close(*found)
        twins.assert_same_gradients()
    assert (twins.stats.replays, twins.stats.fallbacks) == (6, 0)


def test_a_second_forward_with_other_masks_is_refused():
    fast = tq.compile(Dropping(), [tq.Buckets("x", 1, [8], same_dropout=True)])
    x = torch.randn(3, 5, 64, requires_grad=True)
    with pytest.raises(tq.QuiltError, match="same_dropout=False"):
        torch.autograd.grad(fast(x).sum(), x, create_graph=True)


def test_a_saved_model_keeps_those_masks():
    twins, file = Twins(Dropping(), [tq.Buckets("x", 1, "auto")]), io.BytesIO()
    twins.agree(torch.randn(3, 8, 64)).sum().backward()
    twins.fast.save(file)
    twins.fast = tq.load(io.BytesIO(file.getvalue()))
    for length in (8, 5, 3):
        twins.agree(torch.randn(3, length, 64))
    assert twins.stats.replays == 2


@pytest.mark.parametrize(
    ("function", "same", "reason"),
    [
        (F.dropout, None, "same_dropout=True"),
        (lambda input: input + torch.randn_like(input), True, "draws for the padded shape"),
    ],
)
def test_other_draws_than_eagers_are_told(function, same, reason):
    fast = tq.compile(function, [tq.Buckets("input", 1, [8], same_dropout=same)])
    with pytest.warns(tq.QuiltWarning, match=reason):
        fast(torch.randn(3, 5))


@pytest.mark.parametrize(
    "buckets",
    [tq.Buckets({"input": 0}, sizes=(16, 8), value=1), tq.Buckets("input", 0, "auto", 0, False)],
)
def test_the_options_and_the_plan_are_json(buckets):
    assert tq.Buckets(**json.loads(json.dumps(buckets.options()))) == buckets
    fast = tq.compile(mlp(), [buckets])
    fast(torch.randn(3, 4))
    plans = fast._scope.traced["g0"].graph_module.meta["quilt_enclose"]
    assert json.loads(json.dumps(plans)) == plans


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sizes": [8]}, "name of the argument"),
        ({"inputs": "x"}, "needs sizes"),
        ({"inputs": "x", "sizes": [0]}, "needs sizes"),
        ({"inputs": "x", "sizes": "all"}, "needs sizes"),
        ({"inputs": "xs", "sizes": "auto", "optional": True}, "'xs'"),
        ({"inputs": "x", "sizes": [8], "dim": "batch"}, "whole number"),
        ({"inputs": "x", "sizes": [8], "value": {"y": 1}}, "value="),
        ({"inputs": "xs", "sizes": [8]}, "'xs'.*Did you mean 'x'"),
        ({"inputs": "x", "sizes": [8], "dim": 2}, "x has 2 dimensions"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(tq.QuiltError, match=message):
        tq.compile(lambda x: x * 2, [tq.Buckets(**arguments)])(torch.randn(3, 4))
