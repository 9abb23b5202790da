"""The names that the transforms layer adds to ``torchquilt``."""

from torchquilt.regions.partition import partition
from torchquilt.transforms.find import find_nodes
from torchquilt.transforms.function_pass import FxPass, transform
from torchquilt.transforms.kernel import Kernel
from torchquilt.transforms.matching import PatternTransform
from torchquilt.transforms.propagate import value_of
from torchquilt.transforms.replace_pattern import ReplacePattern
from torchquilt.transforms.split_at import SplitAt
from torchquilt.transforms.split_by_module import SplitByModule

__all__ = [
    "FxPass",
    "Kernel",
    "PatternTransform",
    "ReplacePattern",
    "SplitAt",
    "SplitByModule",
    "find_nodes",
    "partition",
    "transform",
    "value_of",
]
