import pytest
import torch
from torch import nn

import torchquilt as tq
from torchquilt import testing


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def on_onnx(fast):
    return [region for region in fast.regions.values() if region.compiler == "OnnxRuntime"]


def test_the_chosen_modules_run_on_onnx_runtime_and_the_rest_is_replayed():
    model, x = nn.Sequential(Block(), Block(), Block()), torch.randn(2, 4, 8)
    passes = ["ShareRepeats", "OnnxRuntime('*.mlp')", "CUDAGraphRunner"]
    fast = testing.assert_matches_eager(model, x, passes, gradients=False)
    assert [region.modules[-1].path for region in on_onnx(fast)] == [f"{i}.mlp.3" for i in range(3)]
    assert len({region.fingerprint for region in on_onnx(fast)}) == 1 and fast.stats.replays > 0


@torch.no_grad()
def test_a_loaded_model_uses_it_and_follows_its_weights(tmp_path):
    fast, x = tq.compile(Block(), ["OnnxRuntime('mlp')"]), torch.randn(4, 8)
    fast(x)
    fast.save(tmp_path / "block.quilt")
    loaded = tq.load(tmp_path / "block.quilt", model=(other := Block()))
    torch.testing.assert_close(loaded(x), other(x))
    assert len(on_onnx(loaded)) == 1


@pytest.mark.parametrize(("gradients", "reason"), [(True, "no_grad"), (False, "draws")])
def test_what_onnx_cannot_do_is_left_to_torch_with_the_reason(gradients, reason):
    with pytest.warns(tq.QuiltWarning, match=reason):
        fast = testing.assert_matches_eager(
            Block(dropout=0.5), torch.randn(4, 8), ["OnnxRuntime('mlp')"], gradients=gradients
        )
    assert not on_onnx(fast)
