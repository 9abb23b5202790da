"""GPT-2 under the Trainer, on padded batches of varying length: eager's losses, and replays."""

import copy
import itertools

import peft
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from torch.testing import assert_close

import torchquilt as tq
from tests.models import gpt2

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


class Watch(hf.TrainerCallback):
    """After each step: the counters, and the memory that the captures hold."""

    def __init__(self, fast, runner):
        self.fast, self.runner, self.stats, self.held = fast, runner, [], []

    def on_step_end(self, *_, **__):
        self.stats.append(self.fast.stats)
        self.held.append(sum(capture.bytes for capture in self.runner.cache.values()))

    def share_replayed(self, after):
        """Of the later steps, those whose forward and backward were both replays."""
        pairs = zip(self.stats[after - 1 :], self.stats[after:], strict=False)
        replayed = [b.replays - a.replays == 2 and b.fallbacks == a.fallbacks for a, b in pairs]
        return sum(replayed) / len(replayed)


def losses(model, folder, device, steps, longest, checkpointing, callbacks=()):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(4, longest, (2 * steps,), generator=generator)
    data = [{"input_ids": torch.randint(1, 128, (n,), generator=generator)} for n in lengths]
    arguments = hf.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        gradient_checkpointing=checkpointing,
        logging_steps=1,
        save_strategy="no",
        use_cpu=device.type == "cpu",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = hf.Trainer(model, arguments, collate, data, callbacks=list(callbacks))
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    history = [entry for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([[entry["loss"], entry["grad_norm"]] for entry in history])


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


def assert_fine_tunes(model, passes, max_bytes, *settings):
    wanted = losses(copy.deepcopy(model), *settings)
    runner = tq.CUDAGraphRunner(max_bytes=max_bytes)
    fast = tq.compile(model, [tq.Buckets.for_tokens(), *passes, runner])
    watch = Watch(fast, runner)
    assert_close(losses(fast, *settings, [watch]), wanted, rtol=1e-4, atol=1e-5)
    assert watch.share_replayed(after=50) >= 0.9
    assert 0 < max(watch.held) <= max_bytes
    assert fast.stats.traces == 1


def cases():
    """Only the hardest is quick."""
    for name, lora, checkpointing in itertools.product(["cpu", "cuda"], *[[False, True]] * 2):
        marks = [pytest.mark.cuda] * (name == "cuda")
        marks += [] if name == "cpu" and lora and checkpointing else [pytest.mark.slow]
        yield pytest.param(name, lora, checkpointing, marks=marks)


@pytest.mark.parametrize(("kind", "lora", "checkpointing"), list(cases()))
def test_nine_in_ten_steps_replay_with_eagers_losses(kind, lora, checkpointing, tmp_path):
    device = torch.device(kind)
    # A GPU's attention kernel draws its own dropout, by the padded length.
    model, _ = gpt2(3, attn_implementation="eager" if device.type == "cuda" else "sdpa")
    model = with_lora(model) if lora else model
    assert_fine_tunes(model, ["ShareRepeats"], 2**26, tmp_path, device, 70, 40, checkpointing)


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (True, True)])
def test_the_trained_model_does_so_compiled(lora, checkpointing, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", use_kernels=False)
    settings = tmp_path, torch.device("cpu"), 60, 24, checkpointing
    passes = "ShareRepeats", "Inductor"
    assert_fine_tunes(with_lora(model) if lora else model, passes, 2**30, *settings)
