"""Every public name. They are reached as ``torchquilt.<name>``."""

from torchquilt.ahead import Example, aot_compile
from torchquilt.artifact.archive import read_manifest
from torchquilt.artifact.weights import read_weights
from torchquilt.compiled import Compiled, compile
from torchquilt.errors import ArtifactError, GuardError, QuiltError, QuiltWarning, TransformError
from torchquilt.front.bounds import Generate
from torchquilt.loading import load
from torchquilt.measuring.compare import compare
from torchquilt.measuring.profile import profile
from torchquilt.measuring.verify import verify
from torchquilt.planning.plan import plan
from torchquilt.plugins.discovery import register as register_plugin
from torchquilt.plugins.discovery import unregister as unregister_plugin
from torchquilt.plugins.hookspecs import hookimpl
from torchquilt.plugins.registry import installed as installed_plugins
from torchquilt.regions.partition import partition
from torchquilt.regions.port import Port
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region, to_callable
from torchquilt.regions.source import modules_of, source_of
from torchquilt.runners.capture import Capture
from torchquilt.runners.driver import GraphDriver, Recording
from torchquilt.torch_compile import backend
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
from torchquilt.transforms.toolkit.callables import replace_callable, replace_region, wrap_steps
from torchquilt.transforms.toolkit.checkpoint import checkpoint
from torchquilt.transforms.toolkit.derive import derive, is_weight
from torchquilt.transforms.toolkit.find import find_nodes
from torchquilt.transforms.toolkit.function_pass import FxPass, transform
from torchquilt.transforms.toolkit.kernel import Kernel
from torchquilt.transforms.toolkit.matching import PatternTransform
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.purity import is_pure
from torchquilt.transforms.toolkit.regroup import make_region, merge_regions, split_region
from torchquilt.transforms.toolkit.spelling import arguments_of
from torchquilt.transforms.toolkit.transform import Stage, Transform
from torchquilt.version import __version__
from torchquilt.views.report import Report

__all__ = [
    "ArtifactError",
    "Buckets",
    "CUDAGraphRunner",
    "Capture",
    "CastRegions",
    "CheckNaN",
    "Compiled",
    "Example",
    "FoldConstants",
    "Freeze",
    "FxPass",
    "Generate",
    "GraphDriver",
    "GuardError",
    "Inductor",
    "Kernel",
    "MergeLinears",
    "PatternTransform",
    "Pipeline",
    "Port",
    "Program",
    "QuantizeWeights",
    "QuiltError",
    "QuiltWarning",
    "Recompute",
    "Recording",
    "Region",
    "RemoveDeadCode",
    "RemoveDuplicates",
    "ReplacePattern",
    "Report",
    "ShareRepeats",
    "SplitAt",
    "SplitByModule",
    "Stage",
    "TimeRegions",
    "Transform",
    "TransformError",
    "__version__",
    "aot_compile",
    "arguments_of",
    "backend",
    "checkpoint",
    "compare",
    "compile",
    "derive",
    "find_nodes",
    "hookimpl",
    "installed_plugins",
    "is_pure",
    "is_weight",
    "load",
    "make_region",
    "merge_regions",
    "modules_of",
    "partition",
    "plan",
    "profile",
    "read_manifest",
    "read_weights",
    "register_plugin",
    "replace_callable",
    "replace_region",
    "source_of",
    "split_region",
    "to_callable",
    "transform",
    "unregister_plugin",
    "value_of",
    "verify",
    "wrap_steps",
]
