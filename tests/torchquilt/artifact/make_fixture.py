"""Write the fixture of today's format version. Once released, that file must never change."""

from pathlib import Path

import torch
from torch import nn

import torchquilt as tq
from torchquilt.artifact.archive import FORMAT_VERSION

PATH = Path(__file__).with_name(f"version{FORMAT_VERSION}.quilt")


def model():
    """Weights that come from no generator, so that every torch makes the same ones."""
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()
    net[2].weight = net[0].weight
    for parameter in net.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter) / 16 - 0.25
    return net


if __name__ == "__main__":
    example = tq.Example((torch.ones(2, 4),), contexts=[torch.no_grad()])
    tq.aot_compile(model(), [example]).save(PATH)
