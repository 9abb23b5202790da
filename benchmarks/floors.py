"""Steps that do only a part of a workload's work, and so show the least that it can take."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import Workload


class _Products(TorchDispatchMode):
    """Collects the matrix products and convolutions that eager runs, with their arguments."""

    NAMES = ("mm", "addmm", "bmm", "baddbmm", "convolution")

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []
        self.attention_operations = 0
        self.model = workload.own_model()
        with self:
            workload.step(self.model)()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := op.overloadpacket.__name__) in self.NAMES:
            self.calls.append((getattr(torch, name), args, kwargs or {}))
        elif name == "_scaled_dot_product_flash_attention_for_cpu":
            is_causal = len(args) > 4 and args[4]
            self.attention_operations += (
                (2 if is_causal else 4) * args[0].numel() * args[1].shape[2]
            )
        return op(*args, **(kwargs or {}))


def products(workload: Workload) -> Callable[[], None]:
    """Eager's products alone, with torch's kernels."""
    calls = _Products(workload).calls

    @torch.no_grad()
    def multiply() -> None:
        for function, args, kwargs in calls:
            function(*args, **kwargs)

    return multiply


def bandwidth(workload: Workload) -> Callable[[], None]:
    """One reading of each weight for each product that uses it."""
    found, read_all = _Products(workload), _native().read_all
    weights = {weight.data_ptr(): weight for weight in found.model.parameters()}
    given = (arg for _, args, _ in found.calls for arg in args if torch.is_tensor(arg))
    used = [weights[arg.data_ptr()] for arg in given if arg.data_ptr() in weights]
    matrices = [weight for weight in used if weight.ndim > 1]

    def read() -> None:
        for weight in matrices:
            read_all(ctypes.c_void_p(weight.data_ptr()), ctypes.c_int64(weight.nbytes))

    return read


def arithmetic(workload: Workload) -> Callable[[], None]:
    """As many operations as the products and attention have, at the peak rate for their dtype."""
    found = _Products(workload)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for function, args, kwargs in found.calls:
            function(*args, **kwargs)
    in_bfloat16 = next(workload.model.parameters()).dtype is torch.bfloat16
    operations = ctypes.c_int64(counter.get_total_flops() + found.attention_operations)
    return functools.partial(_native().compute, operations, in_bfloat16)


@functools.cache
def _native() -> ctypes.CDLL:
    compiler, source = shlex.split(os.environ.get("CC", "cc")), Path(__file__).with_suffix(".c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*compiler, *flags, source, "-o", built := f"{folder}/floors.so"], check=True
        )
        return ctypes.CDLL(built)
