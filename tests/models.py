"""Small, unedited library models, each with a function that makes fresh keyword arguments."""

import torch
import transformers as hf


def _tokens(**more):
    return lambda: {"input_ids": torch.randint(0, 128, (2, 8)), **more}


def llama(layers=3, **config):
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=4,
        vocab_size=128,
        **config,
    )
    return hf.LlamaForCausalLM(config), _tokens(use_cache=False)


def gpt2(layers=3, **config):
    config = hf.GPT2Config(
        n_layer=layers,
        n_embd=32,
        n_head=4,
        vocab_size=128,
        bos_token_id=0,
        eos_token_id=0,
        **config,
    )
    return hf.GPT2LMHeadModel(config), _tokens(use_cache=False)


def bert(layers=3):
    config = hf.BertConfig(
        num_hidden_layers=layers,
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=4,
        vocab_size=128,
    )
    return hf.BertModel(config), _tokens()


def t5(layers=3):
    config = hf.T5Config(
        num_layers=layers, d_model=32, d_ff=48, d_kv=8, num_heads=4, vocab_size=128
    )
    return hf.T5ForConditionalGeneration(config), lambda: {
        **_tokens(use_cache=False)(),
        "decoder_input_ids": torch.randint(0, 128, (2, 5)),
    }


def resnet(layers=3):
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[layers, 1], layer_type="basic"
    )
    return hf.ResNetForImageClassification(config), lambda: {
        "pixel_values": torch.randn(2, 3, 32, 32)
    }


MODELS = {make.__name__: make for make in (bert, gpt2, llama, t5, resnet)}
