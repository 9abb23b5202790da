"""Compile a model and write the artifact's bytes to standard output. ship_client.py reads them."""

import sys

import torch
from torch import nn

import torchquilt as tq

BATCHES = (1, 8)


class Classifier(nn.Module):
    """The client has no copy of this class. It travels inside the artifact."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.scores = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.scores(nn.functional.gelu(self.hidden(features))).softmax(-1)


def main() -> None:
    examples = [
        tq.Example((torch.randn(batch, 16),), contexts=[torch.no_grad()]) for batch in BATCHES
    ]
    tq.aot_compile(Classifier().eval(), examples).save(sys.stdout.buffer)


if __name__ == "__main__":
    main()
