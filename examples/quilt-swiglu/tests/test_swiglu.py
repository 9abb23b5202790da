import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from quilt_swiglu import FuseSwiGLU
from quilt_swiglu.kernel import swiglu
from torch import nn

import torchquilt as tq
from torchquilt import testing


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.activation = nn.SiLU()

    def forward(self, x):
        return self.down(self.up(x) * self.activation(self.gate(x)))


def test_the_plugin_is_found_by_its_entry_point():
    (plugin,) = [each for each in tq.installed_plugins() if each.package == "quilt-swiglu"]
    assert plugin.passes == ("FuseSwiGLU", "SplitGatedMLPs")


def test_the_op_is_well_formed():
    inputs = torch.randn(5, 3).t().requires_grad_(), torch.randn(3, 5, requires_grad=True)
    torch.testing.assert_close(swiglu(*inputs), F.silu(inputs[0]) * inputs[1])
    assert set(torch.library.opcheck(swiglu, inputs).values()) == {"SUCCESS"}


def test_the_gate_becomes_one_op():
    text = testing.before_and_after(
        lambda a, b: F.silu(a) * b, (torch.ones(3), torch.ones(3)), [FuseSwiGLU()]
    )
    assert text.after == "g0:\n  %0 = quilt_swiglu::swiglu(a, b)\n  return %0"


def test_each_mlp_is_a_region_with_eagers_outputs_and_gradients():
    model = nn.Sequential(MLP(), nn.LayerNorm(8), MLP())
    passes = ["FuseSwiGLU", "SplitGatedMLPs", "CUDAGraphRunner"]
    fast = testing.assert_matches_eager(model, torch.randn(4, 8), passes)
    forward = [region for name, region in fast.regions.items() if ".fwd." in name]
    assert [len(tq.find_nodes(region, swiglu)) for region in forward] == [1, 0, 1]
    assert fast.stats.replays > 0


def test_other_dtypes_are_left_alone():
    with pytest.warns(tq.QuiltWarning, match="FuseSwiGLU.. never matched"):
        testing.assert_matches_eager(MLP().double(), torch.randn(4, 8).double(), [FuseSwiGLU()])


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(testing.programs(kinds=["arithmetic", "views"]))
def test_random_programs_keep_their_results(program):
    testing.assert_matches_eager(program.function(), program.inputs, [FuseSwiGLU()], calls=2)
