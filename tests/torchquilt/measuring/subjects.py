"""Small models for the measuring tools."""

import inspect

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        hidden = self.up(x)
        hidden = F.silu(hidden)
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(8, 4)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Restless(nn.Module):
    """Each call draws numbers, and changes a buffer, a weight, an attribute and its argument."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.decay = nn.Parameter(torch.ones(8), requires_grad=False)
        self.last = torch.zeros(())

    def forward(self, x, total):
        y = F.dropout(self.norm(self.linear(x)), 0.5) * self.decay.clone()
        with torch.no_grad():
            self.decay.mul_(0.5)
            total.add_(1)
        self.last = y.detach().sum()
        return y


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"subjects.py:{start + next(i for i, line in enumerate(lines) if text in line)}"
