"""The transformers Trainer and Accelerate follow the uncompiled run."""

import copy

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.testing import assert_close

import torchquilt as tq
from tests.models import gpt2


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def trained(model, folder):
    rows = torch.randint(0, 128, (24, 8), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in rows]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=4,
        optim="sgd",
        learning_rate=0.05,
        logging_steps=1,
        save_steps=6,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([*losses, trainer.evaluate()["eval_loss"]]), model.state_dict()


def test_the_trainer_trains_evaluates_and_saves_a_compiled_model(tmp_path):
    model, _ = gpt2(2)
    wanted = trained(copy.deepcopy(model), tmp_path / "eager")
    fast = tq.compile(model, ["CUDAGraphRunner"])
    assert_close(trained(fast, tmp_path / "fast"), wanted)
    assert fast.stats.replays >= 8
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fast/checkpoint-6")
    assert_close(saved.state_dict(), wanted[1])


def test_the_trainer_trains_with_our_torch_compile_backend(tmp_path):
    model, _ = gpt2(2)
    wanted = trained(copy.deepcopy(model), tmp_path / "eager")
    backend = tq.backend(["CUDAGraphRunner"])
    model.compile(backend=backend)
    assert_close(trained(model, tmp_path / "fast"), wanted)
    assert backend.stats.replays >= 8


def test_lora_trains_under_checkpointing_on_batches_of_any_length():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    base = transformers.LlamaForCausalLM(config)
    base.gradient_checkpointing_enable()
    base.enable_input_require_grads()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).train()
    fast = tq.compile(model, ["CUDAGraphRunner"])
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    for length in (3, 4, 5, 5, 5, 5):
        tokens = torch.randint(32, (2 * length,)).view(2, length)
        tokens = tokens.clone() if length == 5 else tokens
        losses = [m(input_ids=tokens, labels=tokens, use_cache=False).loss for m in (fast, model)]
        assert_close(*[(loss, torch.autograd.grad(loss, adapters)) for loss in losses])
    assert fast.stats.replays > 0


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_prepares_and_unwraps_a_compiled_model(precision):
    model, _ = gpt2(2)
    accelerator, results = Accelerator(cpu=True, mixed_precision=precision), []
    fast = tq.compile(model, ["CUDAGraphRunner"])
    for each in (copy.deepcopy(model), fast):
        each, optimizer = accelerator.prepare(each, torch.optim.SGD(each.parameters(), lr=0.05))
        torch.manual_seed(0)
        for _ in range(5):
            tokens = torch.randint(0, 128, (2, 8))
            accelerator.backward(each(input_ids=tokens, labels=tokens, use_cache=False).loss)
            optimizer.step()
            optimizer.zero_grad()
        each = accelerator.unwrap_model(each, keep_fp32_wrapper=False).eval()
        results.append(each(input_ids=tokens, use_cache=False).logits)
    assert_close(*results, **({"rtol": 1.6e-2, "atol": 1e-3} if precision == "bf16" else {}))
    assert fast.stats.replays >= 6
