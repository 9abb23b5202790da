"""Where the cache is, and how a file gets into it."""

import contextlib
import logging
import os
import tempfile
from pathlib import Path

from torchquilt._compat import inductor

#: The suffix of a file that is being written, or that a killed process left.
PARTIAL = ".partial"

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Where the cache is. It follows Inductor's, so that emptying that is a cold start here too."""
    inductors = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if chosen := os.environ.get("TORCHQUILT_CACHE_DIR"):
        folder = chosen
    # Inductor writes its default into the environment, and that is nobody's choice.
    elif inductors and os.path.abspath(inductors) != os.path.abspath(inductor.default_cache_dir()):
        folder = os.path.join(inductors, "torchquilt")
    else:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchquilt")
    return Path(os.path.expanduser(folder)).absolute()


def store(path: Path, contents: bytes) -> bool:
    """Write a file of the cache whole, or not at all. False if it cannot be written."""
    partial = None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=path.parent, suffix=PARTIAL)
        with open(handle, "wb") as file:
            file.write(contents)
        os.replace(partial, path)
    except OSError as error:
        log.warning("compiled code was not cached in %s: %s", path.parent, error)
        if partial:
            with contextlib.suppress(OSError):
                os.unlink(partial)
        return False
    return True
