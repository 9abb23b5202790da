"""Small, unedited library models of many kinds, each with a maker of fresh inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Inputs = Callable[[], dict[str, Any]]


class Case(NamedTuple):
    family: str
    build: Callable[[], torch.nn.Module]
    inputs: Inputs


def ids(length: int = 8) -> torch.Tensor:
    return torch.randint(3, 100, (2, length))


def text() -> dict[str, Any]:
    return {"input_ids": ids()}


def masked() -> dict[str, Any]:
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[1, int(torch.randint(4, 8, ())) :] = 0
    return {"input_ids": ids(), "attention_mask": mask}


def causal() -> dict[str, Any]:
    return {"input_ids": ids(), "use_cache": False}


def paired() -> dict[str, Any]:
    return {**causal(), "decoder_input_ids": ids(5)}


def image(name: str = "pixel_values", size: int = 32) -> Inputs:
    return lambda: {name: torch.randn(2, 3, size, size)}


def sound() -> dict[str, Any]:
    return {"input_values": torch.randn(2, 400)}


def hf(cls: str, *shared: dict[str, Any], **own: Any) -> Callable[[], torch.nn.Module]:
    def build() -> torch.nn.Module:
        import transformers

        model = getattr(transformers, cls)
        return model(model.config_class(**{k: v for d in (*shared, own) for k, v in d.items()}))

    return build


def diffusion(cls: str, **config: Any) -> Callable[[], torch.nn.Module]:
    def build() -> torch.nn.Module:
        import diffusers

        return getattr(diffusers, cls)(**config)

    return build


def timm_model(name: str, **config: Any) -> Callable[[], torch.nn.Module]:
    def build() -> torch.nn.Module:
        import timm

        return timm.create_model(name, num_classes=10, **config)

    return build


def lora(base: Callable[[], torch.nn.Module], *targets: str) -> Callable[[], torch.nn.Module]:
    def build() -> torch.nn.Module:
        import peft

        config = peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False)
        return peft.get_peft_model(base(), config)

    return build


TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BODY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
}
TEXT = TOKENS | BODY
LLM = TEXT | {"num_key_value_heads": 2}
GPT = TOKENS | {"n_embd": 32, "n_head": 4, "n_layer": 3}
T5 = {"vocab_size": 100, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4, "num_layers": 3}
SEQ2SEQ = TOKENS | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 3, "attention_heads": 4, "ffn_dim": 48}.items()
}
SEQ2SEQ |= {"d_model": 32, "decoder_start_token_id": 1}
VIT = BODY | {"image_size": 32, "patch_size": 8}
SPEECH = BODY | {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
}
UNET = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
SSM = TOKENS | {"hidden_size": 32, "num_hidden_layers": 3}
LLAMA = hf("LlamaForCausalLM", LLM)
BERT = hf("BertModel", TEXT)


def noisy(name: str, channels: int) -> dict[str, Any]:
    return {name: torch.randn(2, channels, 8, 8), "timestep": torch.randint(1, 50, (2,))}


def flux_inputs() -> dict[str, Any]:
    return {
        "hidden_states": torch.randn(1, 16, 4),
        "encoder_hidden_states": torch.randn(1, 8, 16),
        "pooled_projections": torch.randn(1, 16),
        "timestep": torch.rand(1),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(8, 3),
    }


# fmt: off
CASES = {
    "BERT": Case("encoder", BERT, masked),
    "RoBERTa": Case("encoder", hf("RobertaModel", TEXT), masked),
    "ALBERT": Case("encoder", hf("AlbertModel", TEXT, embedding_size=16), masked),
    "DistilBERT": Case("encoder", hf("DistilBertModel", TOKENS, dim=32, hidden_dim=48, n_heads=4, n_layers=3), masked),
    "ELECTRA": Case("encoder", hf("ElectraModel", TEXT, embedding_size=16), masked),
    "DeBERTa-v2": Case("encoder", hf("DebertaV2Model", TEXT), masked),
    "MPNet": Case("encoder", hf("MPNetModel", TEXT), masked),
    "CLIP text": Case("encoder", hf("CLIPTextModel", TEXT), text),
    "GPT-2": Case("decoder", hf("GPT2LMHeadModel", GPT), lambda: {"labels": ids(), **causal()}),
    "Llama": Case("decoder", LLAMA, causal),
    "Llama with a cache": Case("decoder", LLAMA, masked),
    "Mistral": Case("decoder", hf("MistralForCausalLM", LLM, sliding_window=4), causal),
    "Qwen3": Case("decoder", hf("Qwen3ForCausalLM", LLM, head_dim=8), causal),
    "Gemma 2": Case("decoder", hf("Gemma2ForCausalLM", LLM, head_dim=8, sliding_window=4), causal),
    "Phi-3": Case("decoder", hf("Phi3ForCausalLM", LLM), causal),
    "GPT-NeoX": Case("decoder", hf("GPTNeoXForCausalLM", TEXT), causal),
    "OPT": Case("decoder", hf("OPTForCausalLM", TEXT, ffn_dim=48, word_embed_proj_dim=32), causal),
    "BLOOM": Case("decoder", hf("BloomForCausalLM", TOKENS, hidden_size=32, n_head=4, n_layer=3), causal),
    "T5": Case("encoder-decoder", hf("T5ForConditionalGeneration", T5), paired),
    "BART": Case("encoder-decoder", hf("BartForConditionalGeneration", SEQ2SEQ), paired),
    "Marian": Case("encoder-decoder", hf("MarianMTModel", SEQ2SEQ), paired),
    "Mixtral": Case("mixture of experts", hf("MixtralForCausalLM", LLM, num_local_experts=4), causal),
    "Qwen3-MoE": Case("mixture of experts", hf("Qwen3MoeForCausalLM", LLM, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16), causal),
    "Mamba": Case("state-space", hf("MambaForCausalLM", SSM, state_size=4), causal),
    "Mamba-2": Case("state-space", hf("Mamba2ForCausalLM", SSM, state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=4), causal),
    "RWKV": Case("recurrent", hf("RwkvForCausalLM", SSM, rescale_every=0), lambda: {"input_ids": ids(3), "use_cache": False}),
    "RecurrentGemma": Case("recurrent", hf("RecurrentGemmaForCausalLM", LLM, lru_width=32), causal),
    "ResNet": Case("vision", hf("ResNetModel", embedding_size=8, hidden_sizes=[16, 32], depths=[3, 1]), image()),
    "ViT": Case("vision", hf("ViTModel", VIT), image()),
    "DINOv2": Case("vision", hf("Dinov2Model", VIT), image()),
    "Swin": Case("vision", hf("SwinModel", image_size=32, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4), image()),
    "ConvNeXt": Case("vision", hf("ConvNextModel", num_stages=2, hidden_sizes=[8, 16], depths=[3, 1]), image()),
    "timm EfficientNet": Case("vision", timm_model("test_efficientnet"), image("x", 64)),
    "timm MLP-Mixer": Case("vision", timm_model("mixer_s32_224", img_size=64, in_chans=3), image("x", 64)),
    "Whisper": Case("audio", hf("WhisperModel", SEQ2SEQ, num_mel_bins=8, max_source_positions=10), lambda: {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": ids(5), "use_cache": False}),
    "Wav2Vec2": Case("audio", hf("Wav2Vec2Model", SPEECH), sound),
    "AST": Case("audio", hf("ASTModel", BODY, num_mel_bins=32, max_length=32), lambda: {"input_values": torch.randn(2, 32, 32)}),
    "UNet": Case("diffusion", diffusion("UNet2DModel", **UNET, down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D")), lambda: noisy("sample", 3)),
    "AutoencoderKL": Case("diffusion", diffusion("AutoencoderKL", block_out_channels=(16,), norm_num_groups=8), image("sample", 8)),
    "DiT": Case("diffusion", diffusion("DiTTransformer2DModel", num_attention_heads=2, attention_head_dim=8, num_layers=3, sample_size=8, num_embeds_ada_norm=10), lambda: {**noisy("hidden_states", 4), "class_labels": torch.randint(0, 10, (2,))}),
    "Flux": Case("diffusion", diffusion("FluxTransformer2DModel", in_channels=4, num_layers=3, num_single_layers=3, attention_head_dim=16, num_attention_heads=2, joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(4, 6, 6)), flux_inputs),
    "Llama with LoRA": Case("LoRA", lora(LLAMA, "q_proj", "v_proj"), causal),
    "BERT with LoRA": Case("LoRA", lora(BERT, "query", "value"), masked),
}
# fmt: on
