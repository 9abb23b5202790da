"""Lightning, sentence-transformers and diffusers run a compiled model, and it is replayed."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")
RUNNER = ["CUDAGraphRunner"]


@pytest.fixture
def regression():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            x, y = batch
            loss = nn.functional.mse_loss(self.net(x), y)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            x, y = batch
            self.log("val_loss", nn.functional.mse_loss(self(x), y))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Regression()


def fitted(model, folder):
    import lightning

    torch.manual_seed(1)
    data = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 1))
    batches = torch.utils.data.DataLoader(data, batch_size=4)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=folder, **quiet)
    trainer.fit(model, batches, batches)
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    return dict(trainer.callback_metrics), model.state_dict(), saved


def test_lightning_fits_a_compiled_training_step(regression, tmp_path):
    wanted = fitted(copy.deepcopy(regression), tmp_path / "eager")
    fast = tq.compile(regression, RUNNER, methods=["training_step"])
    assert_close(fitted(fast, tmp_path / "fast"), wanted)
    backward = [region for name, region in fast.regions.items() if ".bwd." in name]
    assert sum(region.callable.replays for region in backward) >= 6
    assert fast.stats.fallbacks == 0


def test_lightning_hears_that_its_training_step_is_not_compiled(regression, tmp_path):
    wanted = fitted(copy.deepcopy(regression), tmp_path / "eager")
    with pytest.warns(tq.QuiltWarning, match=r"methods=\['training_step'\]") as caught:
        assert_close(fitted(tq.compile(regression, RUNNER), tmp_path / "fast"), wanted)
    assert [each.category for each in caught].count(tq.QuiltWarning) == 1


def test_a_sentence_transformer_encodes_through_the_compiled_forward(tmp_path):
    import transformers
    from sentence_transformers import SentenceTransformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "blue", "quilt"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    transformers.BertTokenizer({w: i for i, w in enumerate(words)}).save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True)
    fast = tq.compile(model, RUNNER)
    for colour in ["red", "blue"] * 2:
        sentences = [f"a {colour} quilt", colour]
        assert_close(fast.encode(sentences), model.encode(sentences))
    assert fast.stats.replays >= 2 and fast.stats.fallbacks == 0


def test_a_diffusers_pipeline_runs_a_compiled_unet_and_decoder():
    import diffusers

    sizes = {"block_out_channels": (4,), "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(4, add_attention=False, **sizes, **blocks)
    decoder = diffusers.VQModel(num_vq_embeddings=8, mid_block_add_attention=False, **sizes)
    pipeline = diffusers.LDMPipeline(decoder.eval(), unet.eval(), diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def images():
        generator = torch.Generator().manual_seed(0)
        return pipeline(generator=generator, num_inference_steps=3, output_type="np").images

    wanted = images()
    pipeline.unet = tq.compile(pipeline.unet, RUNNER)
    pipeline.vqvae = tq.compile(pipeline.vqvae, RUNNER, methods=["decode"])
    assert_close([images() for _ in range(3)], [wanted] * 3)
    for fast in (pipeline.unet, pipeline.vqvae):
        assert fast.stats.replays > 0 and fast.stats.fallbacks == 0
