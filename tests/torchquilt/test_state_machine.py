"""Calls, changes to a model and its classes, copies and files, in any order, all match eager.

``STEPS=100 SEEDS=30 pytest tests/torchquilt/test_state_machine.py`` searches for longer.
"""

import contextlib
import copy
import io
import os
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import torchquilt as tq

STEPS, SEEDS = int(os.environ.get("STEPS", 12)), int(os.environ.get("SEEDS", 3))
WIDTH, SETTING = 4, "TORCHQUILT_TEST_SHIFT"
pytestmark = pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")


class Config:
    def __init__(self):
        self.gain = 1


class Base(nn.Module):
    shift = 0

    def mix(self, x):
        return x + self.shift


class Block(Base):
    def __init__(self, config):
        super().__init__()
        self.fc, self.act, self.config = nn.Linear(WIDTH, WIDTH), nn.Tanh(), config
        self.register_buffer("offset", torch.zeros(WIDTH))

    def forward(self, x):
        return self.mix(self.act(self.fc(x))) * self.config.gain + self.offset + self.training


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = Config()
        self.blocks = nn.ModuleList(Block(self.config) for _ in range(3))

    def forward(self, x, **extras):
        for block in self.blocks:
            x = block(x)
        for weight, extra in enumerate(extras.values()):
            x = x + weight * extra
        return x + int(os.getenv(SETTING, "0"))


def halved(module, args, output):
    return output / 2


#: Ways to lay out a tensor of some number of rows.
LAYOUTS = [
    lambda rows: torch.randn(rows, WIDTH),
    lambda rows: torch.randn(rows * WIDTH).view(rows, WIDTH),
    lambda rows: torch.randn(3, rows, WIDTH)[1],
    lambda rows: torch.randn(WIDTH, rows).t(),
    lambda rows: torch.randn(rows, 2 * WIDTH)[:, ::2],
    lambda rows: torch.randn(WIDTH).expand(rows, WIDTH),
    lambda rows: torch.randn(rows, WIDTH).unsqueeze(0),
    lambda rows: torch.randn(1, rows, WIDTH),
]


class Machine:
    """One compiled model, which is compared with its own original after every step."""

    def __init__(self, seed, patch, stack):
        self.choice, self.patch, self.stack = random.Random(seed).choice, patch, stack
        passes = [tq.ShareRepeats(), tq.CUDAGraphRunner()]
        self.fast = tq.compile(Model(), passes, dynamic=self.choice([None, False, True]))
        self.layout, self.rows, self.keywords, self.grad = LAYOUTS[0], 2, "ab", False
        self.replays = 0

    def check(self):
        model, before = self.fast.original, self.fast.stats.replays
        for _ in range(3):
            x, extras = self.layout(self.rows), {k: torch.randn(WIDTH) for k in self.keywords}
            results = []
            for each in (self.fast, model):
                model.zero_grad()
                with torch.set_grad_enabled(self.grad):
                    output = each(x, **extras)
                if output.requires_grad:
                    output.square().sum().backward()
                results.append((output, [weight.grad for weight in model.parameters()]))
            assert_close(*results, rtol=1e-4, atol=1e-4)
        self.replays += self.fast.stats.replays - before

    def step(self):
        """Make one change, and say which."""
        name, change = self.choice(list(self.choice(self.kinds()).items()))
        change()
        return name

    def kinds(self):
        choice, patch, fast = self.choice, self.patch, self.fast
        block, n = choice(fast.blocks), choice([-2, -1, 2, 3])

        def put(owner, name, value):
            patch.setattr(owner, name, value, raising=False)

        calls = {
            "layout": lambda: vars(self).update(layout=choice(LAYOUTS), rows=choice([1, 2, 3, 5])),
            "view": lambda: vars(self).update(layout=choice(LAYOUTS[:3]), rows=self.rows % 5 + 2),
            "keywords": lambda: vars(self).update(keywords=self.keywords[::-1]),
            "grad mode": lambda: vars(self).update(grad=not self.grad),
        }
        model = {
            "attribute": lambda: vars(fast.config).update(gain=n),
            "mode": lambda: block.train(not block.training),
            "weight": lambda: setattr(block.fc, "bias", nn.Parameter(torch.randn(WIDTH))),
            "shadowed child": lambda: vars(block).update(act=choice([torch.sin, torch.cos])),
            "shadowed buffer": lambda: vars(block).update(offset=torch.randn(WIDTH)),
            "hook": lambda: choice([fast, block]).register_forward_hook(halved),
            "parametrised": lambda: parametrize.register_parametrization(
                block.fc, "weight", nn.Tanh()
            ),
        }
        process = {
            "class attribute": lambda: put(choice([Base, Block]), "shift", n),
            "method": lambda: put(choice([Base, Block]), "mix", choice(METHODS)),
            "property": lambda: put(Config, "gain", property(lambda _: n)),
            "environment": lambda: patch.setenv(SETTING, str(n)),
            "global hook": lambda: self.stack.enter_context(
                nn.modules.module.register_module_forward_hook(halved)
            ),
            "undo": lambda: (patch.undo(), self.stack.close()),
        }
        carried = {
            "deepcopy": lambda: vars(self).update(fast=copy.deepcopy(fast)),
            "file of code": lambda: self.reload(model=fast.original),
            "file": lambda: self.reload(model=None),
        }
        return [calls, model, process, carried]

    def reload(self, model):
        # torch pickles no parametrised module.
        if any(map(parametrize.is_parametrized, self.fast.modules())):
            model = self.fast.original
        self.fast.save(file := io.BytesIO(), weights=model is None)
        self.fast = tq.load(file.getvalue(), model=model, on_miss="compile")


METHODS = [lambda self, x: -x, lambda self, x: x * 2 + self.shift]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_sequence_of_steps_matches_eager(seed, monkeypatch):
    with contextlib.ExitStack() as stack:
        machine, steps = Machine(seed, monkeypatch, stack), []
        try:
            machine.check()
            for _ in range(STEPS):
                steps.append(machine.step())
                machine.check()
        except Exception as error:
            error.add_note(f"after: {', '.join(steps)}")
            raise
    assert machine.replays > 0
