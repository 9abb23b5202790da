"""The observers that write dumps and show progress."""

import os

from torchquilt.regions.scope import Observer
from torchquilt.views.progress import Log, Progress

DumpDir = str | os.PathLike[str] | None
DUMP_VARIABLE = "TORCHQUILT_DUMP_DIR"


def observers(dump_dir: DumpDir) -> list[Observer]:
    """The observers for one compiled model. Raises if dumps are asked for and cannot be written."""
    found = [Log(), Progress()]
    setting = "dump_dir"
    if dump_dir is None:
        dump_dir, setting = os.environ.get(DUMP_VARIABLE), DUMP_VARIABLE
    if dump_dir not in (None, ""):
        from torchquilt.views.dump_folder import DumpFolder
        from torchquilt.views.dumps import Dumper

        found.append(Dumper(DumpFolder(dump_dir, setting)))
    return found
