"""The names of this layer that are exported as ``tq.Name``."""

from torchquilt.artifact.ahead import Example, aot_compile
from torchquilt.artifact.archive import read_manifest
from torchquilt.artifact.loading import load
from torchquilt.artifact.weights import read_weights

__all__ = ["Example", "aot_compile", "load", "read_manifest", "read_weights"]
