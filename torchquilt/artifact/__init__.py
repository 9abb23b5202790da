"""Compile ahead of time, save and load."""

from torchquilt.artifact.archive import read_manifest, read_report
from torchquilt.artifact.weights import read_weights

__all__ = ["read_manifest", "read_report", "read_weights"]
