"""Perplexity and memory of a model with rounded weights: python -m benchmarks.perplexity.

The text is Python's language reference, as ``help()`` shows it, so it differs a little between
releases of Python. Compare the rows of one run. Each file is loaded by a fresh process, and its
peak is that of loading and of one passage, over what the imports take.
"""

import argparse
import importlib
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F

import torchquilt as tq
from benchmarks.load import IMPORTS
from benchmarks.memory import Peak


def passages(tokenizer: Any, count: int, length: int) -> torch.Tensor:
    """``count`` rows of ``length`` tokens, spread evenly over the text."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).long()]


@torch.no_grad()
def perplexity(model: Any, rows: torch.Tensor) -> float:
    """Of each row's tokens after its first."""
    losses = [
        F.cross_entropy(model(row[None].clone(), use_cache=False).logits[0, :-1].float(), row[1:])
        for row in rows
    ]
    return math.exp(torch.stack(losses).mean())


def when_loaded(path: Path, rows: torch.Tensor) -> tuple[float, float]:
    """The saved model's perplexity, and the MiB that it adds to this process."""
    for module in IMPORTS:
        importlib.import_module(module)
    with Peak(rows.device.type) as before:
        pass
    with Peak(rows.device.type) as peak:
        perplexity(model := tq.load(path), rows[:1])
    return perplexity(model, rows), (peak.megabytes or math.nan) - (before.megabytes or 0)


def main() -> None:
    import transformers as hf

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4], choices=[8, 4])
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=256, help="tokens in a passage")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, use_kernels=False)
    model = model.to(args.device).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    rows = passages(tokenizer, args.passages, args.length).to(args.device)
    exact, size = perplexity(model, rows), sum(each.nbytes for each in model.parameters())
    print(f"{args.model}, {len(rows)} passages of {args.length} tokens\n")
    print("| weights | perplexity | change | file, MiB | peak when loaded, MiB |")
    print("| --- | --- | --- | --- | --- |")
    print(f"| {str(model.dtype).removeprefix('torch.')} | {exact:.2f} | | {size / 2**20:.0f} | |")
    for bits in args.bits:
        quantize = tq.QuantizeWeights(bits=bits, group_size=args.group_size)
        fast = tq.compile(model, [quantize, tq.ShareRepeats(), tq.Inductor()])
        with tempfile.TemporaryDirectory() as folder:
            perplexity(fast, rows[:1])
            fast.save(path := Path(folder, "small.quilt"), derived_only=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found, peak = process.submit(when_loaded, path, rows).result()
            memory = f"{path.stat().st_size / 2**20:.0f} | {peak:.0f}"
        print(f"| {bits} bits | {found:.2f} | {found / exact - 1:+.2%} | {memory} |")


if __name__ == "__main__":
    main()
