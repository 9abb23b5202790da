"""A compiled model and its eager twin agree through any sequence of things that users do."""

import copy
import functools

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from torch import nn
from torch.testing import assert_close

from tests.runners.twins import Twins
from torchquilt.regions import region
from torchquilt.runners.buffers import outputs
from torchquilt.runners.buffers.inputs import Inputs
from torchquilt.runners.buffers.loans import Ledger
from torchquilt.runners.cuda import memory

pytestmark = pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")


class Net(nn.Module):
    """Weights, running statistics, random draws, and an op that cuts the graph in two."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.norm(self.first(x)).tanh()
        spread = torch.linalg.eigvalsh(hidden.detach().t() @ hidden.detach())
        return self.last(nn.functional.dropout(hidden, 0.3, self.training)) * spread.cos()


class Machine(RuleBasedStateMachine):
    def __init__(self, twins, start, device):
        super().__init__()
        # Tracing is slow, so the examples share one compiled model and start it afresh.
        self.twins, self.device = twins, device
        twins.runner.clear()
        for model in twins.each():
            model.train().load_state_dict(start)
            model.zero_grad()
        self.rows, self.kept, self.pending = 5, [], []
        self.data = torch.Generator().manual_seed(0)
        self.reseed(0)

    def _call(self):
        """Each twin has a random state of its own, which only its own calls advance."""
        x, pair = torch.randn(self.rows, 4, generator=self.data).to(self.device), []
        generator = torch.get_device_module(self.device) if self.device.type != "cpu" else torch
        for i, model in enumerate((self.twins.fast, self.twins.eager)):
            generator.set_rng_state(self.states[i])
            pair.append(model(x))
            self.states[i] = generator.get_rng_state()
        assert_close(*pair, rtol=1e-4, atol=1e-4)
        return pair

    @rule(times=st.integers(1, 4), keep=st.booleans())
    def call(self, times, keep):
        with torch.no_grad():
            for _ in range(times):
                self.kept += [self._call()][:keep]

    @rule(times=st.integers(1, 3))
    def forward_now_and_backward_later(self, times):
        self.pending += [self._call() for _ in range(times)]

    @precondition(lambda self: self.pending)
    @rule(which=st.sampled_from([0, -1]), retain=st.booleans())
    def backward(self, which, retain):
        for out in self.pending[which] if retain else self.pending.pop(which):
            out.square().mean().backward(retain_graph=retain)
        self._compare(lambda model: [parameter.grad for parameter in model.parameters()])

    def _finish(self):
        while self.pending:
            self.backward(0, retain=False)

    def _compare(self, read):
        assert_close(*map(read, self.twins.each()), rtol=1e-4, atol=1e-4)

    @rule()
    def step(self):
        self._finish()
        for model in self.twins.each():
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()

    @rule(to_none=st.booleans(), keep=st.booleans())
    def zero_grad(self, to_none, keep):
        """Between a forward and its backward too. Gradients that are kept must stay as they are."""
        if keep:
            self.kept.append([[p.grad for p in model.parameters()] for model in self.twins.each()])
        for model in self.twins.each():
            model.zero_grad(set_to_none=to_none)

    @rule(times=st.integers(1, 4))
    def train_and_keep_nothing(self, times):
        for _ in range(times):
            self.forward_now_and_backward_later(1)
            self.step()

    @rule(rows=st.sampled_from([5, 6, 7]))
    def new_shape(self, rows):
        self.rows = rows

    @rule(layer=st.sampled_from(["first", "last"]), whole=st.booleans())
    def swap_a_weight(self, layer, whole):
        self._finish()
        weight = (torch.randn(4, 4, generator=self.data) / 2).to(self.device)
        for module in (getattr(model, layer) for model in self.twins.each()):
            if whole:
                module.weight = nn.Parameter(weight.clone())
            else:
                module.weight.data = weight.clone()

    @rule(training=st.booleans())
    def switch(self, training):
        self._finish()
        for model in self.twins.each():
            model.train(training)

    @rule(seed=st.integers(0, 3))
    def reseed(self, seed):
        self.states = [torch.Generator(self.device).manual_seed(seed).get_state()] * 2

    @rule()
    def clear(self):
        self.twins.runner.clear()

    def teardown(self):
        self._finish()
        self._compare(lambda model: model.state_dict())
        for pair in self.kept:
            assert_close(*pair, rtol=1e-4, atol=1e-4)


def explore(twins, device, examples=25):
    start = copy.deepcopy(twins.eager.state_dict())
    limits = settings(
        max_examples=examples,
        stateful_step_count=30,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(lambda: Machine(twins, start, device), settings=limits)


@functools.cache
def shared_twins(device):
    return Twins(Net().to(device), dynamic=True, max_captures=12)


def test_the_twins_always_agree(device):
    twins = shared_twins(device)
    explore(twins, device)
    assert twins.stats.replays > 300


@pytest.mark.cuda
@pytest.mark.parametrize("limits", [{"max_captures": 3}, {"max_bytes": 40 << 20}], ids=str)
def test_the_twins_agree_when_pools_are_borrowed_and_evicted(monkeypatch, limits):
    monkeypatch.setattr(memory, "_WORTH_BORROWING", 0)
    monkeypatch.setattr(region, "_WORTH_FREEING", 0)
    twins = Twins(Net().cuda(), dynamic=True, **limits)
    explore(twins, torch.device("cuda"), examples=10)
    assert twins.stats.replays > 50


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (Inputs, "unmoved", lambda self, args: True),
        (outputs, "_copies", lambda batch: [tensor.detach() for tensor in batch.tensors]),
        (Ledger, "still_out", lambda self, besides=(): set()),
    ],
    ids=["address check", "output copy", "check for saved activations"],
)
def test_the_machine_finds_a_safeguard_missing(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match="not close"):
        explore(shared_twins(torch.device("cpu")), torch.device("cpu"))
