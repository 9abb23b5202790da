"""Loading a saved model: time to the first result, steady state, and peak memory.

python -m benchmarks.load [--depth 32] [--rounds 3] [--megabytes 1024]
python -m benchmarks.load gpt2 [--rounds 3] [--keep FOLDER]
"""

import argparse
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import torchquilt as tq
from benchmarks import timing, workloads

#: Imported before any clock starts, for every contestant.
IMPORTS = (
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._functorch.aot_autograd",
    "torchquilt.loading",
    "transformers.models.gpt2.modeling_gpt2",
)
GPT2, BOUNDS, PROMPT = "openai-community/gpt2", tq.Generate(batch=4, length=512), 12


def first_result(folder: Path, contestant: str, depth: int) -> float:
    """Seconds to the first result. ``torch.compile`` is handed the model, which we must read."""
    workload = workloads.build("llama32", depth=depth)
    start = time.perf_counter()
    if contestant == "tq.load":
        model = tq.load(folder / "llama.quilt")
    else:
        model = torch.compile(workload.model)
    result = workload.step(model)()
    seconds = time.perf_counter() - start
    torch.testing.assert_close(result, workload.step(workload.model)())
    assert contestant != "tq.load" or model.stats.traces == 0
    return seconds


def first_token(folder: Path, contestant: str, prompt: int) -> float:
    """Seconds from the file of the trained GPT-2 to its first token."""
    tokens = torch.randint(1000, 30000, (1, prompt), generator=torch.manual_seed(0))
    request = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 1, "pad_token_id": 0}
    model: Any
    start = time.perf_counter()
    if is_ours := contestant.startswith("tq.load"):
        model = tq.load(folder / "gpt2.quilt", mmap="mmap" in contestant)
    else:
        model = hf.GPT2LMHeadModel.from_pretrained(folder / "gpt2")
    if contestant == "torch.compile":
        model.forward = torch.compile(model.forward)
    result = model.generate(tokens, **request)
    seconds = time.perf_counter() - start
    if is_ours:
        assert torch.equal(result, model.original.generate(tokens, **request))
        assert model.stats.traces == model.stats.fallbacks == 0
    return seconds


def race_to_first_token(folder: Path, rounds: int) -> None:
    """Prepare what ``folder`` lacks, and time each contestant. Files come from the page cache."""
    if not (folder / "gpt2").exists():
        hf.GPT2LMHeadModel.from_pretrained(GPT2).save_pretrained(folder / "gpt2")
    if not (folder / "gpt2.quilt").exists():
        model = hf.GPT2LMHeadModel.from_pretrained(folder / "gpt2")
        tq.aot_compile(model, [BOUNDS]).save(folder / "gpt2.quilt")
    if not (folder / "warm").exists():
        in_fresh_process(first_token, folder, "torch.compile", PROMPT)
        (folder / "warm").touch()
    ours = ("tq.load(mmap=True)", "tq.load")  # from_pretrained maps its file too
    seconds: dict[str, list[float]] = {name: [] for name in (*ours, "eager", "torch.compile")}
    for contestant in [*seconds] * rounds:
        seconds[contestant].append(in_fresh_process(first_token, folder, contestant, PROMPT))
    median = {contestant: statistics.median(times) for contestant, times in seconds.items()}
    for contestant, times in seconds.items():
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"first token, {contestant}: {median[contestant]:.2f} s ({spread})")
    for name in ours:
        sooner, share = median["torch.compile"] / median[name], median[name] / median["eager"]
        print(f"{name}: {sooner:.1f}× sooner than a warm torch.compile, {share:.2f}× eager's time")


def peak_memory(folder: Path, action: str, megabytes: int) -> float:
    """The peak of resident memory over the level before ``action``, in units of the weights."""
    x = torch.randn(1, 512)

    def build(size: int) -> torch.nn.Module:
        """Two layers that hold ``size`` megabytes."""
        width = 256 * size
        sizes = ((512, width), (width, 512))
        return torch.nn.Sequential(*(torch.nn.Linear(*each, bias=False) for each in sizes))

    def save(size: int) -> Callable[[], Any]:
        fast = tq.aot_compile(build(size), [tq.Example(x, contexts="no_grad")])
        return lambda: fast.save(folder / f"{size}.quilt")

    def load(size: int) -> Callable[[], Any]:
        return lambda: torch.no_grad()(tq.load(folder / f"{size}.quilt"))(x)

    prepare = save if action == "save" else load
    prepare(1)()  # so that what is imported on first use is in the baseline
    run = prepare(megabytes)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    run()
    return (_resident("VmHWM") - before) / megabytes


def _resident(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def steady_state(folder: Path, depth: int) -> timing.Ratio:
    """Save the model, and time the loaded one against the one that was saved."""
    workload = workloads.build("llama32", depth=depth)
    fast = tq.compile(workload.model)
    workload.step(fast)()
    fast.save(folder / "llama.quilt")
    steps = {"saved": workload.step(fast), "loaded": workload.step(tq.load(folder / "llama.quilt"))}
    for step in [*steps.values()] * 4:
        step()
    timings = timing.interleave(steps, seconds=3)
    return timing.speedup(timings["loaded"], over=timings["saved"])


def in_fresh_process(measure: Callable[..., float], folder: Path, name: str, size: int) -> float:
    """Run one measurement. Only ``torch.compile`` keeps a cache from one process to the next."""
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "TORCHQUILT_CACHE_DIR": empty}
        if name == "torch.compile":
            environment["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        task = json.dumps([measure.__name__, str(folder), name, size])
        command = [sys.executable, "-m", "benchmarks.load", "--task", task]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", choices=("llama", "gpt2"), default="llama")
    parser.add_argument("--keep", type=Path, help="a folder that keeps gpt2's files between runs")
    parser.add_argument("--depth", type=int, default=32, help="the Llama's layers")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each contestant")
    parser.add_argument("--megabytes", type=int, default=1024, help="weights, for peak memory")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    given = parser.parse_args()
    for module in IMPORTS:
        importlib.import_module(module)
    if given.task:
        measure, folder, name, size = json.loads(given.task)
        print(globals()[measure](Path(folder), name, size))
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if given.model == "gpt2":
            race_to_first_token((given.keep or folder).absolute(), given.rounds)
            return
        print(f"steady state, loaded over saved: {steady_state(folder, given.depth)} as fast")
        in_fresh_process(first_result, folder, "torch.compile", given.depth)  # fills its cache
        seconds: dict[str, list[float]] = {"tq.load": [], "torch.compile": []}
        for contestant in [*seconds] * given.rounds:
            seconds[contestant].append(
                in_fresh_process(first_result, folder, contestant, given.depth)
            )
        ours, theirs = map(statistics.median, seconds.values())
        print(
            f"first result: tq.load {ours:.2f} s, torch.compile with a warm cache {theirs:.2f} s, "
            f"{theirs / ours:.1f}× sooner"
        )
        for action in ("save", "load"):
            peak = in_fresh_process(peak_memory, folder, action, given.megabytes)
            print(f"peak memory to {action} {given.megabytes} MB: {peak:.2f}× the weights")


if __name__ == "__main__":
    main()
