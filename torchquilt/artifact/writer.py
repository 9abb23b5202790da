"""Write the zip file, whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
import struct
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from torchquilt.artifact.archive import (
    ALIGNMENT,
    CONSTANTS,
    FORMAT,
    FORMAT_VERSION,
    MANIFEST,
    WEIGHTS,
    Target,
    limit_of,
    title_of,
)
from torchquilt.artifact.json_text import check_depth
from torchquilt.artifact.stripes import StripeHashes
from torchquilt.errors import ArtifactError

#: The bytes before a large member, besides its name.
_ZIP64_HEADER = 50


class Writer:
    """Adds members to a new artifact, and keeps their checksums for the manifest."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.members: dict[str, dict[str, Any]] = {}

    def add(self, name: str, pieces: Iterable[Any]) -> None:
        """Write a member from its ``pieces``, which are bytes or views of memory."""
        info, checksum, size = zipfile.ZipInfo(name), hashlib.sha256(), 0
        stripes = StripeHashes()
        info.external_attr = 0o644 << 16
        if holds_tensors := name in (WEIGHTS, CONSTANTS):
            _align(info, self._archive.start_dir)
        with self._archive.open(info, "w", force_zip64=holds_tensors) as member:
            for piece in pieces:
                checksum.update(piece)
                stripes.update(piece)
                size += member.write(piece)
                if size > limit_of(name):
                    raise ArtifactError(
                        f"{name} would be over its limit of {limit_of(name)} bytes."
                    )
        self.members[name] = {"bytes": size, "sha256": checksum.hexdigest(), **stripes.fields()}

    def add_json(self, name: str, data: Any, indent: int | None = None) -> None:
        """Write ``data`` as a member."""
        try:
            text = json.dumps(data, indent=indent, separators=None if indent else (",", ":"))
            check_depth(encoded := text.encode())
        except (TypeError, ValueError) as error:
            raise ArtifactError(f"A pass left data that {name} cannot hold: {error}.") from error
        self.add(name, [encoded])

    def add_manifest(self, fields: Mapping[str, Any]) -> None:
        """Write the last member."""
        head = {"format": FORMAT, "format_version": FORMAT_VERSION}
        manifest = {**head, **fields, "members": dict(self.members)}
        self.add_json(MANIFEST, manifest, indent=1)


def _align(info: zipfile.ZipInfo, position: int) -> None:
    """Pad the header, which will stand at ``position``, with the field that zipalign uses."""
    field = struct.Struct("<HHH")
    spare = -(position + _ZIP64_HEADER + len(info.filename) + field.size) % ALIGNMENT
    info.extra = field.pack(0xD935, 2 + spare, ALIGNMENT) + bytes(spare)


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
            f"Cannot write {title_of(target)}: {error.strerror or error}. "
            "An earlier file of that name is unchanged."
        ) from error


@contextlib.contextmanager
def _opened(target: Target) -> Iterator[IO[bytes]]:
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = Path(os.path.realpath(target))
    if path.is_dir():
        raise ArtifactError(f"{title_of(target)} is a folder. Give the name of a file.")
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
