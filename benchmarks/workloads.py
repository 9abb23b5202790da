"""The workloads: unedited library models. Some are trained, and the others narrow on a CPU."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

Step = Callable[[], torch.Tensor]


@dataclass
class Workload:
    """A model and one call of it.

    ``kind`` is ``"forward"`` (one call with no gradient), ``"generate"`` or ``"train"``.
    ``blocks`` are the repeated modules, which a user who knows the trick compiles by hand.
    ``keeps_cache`` has all calls of ``generate`` share one static cache. The steps of
    ``generate`` take ``turns``, each of which replaces some of the inputs.
    """

    name: str
    kind: str
    model: torch.nn.Module
    inputs: dict[str, Any]
    blocks: tuple[str, ...]
    notes: list[str] = field(default_factory=list)
    keeps_cache: bool = False
    turns: tuple[dict[str, Any], ...] = ({},)

    @property
    def has_dropout(self) -> bool:
        """Whether a step draws masks."""
        layers = (each for each in self.model.modules() if isinstance(each, torch.nn.Dropout))
        return any(layer.training and layer.p for layer in layers)

    def own_model(self) -> torch.nn.Module:
        """A copy with the same weights, for a contestant that trains or edits it."""
        return copy.deepcopy(self.model)

    def step(self, model: Any) -> Step:
        """One unit of work on ``model``, compiled or not. It returns a tensor to check."""
        if self.kind == "train":
            return self._training_step(model)
        if self.kind == "generate":
            return self._generating_step(model)
        return torch.no_grad()(lambda: model(**self.inputs)[0])

    def _generating_step(self, model: Any) -> Step:
        import transformers as hf

        turns, cache = itertools.cycle(self.turns), None
        if self.keeps_cache:
            length = self.inputs["input_ids"].shape[1] + self.inputs["max_new_tokens"] - 1
            cache = hf.StaticCache(model.config, max_cache_len=length)

        @torch.no_grad()
        def generate() -> torch.Tensor:
            given = self.inputs | next(turns)
            if cache is not None:
                cache.reset()
                given |= {"cache_implementation": None, "past_key_values": cache}
            return model.generate(**given)

        return generate

    def _training_step(self, model: Any) -> Step:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

        def train() -> torch.Tensor:
            loss = model(**self.inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return train


def decode_with(model: Any, one_token: Callable[..., Any]) -> Any:
    """``model``, whose forward now passes the steps of one token to ``one_token``."""
    eager = model.forward

    @functools.wraps(eager)  # generate() reads the signature
    def forward(**kwargs: Any) -> Any:
        return (one_token if kwargs["input_ids"].shape[1] == 1 else eager)(**kwargs)

    model.forward = forward
    return model


def _prompt(tokens: torch.Tensor) -> dict[str, Any]:
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _greedy(tokens: int) -> dict[str, Any]:
    # Without the last, transformers applies torch.compile on a GPU by itself, to eager as well.
    exactly = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    return exactly | {"do_sample": False, "disable_compile": True}


def _trained(kind: Any, name: str, depth: int | None) -> torch.nn.Module:
    layers = {"num_hidden_layers": depth} if depth else {}
    # transformers would otherwise fetch kernels from the hub to replace the model's layers.
    return kind.from_pretrained(name, use_kernels=False, **layers)


def _llama(depth: int, wide: bool) -> torch.nn.Module:
    import transformers as hf

    hidden, mlp, heads, vocabulary = (4096, 11008, 32, 32000) if wide else (128, 344, 4, 1024)
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(
            num_hidden_layers=depth,
            hidden_size=hidden,
            intermediate_size=mlp,
            num_attention_heads=heads,
            vocab_size=vocabulary,
        )
    )


def _llama32(batch: int, depth: int | None, wide: bool) -> Workload:
    inputs = {"input_ids": torch.randint(3, 1024, (batch, 8)), "use_cache": False}
    return Workload("llama32", "forward", _llama(depth or 32, wide), inputs, ("LlamaDecoderLayer",))


def _decode(batch: int, depth: int | None, wide: bool) -> Workload:
    tokens = torch.randint(3, 1024, (batch, 8))
    inputs = _prompt(tokens) | _greedy(64) | {"cache_implementation": "static", "pad_token_id": 0}
    model = _llama(depth or 8, wide)
    return Workload("decode", "generate", model, inputs, ("LlamaDecoderLayer",))


def _prompts(batch: int, depth: int | None, wide: bool, cache: str | None = None) -> Workload:
    turns = tuple(_prompt(torch.randint(3, 1024, (batch, n))) for n in (12, 19, 25))
    inputs = turns[-1] | _greedy(24) | {"cache_implementation": cache, "pad_token_id": 0}
    model = _llama(depth or 24, wide)
    return Workload("prompts", "generate", model, inputs, ("LlamaDecoderLayer",), turns=turns)


def _minilm(batch: int, depth: int | None, wide: bool) -> Workload:
    import transformers as hf

    notes = []
    try:
        model = _trained(hf.AutoModel, MINILM, depth)
    except OSError:
        notes.append(f"{MINILM} could not be loaded; its architecture ran with random weights")
        model = hf.BertModel(
            hf.BertConfig(
                num_hidden_layers=depth or 6,
                hidden_size=384,
                intermediate_size=1536,
                num_attention_heads=12,
            )
        )
    inputs = {"input_ids": torch.randint(1000, 30000, (batch, 16))}
    return Workload("minilm", "forward", model, inputs, ("BertLayer",), notes)


def _train(batch: int, depth: int | None, wide: bool, dropout: float = 0.1) -> Workload:
    import transformers as hf

    hidden, heads, vocabulary = (768, 12, 50257) if wide else (128, 4, 1024)
    config = hf.GPT2Config(
        n_layer=depth or 6,
        n_embd=hidden,
        n_head=heads,
        vocab_size=vocabulary,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout),
    )
    tokens = torch.randint(0, 1024, (4 * batch, 32))
    inputs = {"input_ids": tokens, "labels": tokens.clone(), "use_cache": False}
    return Workload("train", "train", hf.GPT2LMHeadModel(config), inputs, ("GPT2Block",))


def _flux(batch: int, depth: int | None, wide: bool) -> Workload:
    from diffusers import FluxTransformer2DModel

    narrow = {
        "in_channels": 16,
        "attention_head_dim": 16,
        "num_attention_heads": 4,
        "joint_attention_dim": 64,
        "pooled_projection_dim": 32,
        "axes_dims_rope": (4, 6, 6),
    }
    model = FluxTransformer2DModel(
        num_layers=depth or 19, num_single_layers=2 * (depth or 19), **({} if wide else narrow)
    )
    config, side, words = model.config, *((16, 64) if wide else (4, 8))
    grid = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2)
    inputs = {
        "hidden_states": torch.randn(batch, side * side, config.in_channels),
        "encoder_hidden_states": torch.randn(batch, words, config.joint_attention_dim),
        "pooled_projections": torch.randn(batch, config.pooled_projection_dim),
        "timestep": torch.full((batch,), 0.5),
        "img_ids": grid,
        "txt_ids": torch.zeros(words, 3),
        "return_dict": False,
    }
    blocks = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    return Workload("flux", "forward", model, inputs, blocks)


def _resnet(batch: int, depth: int | None, wide: bool) -> Workload:
    import transformers as hf

    config = hf.ResNetConfig(depths=[depth] * 4 if depth else [3, 4, 6, 3], num_labels=1000)
    inputs = {"pixel_values": torch.randn(batch, 3, 224, 224)}
    model = hf.ResNetForImageClassification(config)
    return Workload("resnet", "forward", model, inputs, ("ResNetBottleNeckLayer",))


def _gpt2(batch: int, depth: int | None, wide: bool, cache: str | None = None) -> Workload:
    import transformers as hf

    model = _trained(hf.AutoModelForCausalLM, "openai-community/gpt2", depth)
    turns = tuple(_prompt(torch.randint(1000, 30000, (batch, n))) for n in (12, 19, 25, 33))
    inputs = turns[-1] | _greedy(24) | {"cache_implementation": cache, "pad_token_id": 0}
    # This gives as many tokens. min_new_tokens searches the whole vocabulary for each.
    inputs |= {"min_new_tokens": None, "eos_token_id": None}
    return Workload("gpt2", "generate", model, inputs, ("GPT2Block",), turns=turns)


def _whisper(batch: int, depth: int | None, wide: bool) -> Workload:
    import transformers as hf

    model = _trained(hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", depth)
    sound = torch.randn(batch, model.config.num_mel_bins, 3000) / 2  # 30 s of noise
    inputs = {"input_features": sound, "language": "en", **_greedy(24)}
    blocks = ("WhisperEncoderLayer", "WhisperDecoderLayer")
    return Workload("whisper", "generate", model, inputs, blocks)


def _bert(batch: int, depth: int | None, wide: bool) -> Workload:
    import transformers as hf

    model = _trained(hf.AutoModel, "google-bert/bert-base-uncased", depth)
    inputs = {"input_ids": torch.randint(1000, 30000, (batch, 128))}
    return Workload("bert", "forward", model, inputs, ("BertLayer",))


_BUILDERS = {
    "llama32": _llama32,
    "decode": _decode,
    "prompts": _prompts,
    "prompts-static": functools.partial(_prompts, cache="static"),
    "minilm": _minilm,
    "train": _train,
    "train-no-dropout": functools.partial(_train, dropout=0.0),
    "flux": _flux,
    "resnet": _resnet,
    "gpt2": _gpt2,
    "gpt2-static": functools.partial(_gpt2, cache="static"),
    "whisper": _whisper,
    "bert": _bert,
}
NAMES = tuple(_BUILDERS)
USUAL = tuple(name for name in NAMES if not name.startswith(("train-no-dropout", "prompts")))


def build(
    name: str,
    device: str | torch.device = "cpu",
    *,
    batch: int = 1,
    depth: int | None = None,
    wide: bool | None = None,
    dtype: torch.dtype | None = None,
) -> Workload:
    """The workload ``name``, the same in every process.

    ``batch`` multiplies its batch size and ``depth`` replaces its number of layers. ``wide``
    selects real widths, and is the default on a GPU. ``dtype`` is bfloat16 for those, else float32.
    """
    if name not in _BUILDERS:
        raise ValueError(f"There is no workload {name!r}. Choose from {', '.join(NAMES)}.")
    device = torch.device(device)
    wide = device.type != "cpu" if wide is None else wide
    dtype = dtype or (torch.bfloat16 if wide else torch.float32)
    torch.manual_seed(0)
    with device:
        workload = _BUILDERS[name](batch, depth, wide)
    torch.nn.Module.to(workload.model, device, dtype).train(workload.kind == "train")
    for key, value in workload.inputs.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            workload.inputs[key] = value.to(dtype)
    # On a GPU a cache is kept, or every contestant with graphs would record again in each call.
    keeps_cache = device.type != "cpu" and workload.inputs.get("cache_implementation") == "static"
    return dataclasses.replace(workload, name=name, keeps_cache=keeps_cache)
