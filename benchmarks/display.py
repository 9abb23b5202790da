"""How long a model with 1,000 regions takes to display, and how large its HTML is.

Run ``python -m benchmarks.display``. Each figure is the first display of a fresh model, which
also works out the fingerprints and source lines that later displays reuse.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import torchquilt as tq
from benchmarks.timing import timed


def chain(regions: int, *, distinct: bool) -> tq.Compiled:
    """A compiled function with this many regions, which repeat or all differ."""

    def function(x: torch.Tensor) -> torch.Tensor:
        for index in range(regions):
            x = torch.add(x, index if distinct else 1)
        return x

    fast = tq.compile(function, [tq.SplitAt(torch.add), tq.CUDAGraphRunner()])
    for _ in range(3):
        fast(torch.ones(4))
    return fast


def llama(layers: int) -> tq.Compiled:
    """A narrow Llama, cut at each layer and each linear map."""
    import transformers as hf

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, vocab_size=128, **sizes))
    passes = [tq.ShareRepeats(), tq.SplitByModule(torch.nn.Linear), tq.CUDAGraphRunner()]
    fast = tq.compile(model, passes)
    with torch.no_grad():
        for _ in range(3):
            fast(torch.randint(0, 128, (1, 8)), use_cache=False)
    return fast


MODELS: dict[str, Callable[[], tq.Compiled]] = {
    "Llama, cut at every linear map": lambda: llama(67),
    "a chain with no two regions alike": lambda: chain(1000, distinct=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="fresh models per row")
    rounds = parser.parse_args().rounds
    print("| model | regions | first display | its CPU time | explain(), after it | HTML |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, build in MODELS.items():
        first, cpu, report = [], [], []
        for _ in range(rounds):
            fast = build()
            start = time.process_time()
            first.append(timed(fast._repr_html_))
            cpu.append(time.process_time() - start)
            report.append(timed(lambda fast=fast: fast.explain()._repr_html_()))
        size = max(len(each._repr_html_().encode()) for each in (fast, fast.explain()))
        times = " | ".join(f"{statistics.median(each):.2f} s" for each in (first, cpu, report))
        print(f"| {name} | {len(fast.regions):,} | {times} | {size / 1000:.0f} kB |")


if __name__ == "__main__":
    main()
