"""The built-in passes and hooks, registered as any plugin's are."""

from collections.abc import Mapping

from torchquilt.plugins.hookspecs import hookimpl
from torchquilt.plugins.huggingface import dynamic_sizes as dynamic_sizes
from torchquilt.transforms.buckets import Buckets
from torchquilt.transforms.cast_regions import CastRegions
from torchquilt.transforms.check_nan import CheckNaN
from torchquilt.transforms.fold_constants import FoldConstants
from torchquilt.transforms.freeze import Freeze
from torchquilt.transforms.inductor import Inductor
from torchquilt.transforms.merge_linears import MergeLinears
from torchquilt.transforms.quantize_weights import QuantizeWeights
from torchquilt.transforms.recompute import Recompute
from torchquilt.transforms.remove_dead_code import RemoveDeadCode
from torchquilt.transforms.remove_duplicates import RemoveDuplicates
from torchquilt.transforms.replace_pattern import ReplacePattern
from torchquilt.transforms.runner import CUDAGraphRunner
from torchquilt.transforms.share_repeats import ShareRepeats
from torchquilt.transforms.split_at import SplitAt
from torchquilt.transforms.split_by_module import SplitByModule
from torchquilt.transforms.time_regions import TimeRegions
from torchquilt.transforms.toolkit.transform import Transform

_PASSES = (
    *(Buckets, ReplacePattern, MergeLinears, Freeze, QuantizeWeights, Recompute),
    *(RemoveDeadCode, RemoveDuplicates, FoldConstants, CastRegions),
    *(ShareRepeats, SplitAt, SplitByModule, Inductor),
    *(CUDAGraphRunner, CheckNaN, TimeRegions),
)


@hookimpl
def register_transforms() -> Mapping[str, type[Transform]]:
    return {each.__name__: each for each in _PASSES}
