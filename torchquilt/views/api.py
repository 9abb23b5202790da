"""The views' public names."""

from torchquilt.views.plan import plan
from torchquilt.views.report import Report

__all__ = ["Report", "plan"]
