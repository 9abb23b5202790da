"""The names that the transforms layer adds to ``torchquilt``."""

from torchquilt.regions.partition import partition
from torchquilt.regions.region import to_callable
from torchquilt.regions.source import modules_of, source_of
from torchquilt.transforms.buckets import Buckets
from torchquilt.transforms.callables import replace_callable, replace_region, wrap_steps
from torchquilt.transforms.cast_regions import CastRegions
from torchquilt.transforms.check_nan import CheckNaN
from torchquilt.transforms.find import find_nodes
from torchquilt.transforms.fold_constants import FoldConstants
from torchquilt.transforms.function_pass import FxPass, transform
from torchquilt.transforms.kernel import Kernel
from torchquilt.transforms.matching import PatternTransform
from torchquilt.transforms.merge_linears import MergeLinears
from torchquilt.transforms.propagate import value_of
from torchquilt.transforms.regroup import make_region, merge_regions, split_region
from torchquilt.transforms.remove_dead_code import RemoveDeadCode
from torchquilt.transforms.remove_duplicates import RemoveDuplicates
from torchquilt.transforms.replace_pattern import ReplacePattern
from torchquilt.transforms.split_at import SplitAt
from torchquilt.transforms.split_by_module import SplitByModule
from torchquilt.transforms.time_regions import TimeRegions

__all__ = [
    "Buckets",
    "CastRegions",
    "CheckNaN",
    "FoldConstants",
    "FxPass",
    "Kernel",
    "MergeLinears",
    "PatternTransform",
    "RemoveDeadCode",
    "RemoveDuplicates",
    "ReplacePattern",
    "SplitAt",
    "SplitByModule",
    "TimeRegions",
    "find_nodes",
    "make_region",
    "merge_regions",
    "modules_of",
    "partition",
    "replace_callable",
    "replace_region",
    "source_of",
    "split_region",
    "to_callable",
    "transform",
    "value_of",
    "wrap_steps",
]
