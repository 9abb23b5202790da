"""A steady call crosses few enough of our files that a reader can follow it."""

import sys
from pathlib import Path

import pytest
import torch

import torchquilt as tq
from tests.models import gpt2

ROOT = Path(tq.__file__).resolve().parents[1]
OURS = ("torchquilt", "regions", "runners", "transforms", "plugins")
FRONT = ["torchquilt/compiled.py", "torchquilt/front/dispatch.py", "torchquilt/guards/check.py"]
#: Inside a CPU recording, these run each op that has no native launch. A CUDA graph has none.
PYTHON_OPS = {"runners/cpu/python_steps.py", "runners/cpu/trace.py"}


def files_crossed(call):
    """The files of ours in which ``call()`` runs a function, in order."""
    files = {}
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.setdefault(frame.f_code.co_filename)
    )
    try:
        call()
    finally:
        sys.setprofile(None)
    paths = (Path(file).resolve() for file in files if not file.startswith("<"))
    inside = (path.relative_to(ROOT) for path in paths if path.is_relative_to(ROOT))
    return [path.as_posix() for path in inside if path.parts[0] in OURS]


def mlp():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
    return model, lambda fast, x=torch.ones(2, 4): fast(x)  # noqa: B008


def transformer():
    tokens = torch.zeros(2, 8, dtype=torch.long)
    return gpt2(3)[0].eval(), lambda fast: fast(input_ids=tokens, use_cache=False)


@pytest.mark.parametrize(("subject", "ops"), [(mlp, set()), (transformer, PYTHON_OPS)])
@torch.no_grad()
def test_a_steady_call_crosses_at_most_eight_files(subject, ops):
    model, call = subject()
    fast = tq.compile(model, [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    for _ in range(4):
        call(fast)
    replays = fast.stats.replays
    files = files_crossed(lambda: call(fast))
    assert fast.stats.replays == replays + 1
    assert [file for file in files if file.startswith("torchquilt/")] == FRONT
    assert len(set(files) - ops) <= 8, " ".join(files)
