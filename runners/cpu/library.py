"""Build, cache and load the driver's native library: the replay loop and its own kernels."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from torchquilt.errors import QuiltWarning
from torchquilt.runners.cpu.kernel import Kernel

_SOURCES = Path(__file__).parent
#: Named instruction sets, never -march=native: the file may be saved and loaded elsewhere.
_INSTRUCTIONS = {
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
    "AVX2": ["-mavx2", "-mfma"],
}


class Library:
    """The loaded library. Calls into it release the GIL."""

    def __init__(self, path: Path) -> None:
        self.contents = path.read_bytes()
        self._code = ctypes.CDLL(str(path))
        self.replay = self.kernel("tq_replay", ()).entry
        self.outruns_blas = bool(self._code.tq_outruns_blas())

    def kernel(self, name: str, argtypes: Sequence[str]) -> Kernel:
        """The function ``name``."""
        address = ctypes.cast(self._code[name], ctypes.c_void_p).value
        return Kernel(address or 0, argtypes, self._code)


#: Code is never unloaded from a process, so each file is built and loaded once.
_loaded: dict[Path, Library] = {}
_builders: dict[Path, threading.Thread] = {}


def prepare() -> None:
    """Start building the library in the background, if the cache lacks it."""
    path = _path()
    if path not in _loaded and path not in _builders and not os.path.exists(path):
        builder = threading.Thread(target=_build, args=(path, _compiler(), _flags()))
        builder.start()
        _builders[path] = builder


def load() -> Library | None:
    """The library, built if the cache lacks it. None where it cannot be built."""
    path = _path()
    if path not in _loaded:
        if builder := _builders.get(path):
            builder.join()
        library = _open(path) or _build(path, _compiler(), _flags())
        if library is None:
            return None
        _loaded[path] = library
    return _loaded[path]


def export_library() -> tuple[str, bytes] | None:
    """The library's file name and contents, to save with a model. None if there is none."""
    library = load()
    return None if library is None else (_name(), library.contents)


def install_library(name: str, contents: bytes) -> bool:
    """Adopt what ``export_library`` gave, so that no compiler is needed. This runs its code.

    Returns False, and changes nothing, if it is for another processor, system or release.
    """
    if name != _name():
        return False
    path = _path()
    if path not in _loaded:
        library = _open(path) or _adopt(path, contents)
        if library is None:
            return False
        _loaded[path] = library
    return True


def _flags() -> tuple[str, ...]:
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), [])
    return ("-O2", "-shared", "-fPIC", "-ffp-contract=fast", "-fno-math-errno", *instructions)


@cache
def _source_digest() -> str:
    sources = (source.read_bytes() for source in sorted(_SOURCES.glob("*.c")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _name() -> str:
    identity = repr((_source_digest(), _flags(), platform.system(), platform.machine()))
    return f"replay-{hashlib.sha256(identity.encode()).hexdigest()[:20]}.so"


def _path() -> Path:
    folder = os.environ.get("TORCHQUILT_CACHE_DIR") or "~/.cache/torchquilt"
    return Path(os.path.expanduser(folder)).absolute() / "cpu" / _name()


def _compiler() -> tuple[str, ...]:
    named = os.environ.get("CXX")
    for command in [shlex.split(named)] if named else [["g++"], ["c++"], ["clang++"], ["cc"]]:
        if command and (found := shutil.which(command[0])):
            return (found, *command[1:])
    return ()


def _open(path: Path) -> Library | None:
    """None for a file that is missing or damaged. Loading a truncated one would crash."""
    try:
        contents = path.read_bytes()
        return Library(path) if _sealed(contents[:-32]) == contents else None
    except OSError:
        return None


def _sealed(code: bytes) -> bytes:
    return code + hashlib.sha256(code).digest()


def _adopt(path: Path, contents: bytes) -> Library | None:
    """Load ``contents``, and keep them at ``path`` unless the cache cannot be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=path.parent)
    except OSError:
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(contents)
        library = _open(draft)
        if library is not None and draft.parent.parent == path.parent:
            draft.replace(path)
    return library


@cache
def _build(path: Path, compiler: tuple[str, ...], flags: tuple[str, ...]) -> Library | None:
    if not compiler:
        return None
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "built.so")
        command = [*compiler, *flags, "-x", "c", str(_SOURCES / "replay.c"), "-o", str(built)]
        for threads in (["-fopenmp"], []):
            done = subprocess.run([*command, *threads, "-lm"], capture_output=True, text=True)
            if done.returncode == 0 and (library := _adopt(path, _sealed(built.read_bytes()))):
                return library
    warnings.warn(
        f"{compiler[0]} could not build the CPU replay library, so replays run from Python, more "
        f"slowly. Set CXX to GCC or Clang. {done.stderr.strip()[-500:]}",
        QuiltWarning,
        stacklevel=1,
    )
    return None
