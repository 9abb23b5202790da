"""The folders of a dump: which run owns each, and which files that run wrote.

Each ``graph_<N>`` holds a ledger. Its first line names the run; each further line gives a file's
hash and path. A later run removes a file only if it is listed there and still has that hash.
"""

import contextlib
import itertools
import os
import re
import tempfile
import uuid
from pathlib import Path

import torch.distributed as dist

from torchquilt.errors import QuiltError
from torchquilt.regions.canonical import digest

_LEDGER, _HEADER = ".written", "torchquilt dump of run "
_IMPORT = uuid.uuid4().hex
_FOLDER = re.compile(r"(graph|rank)_([0-9]+)")


def _this_run() -> str:
    return f"{_HEADER}{_IMPORT}-{os.getpid()}"


class GraphFolder:
    """One ``graph_<N>`` that this run has claimed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_ours(self) -> bool:
        """False once the folder was deleted, or a newer run has replaced the dump."""
        return _owner(self.path) == _this_run()

    def write(self, name: str, content: str | bytes) -> Path:
        """Write a new file. If ``name`` is taken, the file gets a number: ``run.1.py``."""
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        path = wanted = self.path / name
        wanted.parent.mkdir(parents=True, exist_ok=True)
        numbers = itertools.count(1)
        while os.path.lexists(path):
            path = wanted.with_suffix(f".{next(numbers)}{wanted.suffix}")
        with (self.path / _LEDGER).open("a", encoding="utf-8") as ledger:
            ledger.write(f"{digest(data)} {path.relative_to(self.path).as_posix()}\n")
        with path.open("xb") as file:
            file.write(data)
        return path


class DumpFolder:
    """The folder that the user named. Opening it removes what earlier runs left there."""

    def __init__(self, path: str | os.PathLike[str], setting: str) -> None:
        self._prepared: Path | None = None
        try:
            self.root = Path(path).expanduser().absolute()
            with tempfile.TemporaryFile(dir=self._prepare()):
                pass
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            if isinstance(error, FileExistsError):
                cause = "it is a file"
            raise QuiltError(
                f"Cannot write dumps to {str(path)!r}: {cause}. "
                f"Set {setting} to a folder that you can write to, or leave it out."
            ) from error

    def claim(self) -> GraphFolder:
        """The first ``graph_<N>`` that no graph has yet."""
        base, numbers = self._prepare(), itertools.count()
        while True:
            folder = base / f"graph_{next(numbers)}"
            with contextlib.suppress(FileExistsError):
                if not folder.is_symlink():
                    folder.mkdir(parents=True, exist_ok=True)
                    with (folder / _LEDGER).open("x", encoding="utf-8") as ledger:
                        ledger.write(_this_run() + "\n")
                    return GraphFolder(folder)

    def _prepare(self) -> Path:
        """This process's folder. It moves if a process group starts after ``tq.compile``."""
        rank, ranks = _rank()
        base = self.root if rank is None else self.root / f"rank_{rank}"
        base.mkdir(parents=True, exist_ok=True)
        if base != self._prepared:
            _sweep(base)
            if not rank:
                _sweep(self.root)
                for number, folder in _numbered(self.root, "rank"):
                    if number >= ranks and _sweep(folder):
                        _remove_if_empty(folder)
            self._prepared = base
        return base


def _rank() -> tuple[int | None, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else (None, 0)


def _numbered(base: Path, kind: str) -> list[tuple[int, Path]]:
    found = ((_FOLDER.fullmatch(path.name), path) for path in base.iterdir())
    return [
        (int(match[2]), path)
        for match, path in found
        if match and match[1] == kind and path.is_dir() and not path.is_symlink()
    ]


def _owner(folder: Path) -> str | None:
    try:
        with (folder / _LEDGER).open(encoding="utf-8", errors="replace") as ledger:
            first = ledger.readline(200).strip()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    return first if first.startswith(_HEADER) else None


def _sweep(base: Path) -> bool:
    """Remove other runs' graphs from ``base``. Return whether there were any."""
    stale = [
        folder
        for _, folder in _numbered(base, "graph")
        if _owner(folder) not in (None, _this_run())
    ]
    for folder in stale:
        with contextlib.suppress(FileNotFoundError):  # another process is sweeping too
            _empty(folder.resolve())
    return bool(stale)


def _empty(folder: Path) -> None:
    ledger = folder / _LEDGER
    for line in ledger.read_text("utf-8", "replace").splitlines()[1:]:
        written, _, name = line.partition(" ")
        path = folder / name
        if not (path.is_file() and path.resolve() == path and path.is_relative_to(folder)):
            continue
        # An empty file is one whose writer was killed, or ran out of disk.
        if not (data := path.read_bytes()) or digest(data) == written:
            path.unlink()
            for parent in path.relative_to(folder).parents:
                _remove_if_empty(folder / parent)
    ledger.unlink()
    _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
