"""The names that this layer exports."""

from torchquilt.runners.capture import Capture
from torchquilt.runners.driver import GraphDriver, Recording

__all__ = ["Capture", "GraphDriver", "Recording"]
