"""Images cross the cuts between convolutions with their channels last, and nobody can tell."""

import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return (x + self.conv(x)).relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        made = [x := block(x) for block in self.blocks]
        return (x + made[0]).view(2, -1), made[1], made[1][0]


def shapes(fast):
    """The shape in which each block hands on its image."""
    blocks = [region for region in fast.regions.values() if "block" in region.data]
    return [tuple(block.outputs[-1].shape) for block in blocks]


@torch.no_grad()
def test_an_image_is_turned_unless_it_is_returned():
    model = Net()
    fast = tq.compile(model, [tq.ShareRepeats(Block), tq.Inductor(), tq.CUDAGraphRunner()])
    for _ in range(3):
        x = torch.randn(2, 4, 5, 6)
        results = fast(x)
        assert_close(results, model(x), check_stride=True)
        assert results[1].data_ptr() == results[2].data_ptr()
    assert shapes(fast) == [(2, 5, 6, 4), (2, 4, 5, 6), (2, 5, 6, 4), (2, 5, 6, 4)]
    assert (fast.stats.replays, fast.stats.fallbacks) == (2, 0)


@torch.no_grad()
def test_skipped_regions_keep_their_ports():
    fast = tq.compile(Net(), [tq.ShareRepeats(Block), tq.Inductor(skip="*")])
    fast(torch.randn(2, 4, 5, 6))
    assert shapes(fast) == [(2, 4, 5, 6)] * 4
