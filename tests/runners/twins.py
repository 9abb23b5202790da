"""A compiled model beside its eager twin, and a small model to try them on."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq

#: The passes before the runner.
stacks = pytest.mark.parametrize("before", [(), (tq.Inductor(),)], ids=["aten", "inductor"])


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


class Twins:
    """``model`` is compiled as ``fast``; ``eager`` is a copy with weights of its own."""

    def __init__(self, model, before=(), *, runner=None, dynamic=None, **options):
        self.model, self.eager = model, copy.deepcopy(model)
        self.runner = runner or tq.CUDAGraphRunner(**options)
        self.fast = tq.compile(model, [*before, self.runner], dynamic=dynamic)
        self._calls = 0

    @property
    def stats(self):
        return self.fast.stats

    def both(self, *args, **kwargs):
        """The compiled and the eager result, from the same seed."""
        self._calls += 1
        results = []
        for model in (self.fast, self.eager):
            torch.manual_seed(self._calls)
            results.append(model(*args, **kwargs))
        return results

    def agree(self, *args, **kwargs):
        """The compiled result, once it is known to be eager's."""
        got, wanted = self.both(*args, **kwargs)
        assert_close(got, wanted)
        return got

    def each(self):
        return self.model, self.eager

    def assert_same_gradients(self):
        assert_close(gradients(self.model), gradients(self.eager))

    def port(self, name):
        """The first input port of a captured region whose name ends in ``name``."""
        ports = (port for region in self.runner.regions.values() for port in region.inputs)
        return next(port for port in ports if port.name.endswith(name))


def run(twins, calls=3, rows=3, device="cpu"):
    """Call the twins of an ``mlp`` on fresh batches, and return the compiled results."""
    return [twins.agree(torch.randn(rows, 4, device=device)) for _ in range(calls)]


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
