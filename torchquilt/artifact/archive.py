"""The zip file: written whole or not at all, and checked before any of it is used."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import shutil
import struct
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from torchquilt.errors import ArtifactError
from torchquilt.version import __version__

FORMAT, FORMAT_VERSION = "torchquilt", 1
MANIFEST, REPORT, MODEL = "manifest.json", "report.json", "model.pickle"
WEIGHTS, CONSTANTS = "weights.safetensors", "constants.safetensors"

MAX_MEMBERS = 64
MAX_MANIFEST = 16 << 20
MAX_MEMBER = 1 << 30
MAX_WEIGHTS = 4 << 40
#: How many times its stored size a member of over ``MAX_MANIFEST`` bytes may unpack to.
MAX_RATIO = 100
CHUNK = 1 << 20

_FIELDS = {
    **dict.fromkeys(("torchquilt_version", "torch_version", "python_version", "platform"), str),
    **dict.fromkeys(("devices", "cpu_features", "transforms", "signatures"), list),
    **dict.fromkeys(("unstored_guards", "source"), list),
    **dict.fromkeys(("model", "options", "members"), dict),
}
#: What ``zipfile`` raises for a damaged file.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    OverflowError,
    struct.error,
)

Target = str | os.PathLike[str] | IO[bytes]
Source = Target | bytes | bytearray | memoryview


class Writer:
    """Adds members to a new artifact, and keeps their checksums for the manifest."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.members: dict[str, dict[str, Any]] = {}

    def add(self, name: str, pieces: Iterable[Any]) -> None:
        """Write a member from its ``pieces``, which are bytes or views of memory."""
        info, checksum, size = zipfile.ZipInfo(name), hashlib.sha256(), 0
        info.external_attr = 0o644 << 16
        with self._archive.open(info, "w", force_zip64=name in (WEIGHTS, CONSTANTS)) as member:
            for piece in pieces:
                checksum.update(piece)
                size += member.write(piece)
                if size > _limit(name):
                    raise ArtifactError(f"{name} would be over its limit of {_limit(name)} bytes.")
        self.members[name] = {"bytes": size, "sha256": checksum.hexdigest()}

    def add_json(self, name: str, data: Any) -> None:
        """Write ``data`` as a member."""
        try:
            text = json.dumps(data, separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise ArtifactError(f"A pass left data that {name} cannot hold: {error}.") from error
        self.add(name, [text.encode()])

    def add_manifest(self, fields: Mapping[str, Any]) -> None:
        """Write the last member."""
        head = {"format": FORMAT, "format_version": FORMAT_VERSION}
        manifest = {**head, **fields, "members": dict(self.members)}
        self.add(MANIFEST, [json.dumps(manifest, indent=1).encode()])


@contextlib.contextmanager
def writing(target: Target) -> Iterator[Writer]:
    """A writer for ``target``. A path changes only if the block ends well."""
    if not isinstance(target, str | os.PathLike) and not hasattr(target, "write"):
        raise ArtifactError(f"save takes a path or a binary file, not {type(target).__name__}.")
    try:
        with _opened(target) as file, zipfile.ZipFile(file, "w") as archive:
            yield Writer(archive)
    except OSError as error:
        raise ArtifactError(
            f"Cannot write {_title(target)}: {error.strerror or error}. "
            "An earlier file of that name is unchanged."
        ) from error


@contextlib.contextmanager
def _opened(target: Target) -> Iterator[IO[bytes]]:
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = Path(os.path.realpath(target))
    if path.is_dir():
        raise ArtifactError(f"{_title(target)} is a folder. Give the name of a file.")
    if path.exists() and not path.is_file():
        with path.open("wb") as stream:  # a pipe or a device, which must not be replaced
            yield stream
        return
    draft = path.with_name(f".{path.name[:48]}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


class Reader:
    """An open artifact whose list of members and manifest have been checked."""

    def __init__(self, archive: zipfile.ZipFile, title: str) -> None:
        self._archive, self.title = archive, title
        self._verified: set[str] = set()
        self._check_listing()
        with self._reading(MANIFEST):
            self.manifest = self._parsed(MANIFEST, archive.read(MANIFEST))
        self._check_manifest()

    def __contains__(self, name: str) -> bool:
        return name in self.manifest["members"]

    def size(self, name: str) -> int:
        """The length of a member."""
        if name not in self:
            raise self.damaged(f"it has no {name}")
        return self._archive.getinfo(name).file_size

    @contextlib.contextmanager
    def stream(self, name: str) -> Iterator[Member]:
        """A member to read in order. Leaving the block reads the rest, and checks it all."""
        size = self.size(name)
        with self._reading(name):
            file = self._archive.open(name)
        with file:
            member = Member(self, name, file)
            yield member
            while member.position < size:
                member.read(min(CHUNK, size - member.position))
        if member.checksum.hexdigest() != self.manifest["members"][name]["sha256"]:
            raise self.damaged(f"{name} does not match its checksum")
        self._verified.add(name)

    def read(self, name: str) -> bytes:
        """A member that matches its checksum."""
        with self.stream(name) as member:
            return member.read(self.size(name))

    def json(self, name: str) -> dict[str, Any]:
        """A member that matches its checksum, parsed."""
        return self._parsed(name, self.read(name))

    def verify(self) -> None:
        """Check every member that has not been read yet."""
        for name in sorted(self.manifest["members"].keys() - self._verified):
            with self.stream(name):
                pass

    def damaged(self, how: str) -> ArtifactError:
        """The error for a file that is not as it was written."""
        return ArtifactError(f"{self.title} is damaged or altered: {how}. Copy or save it again.")

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise self.damaged(f"{name} cannot be read ({error})") from error

    def _parsed(self, name: str, text: bytes) -> dict[str, Any]:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"{name} is not JSON ({error})") from error
        if not isinstance(data, dict):
            raise self.damaged(f"{name} is not a JSON object")
        return data

    def _check_listing(self) -> None:
        infos = self._archive.infolist()
        names = [info.filename for info in infos]
        for name in names:
            parts = name.replace("\\", "/").split("/")
            if not parts[0] or ".." in parts or ":" in name:
                raise self.damaged(f"the path of its member {name!r} leaves the archive")
        if MANIFEST not in names:
            raise ArtifactError(f"{self.title} is not a torchquilt artifact: it has no {MANIFEST}.")
        if len(names) > MAX_MEMBERS:
            raise self.damaged(f"it has {len(names)} members, and the limit is {MAX_MEMBERS}")
        if len(set(names)) < len(names):
            raise self.damaged("two of its members have one name")
        for info in infos:
            limit = max(MAX_MANIFEST, MAX_RATIO * info.compress_size)
            if info.file_size > (limit := min(limit, _limit(info.filename))):
                raise self.damaged(
                    f"{info.filename} has a size of {info.file_size} bytes, "
                    f"over the limit of {limit}"
                )
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise self.damaged(f"{info.filename} is compressed in an unknown way")

    def _check_manifest(self) -> None:
        manifest = self.manifest
        if manifest.get("format") != FORMAT:
            raise ArtifactError(
                f"{self.title} is not a torchquilt artifact: its {MANIFEST} is of another format."
            )
        version = manifest.get("format_version")
        if type(version) is not int or version < 1:
            raise self.damaged(f"its format version is {version!r}")
        if version > FORMAT_VERSION:
            raise ArtifactError(
                f"{self.title} has format version {version}, which is newer than version "
                f"{FORMAT_VERSION} that torchquilt {__version__} reads. Upgrade torchquilt."
            )
        for field, kind in _FIELDS.items():
            if not isinstance(manifest.get(field), kind):
                raise self.damaged(f"its manifest has no {kind.__name__} called {field!r}")
        sizes = {info.filename: info.file_size for info in self._archive.infolist()}
        for name, entry in manifest["members"].items():
            if name not in sizes:
                raise self.damaged(f"its member {name!r} is missing")
            if not isinstance(entry, dict) or not isinstance(entry.get("sha256"), str):
                raise self.damaged(f"its manifest has no checksum of {name}")
            if entry.get("bytes") != sizes[name]:
                raise self.damaged(
                    f"{name} has a size of {sizes[name]} bytes, and its checksum is for "
                    f"{entry.get('bytes')!r}"
                )
        if unlisted := sorted(sizes.keys() - manifest["members"].keys() - {MANIFEST}):
            raise self.damaged(f"its manifest has no checksum of {unlisted[0]!r}")


class Member:
    """A member that is being read."""

    def __init__(self, reader: Reader, name: str, file: IO[bytes]) -> None:
        self._reader, self._name, self._file = reader, name, file
        self.checksum, self.position = hashlib.sha256(), 0

    def read(self, count: int) -> bytes:
        """Exactly ``count`` more bytes."""
        with self._reader._reading(self._name):
            data = self._file.read(count)
        if len(data) != count:
            raise self._reader.damaged(f"{self._name} is cut short")
        self.checksum.update(data)
        self.position += count
        return data


@contextlib.contextmanager
def reading(source: Source) -> Iterator[Reader]:
    """Open an artifact: a path, a binary file, or its bytes."""
    title = _title(source)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(_seekable(source))
            start, size = file.read(4), file.seek(0, os.SEEK_END)
        except OSError as error:
            why = "it is a folder" if isinstance(error, IsADirectoryError) else error.strerror
            raise ArtifactError(f"Cannot read {title}: {why or error}.") from error
        if not start:
            raise ArtifactError(f"{title} is empty. Copy or save it again.")
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
            if any(info.compress_size > size for info in archive.infolist()):
                raise zipfile.BadZipFile("a member's size is past the end of the file")
        except _DAMAGE as error:
            if start != b"PK\x03\x04"[: len(start)]:
                raise ArtifactError(f"{title} is not a torchquilt artifact: not a zip.") from error
            raise ArtifactError(
                f"{title} is cut short or damaged ({error}). Copy or save it again."
            ) from error
        yield Reader(archive, title)


@contextlib.contextmanager
def _seekable(source: Source) -> Iterator[IO[bytes]]:
    if isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif isinstance(source, str | os.PathLike):
        with open(source, "rb") as file, _seekable(file) as seekable:
            yield seekable
    elif isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise ArtifactError(
            f"An artifact is a path, a binary file or bytes, not {type(source).__name__}."
        )
    elif source.seekable():
        source.seek(0)
        yield source
    else:
        yield io.BytesIO(source.read())


def _limit(name: str) -> int:
    return {MANIFEST: MAX_MANIFEST, WEIGHTS: MAX_WEIGHTS}.get(name, MAX_MEMBER)


def _title(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the artifact"


def read_manifest(path: Source) -> dict[str, Any]:
    """An artifact's manifest: its versions, transforms, signatures and checksums. Runs nothing."""
    with reading(path) as reader:
        return reader.manifest


def read_report(path: Source) -> dict[str, Any]:
    """What ``explain().to_dict()`` gave when the artifact was saved. Runs nothing."""
    with reading(path) as reader:
        return reader.json(REPORT)
