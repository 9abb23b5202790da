"""The work of one step, against torch.compile(mode="reduce-overhead").

    python -m benchmarks.gpu_counts
    scripts/simulate-gpu.sh -m benchmarks.gpu_counts --workloads llama32 train

A step is one call of the model: a forward, one decoded token, or a forward and a backward.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch

import torchquilt as tq
from benchmarks import report, workloads
from benchmarks.contestants import OURS, THEIRS
from benchmarks.gpu_work import (
    Step,
    at_real_size,
    device_name,
    fresh_processes,
    host_seconds,
    work_of,
)

#: Layers for each workload. Llama has few, so that a copy per contestant fits and compiles in time.
DEPTHS = {"llama32": 4, "decode": 4, "minilm": 6, "train": 6}
_WARM_UP_CALLS = 5
_CACHE_LENGTH = 512


def _fused_dropout(model: Any) -> Any:
    inductor = tq.Inductor(options={"fallback_random": False})
    return tq.compile(model, [tq.ShareRepeats(), inductor, tq.CUDAGraphRunner()])


COMPILERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    OURS: tq.compile,
    "fused-dropout": _fused_dropout,
    "unshared": lambda model: tq.compile(model, [tq.Inductor(), tq.CUDAGraphRunner()]),
    THEIRS: lambda model: torch.compile(model, mode=THEIRS),
}


def _decoding_step(workload: workloads.Workload, model: Any, fast: Any) -> Step:
    import transformers as hf

    cache, prompt = hf.StaticCache(model.config, _CACHE_LENGTH), workload.inputs["input_ids"]
    with torch.no_grad():
        model(input_ids=prompt, past_key_values=cache)
    token = prompt[:, -1:].clone()
    return torch.no_grad()(lambda: fast(input_ids=token, past_key_values=cache).logits)


def step_of(workload: workloads.Workload, contestant: str) -> Step:
    """One warmed-up call of the model, without the loop or the optimizer that all would share."""
    model = workload.own_model()
    fast, weights = COMPILERS[contestant](model), list(model.parameters())

    def train() -> None:
        fast(**workload.inputs).loss.backward()
        for weight in weights:
            weight.grad = None

    if workload.kind == "generate":
        step = _decoding_step(workload, model, fast)
    else:
        step = train if workload.kind == "train" else workload.step(fast)
    for _ in range(_WARM_UP_CALLS):
        step()
    return step


def measure(name: str, depth: int, contestants: list[str]) -> dict[str, dict[str, float]]:
    """Each contestant's counts on the workload ``name``, and its seconds on the host."""
    with at_real_size():
        workload = workloads.build(name, "cuda", depth=depth)
        steps = {each: step_of(workload, each) for each in contestants}
        seconds = host_seconds(steps)
        return {each: {**work_of(step), "host": seconds[each]} for each, step in steps.items()}


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    """A row for each workload and contestant."""
    header = ["", "", "kernels", "graph launches", "KB copied", "syncs", "host, µs"]
    scales = {"kernels": 1, "graph_launches": 1, "copied_bytes": 1e-3, "syncs": 1, "host": 1e6}
    rows = [
        [workload, name, *(f"{row[key] * scale:,.0f}" for key, scale in scales.items())]
        for workload, found in results.items()
        for name, row in found.items()
    ]
    return report.markdown(header, rows)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=DEPTHS, default=list(DEPTHS))
    parser.add_argument("--contestants", nargs="+", choices=COMPILERS, default=[THEIRS, OURS])
    parser.add_argument("--depth", type=int, help="layers, in place of each workload's own")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. scripts/simulate-gpu.sh simulates one.")
    with fresh_processes() as pool:
        results = {
            name: pool.apply(measure, (name, given.depth or DEPTHS[name], given.contestants))
            for name in given.workloads
        }
    print(f"On {device_name()}, torch {torch.__version__}\n\n{table(results)}")


if __name__ == "__main__":
    main()
