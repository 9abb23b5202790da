"""Build a small native library once, keep it in the cache, and pass it around as bytes."""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from torchquilt._native.cache import cache_folder, store
from torchquilt._native.loading import load_bytes

Loaded = TypeVar("Loaded")


class Native(Generic[Loaded]):
    """A library that is never required: where it cannot be had, its user runs Python instead.

    Args:
        source: the file to compile. Its neighbours with the same suffix may be included by it.
        identity: whatever else a built file is valid for.
        attempts: the compiler's arguments, with ``{}`` for the source. The first to work wins.
        open: loads a built file. It raises ``OSError`` for one that cannot be used.
        failed: is told the compiler and its message, once, if no attempt works.
    """

    def __init__(
        self,
        source: Path,
        identity: Callable[[], object],
        attempts: Callable[[], Sequence[Sequence[str]]],
        open: Callable[[Path], Loaded],
        failed: Callable[[str, str], None],
    ) -> None:
        self._source, self._identity, self._attempts = source, identity, attempts
        self._open, self._failed = open, failed
        #: Code is never unloaded from a process, so it is loaded once, wherever the cache moves.
        self._loaded: tuple[Loaded, bytes] | None = None
        self._tried: set[tuple[str, ...]] = set()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def prepare(self) -> None:
        """Start building in the background, if the cache lacks the library."""
        if self._loaded or self._lock.locked() or os.path.exists(path := self._path()):
            return
        if (compiler := _compiler()) and compiler not in self._tried:
            threading.Thread(target=self._obtain, args=(path, compiler)).start()

    def load(self) -> Loaded | None:
        """The library, built if the cache lacks it. None where it cannot be built."""
        if self._loaded is None:
            self._obtain(self._path(), _compiler())
        return self._loaded[0] if self._loaded else None

    def export(self) -> tuple[str, bytes] | None:
        """The library's file name and contents, to save with a model. None if there is none."""
        self.load()
        return (self._name, self._loaded[1]) if self._loaded else None

    def install(self, name: str, contents: bytes) -> bool:
        """Adopt what ``export`` gave, so that no compiler is needed. This runs its code.

        Returns False, and changes nothing, if it is for another processor, system or release.
        """
        if name != self._name or not _is_whole(contents):
            return False
        with self._lock, contextlib.suppress(OSError):
            if not self._loaded and not self._read(path := self._path()):
                self._loaded = load_bytes(contents, self._open), contents
                store(path, contents)
        return self._loaded is not None

    @cached_property
    def _name(self) -> str:
        files = sorted(self._source.parent.glob(f"*{self._source.suffix}"))
        identity = repr((self._identity(), platform.system(), platform.machine())).encode()
        digest = hashlib.sha256(b"".join([identity, *(file.read_bytes() for file in files)]))
        return f"{self._source.stem}-{digest.hexdigest()[:20]}.so"

    def _path(self) -> Path:
        return cache_folder() / "cpu" / self._name

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def _obtain(self, path: Path, compiler: tuple[str, ...]) -> None:
        with self._lock:
            if self._loaded or self._read(path) or not compiler or compiler in self._tried:
                return
            try:
                self._loaded = self._build(compiler)
            except OSError as error:
                self._tried.add(compiler)
                self._failed(compiler[0], str(error))
            else:
                store(path, self._loaded[1])

    def _build(self, compiler: tuple[str, ...]) -> tuple[Loaded, bytes]:
        """Build and load the library, or raise ``OSError`` with the end of what went wrong."""
        with tempfile.TemporaryDirectory(prefix="torchquilt-") as folder:
            built = Path(folder, "built.so")
            for attempt in self._attempts():
                given = [str(self._source) if each == "{}" else each for each in attempt]
                command = [*compiler, "-shared", "-fPIC", "-o", str(built), *given]
                done = subprocess.run(command, capture_output=True, errors="replace")
                message = done.stderr.strip()
                if done.returncode == 0:
                    try:
                        return self._open_built(built)
                    except OSError as error:
                        message = str(error)
        raise OSError(message[-500:])

    def _open_built(self, file: Path) -> tuple[Loaded, bytes]:
        """Where it lies, if possible, so that nothing more must be written."""
        contents = _sealed(file.read_bytes())
        try:
            return self._open(file), contents
        except OSError:
            return load_bytes(contents, self._open), contents

    def _read(self, file: Path) -> bool:
        """Load ``file``, unless it is missing or damaged. Loading a truncated one would crash."""
        with contextlib.suppress(OSError):
            if _is_whole(contents := file.read_bytes()):
                self._loaded = self._open(file), contents
        return self._loaded is not None


def _compiler() -> tuple[str, ...]:
    named = os.environ.get("CXX")
    for command in [shlex.split(named)] if named else [["g++"], ["c++"], ["clang++"], ["cc"]]:
        if command and (found := shutil.which(command[0])):
            return (found, *command[1:])
    return ()


def _sealed(code: bytes) -> bytes:
    return code + hashlib.sha256(code).digest()


def _is_whole(contents: bytes) -> bool:
    return _sealed(contents[:-32]) == contents
