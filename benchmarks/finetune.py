"""Fine-tuning the trained GPT-2 on padded batches of varying length: time and peak memory.

    python -m benchmarks.finetune [--whole] [--checkpointing]

Each contestant has a process of its own. They compile at once, and are then timed in turns, over
one step at each length. The peak is that of the whole process during the timed steps.
"""

import argparse
import contextlib
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import torchquilt as tq
from benchmarks import report, timing
from benchmarks.memory import Peak

OURS, PADDED, THEIRS = "torchquilt", "torchquilt, Buckets", "torch.compile"
#: A capture is made on the second call of its size, so the third is the first that is steady.
_WARM_UPS = 3


def _model(given: argparse.Namespace) -> Any:
    import peft
    import transformers as hf

    layers = {"num_hidden_layers": given.depth} if given.depth else {}
    name = "openai-community/gpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name, use_kernels=False, **layers)
    if given.checkpointing:
        model.gradient_checkpointing_enable()
    if not given.whole:
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    return model.to(given.device).train()


def _batch(rows: int, length: int, device: str) -> dict[str, torch.Tensor]:
    tokens = torch.randint(1000, 30000, (rows, length))
    mask = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    batch = {"input_ids": tokens, "attention_mask": mask.long()}
    batch["labels"] = tokens.masked_fill(~mask, -100)
    return {name: each.to(device) for name, each in batch.items()}


class Run:
    """One contestant's training."""

    def __init__(self, name: str, given: argparse.Namespace) -> None:
        torch.set_num_threads(given.threads)
        torch.manual_seed(0)
        self.model, self.peak = _model(given), Peak(given.device)
        self.batches = [_batch(given.batch, length, given.device) for length in given.lengths]
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-4, fused=True)
        if name == PADDED:
            passes = tq.ShareRepeats(), tq.Inductor(), tq.CUDAGraphRunner()
            self.model = tq.compile(self.model, [tq.Buckets.for_tokens(), *passes])
        elif name != "eager":
            self.model = (tq.compile if name == OURS else torch.compile)(self.model)
            for tensor in self.batches[0].values():  # which spares both a second compile
                torch._dynamo.maybe_mark_dynamic(tensor, 1)

    def steps(self) -> list[float]:
        """The losses of one step at each length."""
        losses = []
        for batch in self.batches:
            loss = self.model(**batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).tolist()

    def warm_up(self, times: int) -> list[float]:
        """The losses of the first steps. The peak is followed from their end."""
        from torch._inductor.async_compile import shutdown_compile_workers

        losses, *_ = [self.steps() for _ in range(times)]
        shutdown_compile_workers()
        self.peak.__enter__()
        return losses

    def megabytes(self) -> float | None:
        """The peak since the warm-up."""
        self.peak.__exit__()
        return self.peak.megabytes


_RUNS: list[Run] = []


def _start(name: str, given: argparse.Namespace) -> list[float]:
    _RUNS.append(Run(name, given))
    return _RUNS[0].warm_up(_WARM_UPS if name in (OURS, PADDED) else 1)


def _call(method: str) -> Any:
    return getattr(_RUNS[0], method)()


def _ask(process: ProcessPoolExecutor, method: str) -> Any:
    return process.submit(_call, method).result()


def _arguments() -> argparse.Namespace:
    names = [OURS, PADDED, THEIRS, "eager"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", action="store_true", help="train every weight, with no LoRA")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--contestants", nargs="+", choices=names, default=names)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--depth", type=int, help="the number of layers")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--lengths", type=int, nargs="+", default=[78, 35, 61])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    return parser.parse_args()


def main() -> None:
    """Print each contestant's step and peak, and their ratios to those of ``torch.compile``."""
    given, spawn = _arguments(), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        runs = {n: stack.enter_context(ProcessPoolExecutor(1, spawn)) for n in given.contestants}
        started = {name: run.submit(_start, name, given) for name, run in runs.items()}
        losses = {name: torch.tensor(each.result()) for name, each in started.items()}
        steps = {name: functools.partial(_ask, run, "steps") for name, run in runs.items()}
        times = timing.interleave(steps, seconds=0, rounds=given.rounds)
        peaks = {name: _ask(run, "megabytes") or float("nan") for name, run in runs.items()}
    base = THEIRS if THEIRS in runs else given.contestants[-1]
    data, rows = {}, []
    for name, each in times.items():
        seconds = each.median / len(given.lengths)
        gap = float((losses[name] - losses["eager"]).abs().max()) if "eager" in losses else None
        data[name] = {"seconds": seconds, "megabytes": peaks[name], "loss_gap": gap}
        faster, share = timing.speedup(each, times[base]), peaks[name] / peaks[base]
        memory = f"{peaks[name]:.0f} ({share:.2f}×)"
        off = "" if gap is None else f"{gap:.1g}"
        rows.append([name, f"{seconds * 1e3:.0f}", str(faster), memory, off])
    header = ["", "step, ms", f"faster than {base} by", "peak, MB", "loss off eager's by"]
    note = "torch.compile draws dropout masks of its own."
    text = f"{report.machine(given.device)}\n\n{report.markdown(header, rows)}\n\n{note}"
    report.save(given.out, "finetune", data, text)
    print(text)


if __name__ == "__main__":
    main()
