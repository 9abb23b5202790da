from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

import torchquilt as tq
from tests.torchquilt.measuring.subjects import Net


def test_there_is_a_row_for_eager_and_for_each_stack(device):
    runner, model = tq.CUDAGraphRunner(), Net().to(device)
    stacks = {"<b>captured": [runner], "wrong": [tq.ReplacePattern(F.silu, F.relu)]}
    example = tq.Example(torch.randn(64, 8, device=device), contexts=["eval", "no_grad"])
    table = tq.compare(model, example, stacks)
    eager, captured, wrong = table.to_records()
    assert [row["stack"] for row in table] == ["eager", *stacks]
    assert eager["error"] == 0 and captured["error"] < 1e-5 and wrong["error"] > 0.01
    assert all(0 < row["low_seconds"] <= row["seconds"] <= row["high_seconds"] for row in table)
    assert all(row["first_seconds"] > 0 and row["bytes"] >= 2 * 64 * 16 * 4 for row in table)
    assert model.training and not runner.cache
    assert repr(table).count("(differs)") == 1 and "<b>" not in table._repr_html_()
    assert len(ElementTree.fromstring(table.to_svg()).findall(".//{*}rect")) == 1 + 3 * 3


def test_with_gradients_the_backward_counts():
    model, x = Net(), torch.randn(256, 8)
    lost = {"lost": [tq.ReplacePattern(F.silu, lambda x: F.silu(x).detach())]}
    forward, both = (
        tq.compare(model, tq.Example(x, contexts=contexts), lost).to_records()
        for contexts in (["no_grad"], [])
    )
    assert forward[1]["error"] == 0 and both[1]["error"] > 0.1
    assert both[0]["bytes"] > forward[0]["bytes"]


@pytest.mark.parametrize(
    ("example", "stacks", "told"),
    [
        (torch.ones(2, 8), {"none": []}, "tq.Example"),
        (tq.Example(torch.ones(2, 8)), [tq.ShareRepeats()], "dict of names"),
        (tq.Example(torch.ones(2, 8)), {"eager": []}, "another name"),
        (tq.Example(torch.ones(2, 8)), {"odd": ["no-such-pass"]}, "row 'odd'"),
    ],
)
def test_bad_input_says_what_to_give(example, stacks, told):
    with pytest.raises(tq.QuiltError, match=told):
        tq.compare(Net(), example, stacks)
