"""Perplexity and size of a trained model with rounded weights: python -m benchmarks.perplexity.

The text is Python's language reference, as ``help()`` shows it, so it differs a little between
releases of Python. Compare the rows of one run.
"""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F

import torchquilt as tq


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
    print("| weights | perplexity | change | MiB saved to a file |\n| --- | --- | --- | --- |")
    print(f"| {str(model.dtype).removeprefix('torch.')} | {exact:.2f} | | {size / 2**20:.0f} |")
    for bits in args.bits:
        quantize = tq.QuantizeWeights(bits=bits, group_size=args.group_size)
        fast = tq.compile(model, [quantize, tq.ShareRepeats(), tq.Inductor()])
        with tempfile.TemporaryDirectory() as folder:
            perplexity(fast, rows[:1])
            fast.save(path := Path(folder, "small.quilt"), derived_only=True)
            found, size = perplexity(tq.load(path), rows), path.stat().st_size
        print(f"| {bits} bits | {found:.2f} | {found / exact - 1:+.2%} | {size / 2**20:.0f} |")


if __name__ == "__main__":
    main()
