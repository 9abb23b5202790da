"""Check an installation: versions, the C++ compiler, GPUs, plugins, and a real replay."""

import platform
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from torchquilt._compat import TESTED_TORCH, inductor
from torchquilt.compiled import compile
from torchquilt.errors import QuiltWarning
from torchquilt.plugins import registry
from torchquilt.transforms.runner import CUDAGraphRunner
from torchquilt.version import __version__
from torchquilt.views.wording import counted, size

_CALLS = 5


@dataclass(frozen=True)
class Check:
    """One line of the answer."""

    name: str
    status: Literal["ok", "note", "failed"]
    detail: str


def checks() -> Iterator[Check]:
    """Each check, as soon as it is done."""
    yield Check("torchquilt", "ok", __version__)
    yield Check("Python", "ok", f"{platform.python_version()} on {platform.platform(terse=True)}")
    yield _torch()
    yield _compiler()
    yield from _gpus()
    yield from _plugins()
    yield _replay("cpu")
    if torch.cuda.is_available():
        yield _replay("cuda")


def _torch() -> Check:
    if ".".join(torch.__version__.split(".")[:2]) in TESTED_TORCH:
        return Check("torch", "ok", str(torch.__version__))
    tested = ", ".join(TESTED_TORCH)
    return Check("torch", "note", f"{torch.__version__}; this release is tested with {tested}")


def _compiler() -> Check:
    names = inductor.config.cpp.cxx
    paths = (name and shutil.which(name) for name in ([names] if isinstance(names, str) else names))
    if path := next(filter(None, paths), None):
        try:
            asked = subprocess.run([path, "--version"], capture_output=True, timeout=30, check=True)
        except (OSError, subprocess.SubprocessError) as error:
            return Check("C++ compiler", "failed", f"{error} Name one that works in CXX.")
        version = asked.stdout.decode(errors="replace").partition("\n")[0]
        return Check("C++ compiler", "ok", f"{path}: {version}")
    way_out = "none, so CPU regions run as ATen ops. Install g++, or name a compiler in CXX."
    return Check("C++ compiler", "note", way_out)


def _gpus() -> Iterator[Check]:
    if not torch.cuda.is_available():
        why = "no device found" if torch.version.cuda else "this build of torch has no CUDA"
        yield Check("GPU", "note", f"none: {why}. tq.plan shows what a model would get on one.")
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield Check("GPU", "ok", f"{gpu.name}, {size(gpu.total_memory)}, CUDA {torch.version.cuda}")


def _plugins() -> Iterator[Check]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuiltWarning)
        plugins = registry.installed()
    yield Check("plugins", "ok", ", ".join(plugin.name for plugin in plugins if not plugin.error))
    for plugin in plugins:
        if plugin.error:
            yield Check("plugins", "failed", f"{plugin}: {plugin.error}. Repair or uninstall it.")


def _replay(device: str) -> Check:
    """Capture a small model, and compare each call's result with eager's once all have run."""
    name = f"replay on {device}"
    try:
        layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4)
        model = torch.nn.Sequential(*layers).to(device)
        fast = compile(model, [CUDAGraphRunner()], dump_dir="")
        with torch.no_grad():
            inputs = torch.randn(_CALLS, 2, 16, device=device).unbind()
            results = [fast(x.clone()) for x in inputs]
            torch.testing.assert_close(results, [model(x) for x in inputs])
    except Exception as error:  # whatever is wrong here is the diagnosis
        return Check(name, "failed", f"{type(error).__name__}: {' '.join(str(error).split())}")
    if not fast.stats.replays:
        why = " ".join(finding["what"] for finding in fast.explain().findings)
        return Check(name, "failed", f"nothing was replayed. {why}")
    replays = counted(fast.stats.replays, "replay")
    return Check(name, "ok", f"{_CALLS} calls equal eager's, with {replays}")
