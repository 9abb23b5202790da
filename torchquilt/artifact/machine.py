"""What compiled code is tied to: the versions of torch and Python, the system, CPU and GPUs."""

import platform
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torchquilt.transforms.inductor.code import host_features
from torchquilt.transforms.inductor.gpu import gpu_kinds, other_gpus
from torchquilt.version import __version__


def describe_machine() -> dict[str, Any]:
    """The manifest's fields for this process."""
    system = (sys.platform, platform.machine())
    return {
        "torchquilt_version": __version__,
        "torch_version": str(torch.__version__),
        "python_version": platform.python_version(),
        "platform": "-".join(system),
        "cpu_features": sorted(
            each for each in host_features() if each not in system and not each.startswith("torch")
        ),
    }


def describe_needs(
    devices: Collection[torch.device], native: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The manifest's fields for a model on ``devices``, whose machine code is ``native``."""
    fields = {**describe_machine(), "devices": sorted(map(str, devices))}
    if gpus := gpu_kinds(devices):
        fields["gpus"] = gpus
        has_cpp = native and any(region["library"] for region in native["regions"])
        if not has_cpp and all(device.type == "cuda" for device in devices):
            fields["cpu_features"] = []
    return fields


def mismatch(manifest: Mapping[str, Any]) -> str | None:
    """How the machine that saved differs from this one, in a way that matters. Names both."""
    here, found = describe_machine(), []
    for name, field in (("torch", "torch_version"), ("the platform", "platform")):
        if manifest[field] != here[field]:
            found.append(f"{name} {manifest[field]} (here: {here[field]})")
    # Bytecode stays the same within one minor version.
    if manifest["python_version"].split(".")[:2] != here["python_version"].split(".")[:2]:
        found.append(f"Python {manifest['python_version']} (here: {here['python_version']})")
    if lacking := [str(f) for f in manifest["cpu_features"] if f not in here["cpu_features"]]:
        found.append(f"a CPU with {', '.join(lacking)} (here: {', '.join(here['cpu_features'])})")
    found += other_gpus(manifest.get("gpus", {}))
    return f"it was saved with {' and '.join(found)}" if found else None
