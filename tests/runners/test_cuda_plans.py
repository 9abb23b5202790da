"""Where a CUDA graph is cut, as planned on fake tensors."""

import re
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torchquilt as tq
from torchquilt._compat import capture as private


def test_torch_has_the_private_names():
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert re.search(r"def _cuda_getCurrentRawStream\(device: _int\) -> _int", stubs)
    assert re.search(r"def _cuda_clearCublasWorkspaces\(\) -> None", stubs)
    assert all(getattr(private, name) for name in private.NAMES if name not in private.CUDA_ONLY)


def plan(function, *shapes):
    """The program for fake CUDA tensors of these shapes; None is a 0-d CPU tensor."""
    with FakeTensorMode():
        args = [torch.empty(()) if s is None else torch.empty(s, device="cuda:0") for s in shapes]
        graph = make_fx(function)(*args)
    return tq.Pipeline([tq.CUDAGraphRunner()]).apply(tq.Program("g0.inf", "inf", graph))


def verdicts(program):
    return [region.data["capture"] for region in program.regions.values()]


def test_a_trip_to_the_host_is_cut_out():
    program = plan(lambda x: (x.sin().cpu().cos().to("cuda:0") * 2,), (4,))
    found = verdicts(program)
    assert [v["captured"] for v in found] == [True, False, False, False, True]
    assert "between cpu and cuda:0" in found[1]["reason"] and "on the cpu" in found[2]["reason"]


def test_a_host_scalar_is_keyed_on_and_a_constant_one_cuts_nothing():
    program = plan(lambda x, scale: (x * scale + torch.full((), 2.0).sqrt(),), (4,), None)
    [region] = program.regions.values()
    assert region.data["capture"]["captured"]
    assert [port.static for port in region.inputs] == [False, False]
    assert "each value has a capture" in region.inputs[1].reason


def test_an_op_that_would_copy_a_host_scalar_to_the_device_runs_plain():
    program = plan(lambda x, other: (torch.where(x > 0, x, other).sin(),), (4,), None)
    assert [verdict["captured"] for verdict in verdicts(program)] == [True, False, True]
