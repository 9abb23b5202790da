"""Run by a release: python write.py RELEASE FOLDER saves each case, in every way that there is."""

import pickle
import sys
from pathlib import Path

import torch

import torchquilt as tq
from tests.released.subjects import CASES, KERNEL


class InTheScript(torch.nn.Linear):
    """No module has this class, so a file holds it whole."""

    def forward(self, x):
        return self.activation(super().forward(x))


def write_case(case, stem):
    model = case.model()
    fast = tq.compile(model, case.transforms, dynamic=case.dynamic)
    stem.with_suffix(".results").write_bytes(pickle.dumps(case.run(fast)))
    if isinstance(model, torch.nn.Module):
        model.load_state_dict(case.model().state_dict())
    fast.save(stem.with_suffix(".quilt"))
    fast.save(stem.with_suffix(".code"), weights=False)
    stem.with_suffix(".pickle").write_bytes(pickle.dumps(fast))
    torch.save(fast, stem.with_suffix(".pt"))
    stem.with_suffix(".passes").write_bytes(pickle.dumps(fast.pipeline))
    return fast


def write_callables(fast, runner, file):
    callables = [fast.regions["g0.inf.r0"].callable, runner.callables["g0.inf.r0"]]
    inputs = fast.regions["g0.inf.r0"].example_inputs()
    with torch.no_grad():
        results = list(fast.regions["g0.inf.r0"].graph_module(*inputs))
    file.write_bytes(pickle.dumps((callables, inputs, results)))


def main(release, folder):
    assert Path(tq.__file__).is_relative_to(release), tq.__file__
    torch.set_num_threads(1)
    for name, case in CASES.items():
        fast = write_case(case, folder / name)
        if name in ("Inductor", "CUDAGraphRunner"):
            write_callables(fast, case.transforms[-1], folder / f"{name}.callables")
    (folder / "kernel").write_bytes(pickle.dumps(KERNEL))
    model = InTheScript(8, 8).requires_grad_(False)
    model.activation = lambda x: x.relu() + 1
    ahead = tq.aot_compile(model, [torch.randn(4, 8)], [tq.CUDAGraphRunner()])
    ahead.save(folder / "script.quilt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
