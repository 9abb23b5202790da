"""Compile regions with Inductor."""

from torchquilt.transforms.inductor.code import CompiledRegion
from torchquilt.transforms.inductor.transform import Inductor

__all__ = ["CompiledRegion", "Inductor"]
