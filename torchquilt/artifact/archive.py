"""The zip file: its members and limits, checked before any of it is used."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import mmap
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from torchquilt.artifact import json_text, stripes
from torchquilt.errors import ArtifactError
from torchquilt.version import __version__

FORMAT, FORMAT_VERSION = "torchquilt", 2
MANIFEST, REPORT, MODEL = "manifest.json", "report.json", "model.pickle"
WEIGHTS, CONSTANTS = "weights.safetensors", "constants.safetensors"

MAX_MEMBERS = 64
MAX_MANIFEST = 16 << 20
MAX_MEMBER = 1 << 30
MAX_WEIGHTS = 4 << 40
#: How many times its stored size a member of over ``MAX_MANIFEST`` bytes may unpack to.
MAX_RATIO = 100
CHUNK = 1 << 20
#: Where in the file the first tensor of a member starts, so that it can be used in place.
ALIGNMENT = 64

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
#: What stands before a member in the zip. It ends in the lengths of two fields that follow it.
_HEADER = struct.Struct("<26xHH")

Target = str | os.PathLike[str] | IO[bytes]
Source = Target | bytes | bytearray | memoryview


class Reader:
    """An open artifact whose list of members and manifest have been checked."""

    def __init__(self, archive: zipfile.ZipFile, file: IO[bytes], title: str, maps: bool) -> None:
        self._maps = maps
        self._archive, self._file, self.title = archive, file, title
        self._seeking = threading.Lock()
        self._verified: set[str] = set()
        self._check_listing()
        # Given no size, zipfile unpacks all that there is before it compares with the stated one.
        with self._reading(MANIFEST), archive.open(MANIFEST) as file:
            text = file.read(archive.getinfo(MANIFEST).file_size)
        self.manifest = self._parsed(MANIFEST, text)
        self._check_manifest()

    def __contains__(self, name: str) -> bool:
        return name in self.manifest["members"]

    def size(self, name: str) -> int:
        """The length of a member."""
        if name not in self:
            raise self.damaged(f"it has no {name}")
        return self._archive.getinfo(name).file_size

    @contextlib.contextmanager
    def stream(self, name: str) -> Iterator[AnyMember]:
        """A member to read in order. Leaving the block reads the rest, and checks it all."""
        size = self.size(name)
        with self._opened(name) as member:
            yield member
            while member.position < size:
                member.read(min(CHUNK, size - member.position))
            if not member.matches():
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
    def _opened(self, name: str) -> Iterator[AnyMember]:
        info, hashes = self._archive.getinfo(name), self.manifest["members"][name].get("xxh3")
        with self._reading(name):
            file = self._archive.open(name)
        with file:
            is_stored = info.compress_type == zipfile.ZIP_STORED
            if not (is_stored and stripes.describes(hashes, info.file_size)):
                yield Member(self, name, file)
                return
        self._read_at(name, info.header_offset, memoryview(header := bytearray(_HEADER.size)), 0)
        start = info.header_offset + _HEADER.size + sum(_HEADER.unpack(header))
        read_at = functools.partial(self._read_at, name, start)
        with stripes.striped(read_at, hashes, self._mapping(start, info.file_size)) as member:
            yield member

    def _mapping(self, start: int, size: int) -> memoryview | None:
        """The pages of a member. A write to one makes a copy, and leaves the file as it is."""
        if not self._maps:
            return None
        try:
            pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:  # a pipe, or a file system that cannot
            return None
        return memoryview(pages)[start : start + size]

    def _read_at(self, name: str, start: int, view: memoryview, position: int) -> None:
        """Fill ``view`` from ``position`` past ``start``. Any thread may call this."""
        file, position = self._file, start + position
        # Another kind of file may have the descriptor of something that it unpacks or decrypts.
        is_plain = type(file) is io.BufferedReader and type(file.raw) is io.FileIO
        while len(view):
            with self._reading(name):
                if is_plain and hasattr(os, "preadv"):
                    count = os.preadv(file.fileno(), [view], position)
                else:
                    with self._seeking:
                        file.seek(position)
                        data = file.read(min(len(view), CHUNK))
                    view[: (count := len(data))] = data
            if not count:
                raise self.damaged(f"{name} is cut short")
            view, position = view[count:], position + count

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise self.damaged(f"{name} cannot be read ({error})") from error

    def _parsed(self, name: str, text: bytes) -> dict[str, Any]:
        try:
            data = json_text.parse(text)
        except ValueError as error:
            raise self.damaged(f"{name} is not JSON that can be read ({error})") from error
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
            if info.file_size > (limit := min(limit, limit_of(info.filename))):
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
    """A member that is being read, and checked by its SHA-256."""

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

    def mapped(self, count: int, alignment: int) -> memoryview | None:
        """Only a member with stripes is mapped."""
        return None

    def read_into(self, view: memoryview) -> None:
        """Fill ``view`` with the next bytes."""
        for start in range(0, len(view), CHUNK):
            part = view[start : start + CHUNK]
            part[:] = self.read(len(part))

    def matches(self) -> bool:
        """Once all is read: whether it is what was written."""
        expected: str = self._reader.manifest["members"][self._name]["sha256"]
        return self.checksum.hexdigest() == expected


AnyMember = Member | stripes.StripedMember


@contextlib.contextmanager
def reading(source: Source, *, mapped: bool = False) -> Iterator[Reader]:
    """Open an artifact: a path, a binary file, or its bytes. Only a path can be ``mapped``."""
    title = title_of(source)
    if mapped and not isinstance(source, str | os.PathLike):
        raise ArtifactError(f"mmap=True takes a path, not {type(source).__name__}.")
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
        yield Reader(archive, file, title, mapped)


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


def limit_of(name: str) -> int:
    """The most bytes that a member may have."""
    return {MANIFEST: MAX_MANIFEST, WEIGHTS: MAX_WEIGHTS}.get(name, MAX_MEMBER)


def title_of(source: Source) -> str:
    """What errors call an artifact."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the artifact"


def read_manifest(path: Source) -> dict[str, Any]:
    """An artifact's manifest: its versions, transforms, signatures and checksums. Runs nothing."""
    with reading(path) as reader:
        return reader.manifest


def read_report(path: Source) -> dict[str, Any]:
    """What ``explain().to_dict()`` gave when the artifact was saved. Runs nothing."""
    with reading(path) as reader:
        return reader.json(REPORT)
