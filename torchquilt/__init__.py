"""Composable graph transforms for PyTorch: cut, compile once, capture and replay."""

from torchquilt.errors import ArtifactError, GuardError, QuiltError, QuiltWarning, TransformError
from torchquilt.front.backend import backend
from torchquilt.front.compiled import Compiled, compile
from torchquilt.regions.port import Port
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.transforms.inductor import Inductor
from torchquilt.transforms.pipeline import Pipeline
from torchquilt.transforms.runner import CUDAGraphRunner
from torchquilt.transforms.share_repeats import ShareRepeats
from torchquilt.transforms.transform import Stage, Transform
from torchquilt.version import __version__

__all__ = [
    "ArtifactError",
    "CUDAGraphRunner",
    "Compiled",
    "GuardError",
    "Inductor",
    "Pipeline",
    "Port",
    "Program",
    "QuiltError",
    "QuiltWarning",
    "Region",
    "ShareRepeats",
    "Stage",
    "Transform",
    "TransformError",
    "__version__",
    "backend",
    "compile",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    for layer in ("transforms", "plugins", "runners", "views", "artifact"):
        module = import_module(f"torchquilt.{layer}.api") if _has_api(layer) else None
        if name in getattr(module, "__all__", ()):
            return getattr(module, name)
    if name == "Buckets":
        return import_module("torchquilt.transforms.buckets").Buckets
    raise AttributeError(name)


def _has_api(layer: str) -> bool:
    from importlib.util import find_spec

    return find_spec(f"torchquilt.{layer}.api") is not None
