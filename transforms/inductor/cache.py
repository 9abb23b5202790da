"""Compiled regions on disk, shared between processes and between models."""

import contextlib
import functools
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from torchquilt._native.cache import PARTIAL, cache_folder, store
from torchquilt.errors import QuiltError
from torchquilt.regions.canonical import digest
from torchquilt.regions.scope import log

_DEFAULT_MEGABYTES = 1024
_ABANDONED_SECONDS = 3600


@functools.cache
def own_code() -> str:
    """A hash of this package's source: a change to how regions are compiled is a new key."""
    return digest(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    )


class DiskCache:
    """JSON values by text key. It needs no lock: a file appears whole, or not at all.

    A file holds a checksum and the whole key, so damage and a hash collision are both misses.
    Past the size limit, the entries used longest ago go.
    """

    def __init__(self) -> None:
        self.folder = cache_folder() / "regions"
        megabytes = os.environ.get("TORCHQUILT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
        try:
            self.limit = int(float(megabytes) * 2**20)
        except (ValueError, OverflowError):
            raise QuiltError(
                f"TORCHQUILT_CACHE_MB is {megabytes!r}. Set it to a number of megabytes, or to 0 "
                "to turn the cache off."
            ) from None

    def get(self, key: str) -> Any:
        """The value stored under ``key``, or None."""
        if self.limit <= 0:
            return None
        path = self._path(key)
        try:
            checksum, _, body = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(body):
            log.info("%s is damaged, and is compiled again", path)
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            path.touch()
        stored, value = json.loads(body)
        return value if stored == key else None

    def put(self, key: str, value: Any) -> None:
        """Store ``value``. A folder that cannot be written costs time later, and nothing else."""
        body = json.dumps([key, value]).encode()
        if len(body) <= self.limit and store(self._path(key), _checksum(body) + b"\n" + body):
            with contextlib.suppress(OSError):
                self._trim()

    def _path(self, key: str) -> Path:
        return self.folder / f"{digest(key)}.region"

    def _trim(self) -> None:
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process is trimming too
                status = path.stat()
                if path.suffix == ".region":
                    entries.append((status.st_mtime, status.st_size, path))
                elif path.suffix == PARTIAL and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit:
                path.unlink(missing_ok=True)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
