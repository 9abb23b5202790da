"""A pass that chooses by module means the same in every stack, and says if it finds nothing."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 8))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    def __init__(self, block=Block, layers=5):
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@tq.transform
def to_relu(program, module):
    for node in tq.find_nodes(program, F.gelu, module=module):
        node.target, node.args, node.kwargs = torch.relu, node.args[:1], {}
    return program


@pytest.mark.parametrize("sharing", [[], ["ShareRepeats"]])
@pytest.mark.parametrize(
    ("module", "nearest"),
    [("layers.*.mpl", "layers.0.mlp"), ("layer.3.mlp", "layers.3.mlp"), ("Blok", "Block")],
)
def test_a_selection_that_finds_nothing_warns_once_with_the_nearest(module, nearest, sharing):
    fast = tq.compile(Model(), [to_relu(module=module), *sharing])
    with pytest.warns(tq.QuiltWarning) as caught, torch.no_grad():
        fast(torch.randn(4, 8)), fast(torch.randn(5, 8))
    assert [str(each.message) for each in caught] == [
        f"to_relu found no gelu in {module!r} in the graphs traced so far. "
        f"The nearest module with gelu is {nearest!r}."
    ]


def test_a_selection_that_one_graph_of_several_has_does_not_warn():
    class Breaking(Model):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return super().forward(x)

    fast = tq.compile(Breaking(layers=1), [to_relu(module="layers.0.mlp")])
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        fast(torch.randn(4, 8))
    assert fast.stats.traces == 2 and not [w for w in caught if w.category is tq.QuiltWarning]
