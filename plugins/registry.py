"""Find plugins, and turn a user's list of passes into a pipeline."""

from collections.abc import Iterable

from torchquilt.regions.scope import Observer
from torchquilt.transforms.inductor import Inductor
from torchquilt.transforms.pipeline import Pipeline
from torchquilt.transforms.runner import CUDAGraphRunner
from torchquilt.transforms.share_repeats import ShareRepeats
from torchquilt.transforms.transform import Transform

Transforms = Iterable[Transform | str] | Transform | None


def pipeline_of(transforms: Transforms) -> Pipeline:
    """The pipeline for what a user passed as ``transforms``."""
    if transforms is None:
        return Pipeline([ShareRepeats(), Inductor(), CUDAGraphRunner()])
    return Pipeline(transforms)  # type: ignore[arg-type]


def observers() -> list[Observer]:
    """The observers that pass a compiled model's events on to plugins."""
    return []
