"""The observers that write dumps and show progress."""

import os

from torchquilt.regions.scope import Observer


def observers(dump_dir: str | os.PathLike[str] | None) -> list[Observer]:
    """The observers for one compiled model."""
    return []
