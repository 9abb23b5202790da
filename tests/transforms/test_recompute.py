"""`Recompute` saves less, and changes no gradient and no random number."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchquilt as tq
from benchmarks import workloads
from torchquilt import testing

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(8), nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        wide = F.dropout(F.gelu(self.up(self.norm(x))), 0.3)
        return x + self.down(wide * torch.rand_like(x[:, :1]))


def saved_bytes(fast):
    inputs = (port for name, r in fast.regions.items() if ".bwd." in name for port in r.inputs)
    return sum({port.wire: port.bytes for port in inputs if port.origin == "saved"}.values())


def kept_by_autograd(model, inputs):
    """The bytes of the activations that one forward leaves for its backward."""
    sizes, weights = {}, {each.untyped_storage().data_ptr() for each in model.parameters()}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        torch.manual_seed(0)
        loss = model(**inputs).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return sum(size for at, size in sizes.items() if at not in weights), gradients


@pytest.mark.parametrize("sharing", [[], ["ShareRepeats"]])
def test_a_module_saves_only_its_input_and_its_draws(sharing, device):
    model = nn.Sequential(Block(), Block(), Block()).to(device)
    x = torch.randn(64, 8, device=device)
    fast = testing.assert_matches_eager(model, x, [tq.Recompute(), *sharing, "CUDAGraphRunner"])
    each = x.nbytes + 64 * 64 + 64 * 4
    assert 3 * each <= saved_bytes(fast) < 3 * each + 64 * 64
    assert fast.stats.replays > 0 and fast.stats.fallbacks == 0


@pytest.mark.parametrize("choice", [F.gelu, "gelu", torch.ops.aten.gelu])
def test_an_op_is_computed_again_in_the_backward(choice):
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
    recompute = pickle.loads(pickle.dumps(tq.Recompute(choice)))
    fast = testing.assert_matches_eager(model, torch.randn(16, 8), [recompute], calls=1)
    assert len(tq.find_nodes(fast.regions["g0.bwd.r0"], torch.ops.aten.gelu.default)) == 1


def test_a_compiled_step_gets_a_backward_of_its_own_to_recompute_in():
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
    step = tq.compile(lambda x: model(x).sum().backward(), [tq.Recompute(F.gelu)])
    step(torch.randn(4, 8))
    assert tq.find_nodes(step.regions["g0.bwd.r0"], torch.ops.aten.gelu.default)


def test_it_halves_what_gpt2_saves():
    train = workloads.build("train", depth=3)
    found = [
        kept_by_autograd(tq.compile(train.model, [*first, "ShareRepeats"]), train.inputs)
        for first in ([], [tq.Recompute("GPT2Block")])
    ]
    eager = kept_by_autograd(train.model, train.inputs)
    assert found[1][0] <= min(found[0][0], eager[0]) / 2
    torch.testing.assert_close(found[1][1], eager[1])


def test_a_choice_that_finds_nothing_warns_once_with_the_nearest():
    with pytest.warns(tq.QuiltWarning, match="nearest module is '0.norm'") as caught:
        tq.compile(nn.Sequential(Block()), [tq.Recompute("*.nrom")])(torch.randn(4, 8))
    assert len(caught) == 1
    for mistake in (Block(),), (3,):
        with pytest.raises(tq.QuiltError, match="Recompute takes ops"):
            tq.Recompute(*mistake)
