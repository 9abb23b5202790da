"""Tensors in the safetensors format, streamed so that no second copy of them is in memory.

The ``safetensors`` package reads and writes whole files or whole strings of bytes, and a member
of a zip is neither.
"""

from __future__ import annotations

import ctypes
import json
import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from torchquilt.artifact import json_text
from torchquilt.artifact.archive import (
    ALIGNMENT,
    CHUNK,
    MAX_RATIO,
    MAX_WEIGHTS,
    WEIGHTS,
    AnyMember,
    Reader,
    Source,
    reading,
)
from torchquilt.errors import ArtifactError, QuiltWarning

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_METADATA = "__metadata__"
_MAX_HEADER = 100 << 20
_MAX_DIMENSIONS = 64
#: The gaps that strides and shared memory may leave, beside those that ``MAX_RATIO`` allows.
_SPARE_BYTES = 64 << 20


def is_plain(value: Any) -> bool:
    """Whether ``value`` is a tensor that safetensors can hold."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.dtype in _CODES
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested or value.is_conj() or value.is_neg())
    )


class Tensors:
    """The tensors that go into one member, each once."""

    def __init__(
        self, named: Mapping[str, torch.Tensor] | None = None, left_out: Collection[str] = ()
    ) -> None:
        #: The names of those that are not stored, by their ids.
        self.left_out: dict[int, str] = {}
        #: The tensors, by the names under which they are stored.
        self.by_key: dict[str, torch.Tensor] = {}
        #: The names of those that safetensors cannot hold.
        self.pickled: list[str] = []
        self._keys: dict[int, str] = {}
        self._tied: dict[str, str] = {}
        for name, tensor in (named or {}).items():
            if name in left_out:
                self.left_out.setdefault(id(tensor), name)
            elif not is_plain(tensor):
                self.pickled.append(name)
            elif (key := self.key(tensor, name)) != name:
                self._tied[name] = key

    def __len__(self) -> int:
        return len(self.by_key)

    def key(self, tensor: torch.Tensor, name: str | None = None) -> str:
        """The name under which ``tensor`` is stored."""
        if id(tensor) not in self._keys:
            self._keys[id(tensor)] = name = name or f".{len(self.by_key)}"
            self.by_key[name] = tensor
        return self._keys[id(tensor)]

    def pieces(self) -> Iterator[Any]:
        """The member's bytes. Wider dtypes come first, so that every tensor is aligned."""
        tensors = dict(sorted(self.by_key.items(), key=lambda item: -item[1].element_size()))
        about = {"layouts": json.dumps(self._layouts()), "tied": json.dumps(self._tied)}
        header: dict[str, Any] = {_METADATA: {"format": "pt", **about}}
        end = 0
        for key, tensor in tensors.items():
            span = [end, end := end + tensor.nbytes]
            header[key] = {
                "dtype": _CODES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": span,
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        yield len(text).to_bytes(8, "little") + text
        for tensor in tensors.values():
            for part in _parts(tensor.detach()):
                yield _bytes_of(part.cpu().contiguous())

    def _layouts(self) -> dict[str, Any]:
        """What safetensors leaves out: strides, devices, and which tensors share memory."""
        memory = {key: (t.device, t.untyped_storage().data_ptr()) for key, t in self.by_key.items()}
        users = Counter(memory[key] for key, tensor in self.by_key.items() if tensor.numel())
        numbers: dict[Any, int] = {}
        layouts: dict[str, Any] = {}
        for key, tensor in self.by_key.items():
            layout: dict[str, Any] = {}
            if tensor.stride() != _dense(tensor.shape):
                layout["strides"] = tensor.stride()
            if not tensor.is_cpu:
                layout["device"] = str(tensor.device)
            if tensor.numel() and users[memory[key]] > 1:
                number = numbers.setdefault(memory[key], len(numbers))
                layout["storage"] = [number, tensor.untyped_storage().nbytes()]
                layout["offset"] = tensor.storage_offset()
            if layout:
                layouts[key] = layout
        return layouts


def read_tensors(reader: Reader, name: str, *, on_cpu: bool = False) -> dict[str, torch.Tensor]:
    """The tensors of a member, laid out as they were. A tied name gives the same object."""
    with reader.stream(name) as member, torch.inference_mode(False):
        try:
            return _read(member, reader.size(name), on_cpu)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise reader.damaged(
                f"{name} is not valid ({type(error).__name__}: {error})"
            ) from error


def read_weights(path: Source) -> dict[str, torch.Tensor]:
    """An artifact's parameters and buffers by name, on the CPU. Runs nothing, on any torch."""
    with reading(path) as reader:
        if WEIGHTS not in reader:
            raise ArtifactError(f"{reader.title} was saved with weights=False, so it has none.")
        tensors = read_tensors(reader, WEIGHTS, on_cpu=True)
        if reader.manifest["model"].get("kind") != "module":
            return tensors
    if pickled := reader.manifest.get("pickled_weights"):
        warnings.warn(
            f"{reader.title} holds some weights only inside its pickle, because they are "
            f"quantised, sparse or of a tensor subclass: {pickled!s:.200}. They are left out. "
            "tq.load(path).state_dict() has them.",
            QuiltWarning,
            stacklevel=2,
        )
    if absent := reader.manifest.get("left_out_weights"):
        warnings.warn(
            f"{reader.title} was saved with derived_only=True, and lacks {absent!s:.200}.",
            QuiltWarning,
            stacklevel=2,
        )
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(".")}


def _read(member: AnyMember, size: int, on_cpu: bool) -> dict[str, torch.Tensor]:
    length = int.from_bytes(member.read(8), "little")
    if length > min(_MAX_HEADER, size):
        raise ValueError(f"its header's size of {length} bytes is past the limit")
    header = json_text.parse(member.read(length))
    about = header.pop(_METADATA)
    layouts, tied = (json_text.parse(about[key].encode()) for key in ("layouts", "tied"))
    needed = _memory_needed(header, layouts)
    if on_cpu and needed > MAX_RATIO * size + _SPARE_BYTES:
        layouts = {}  # thin slices of large tensors: their values are all that the file holds
    elif needed > MAX_WEIGHTS:
        raise ValueError(f"its layouts need {needed} bytes, over the limit of {MAX_WEIGHTS}")
    storages: dict[int, torch.UntypedStorage] = {}
    tensors: dict[str, torch.Tensor] = {}
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape, (start, end) = _DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        in_place = 8 + length + start == member.position and 8 + length + end <= size
        if not in_place or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the size or place of {key} is wrong")
        layout = layouts.get(key, {})
        device = present("cpu" if on_cpu else layout.get("device", "cpu"))
        strides = layout.get("strides") or _dense(shape)
        if not layout and end > start and (pages := member.mapped(end - start, dtype.itemsize)):
            tensor = torch.empty(0, dtype=dtype, device=device)
            storage = torch.frombuffer(pages, dtype=dtype).untyped_storage()
            tensors[key] = tensor.set_(storage, 0, shape, strides)
            continue
        if "storage" in layout:
            number, count = layout["storage"]
            if number not in storages:
                storages[number] = torch.UntypedStorage(count, device=device)
            tensor = torch.empty(0, dtype=dtype, device=device)
            tensor.set_(storages[number], layout["offset"], shape, strides)
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if tensor.is_cpu and tensor.is_contiguous() and tensor.numel():
            member.read_into(_bytes_of(tensor))
        else:
            for part in _parts(tensor):
                _fill(part, member.read(part.nbytes))
        tensors[key] = tensor
    return tensors | {name: tensors[key] for name, key in tied.items()}


def _memory_needed(header: dict[str, Any], layouts: dict[str, Any]) -> int:
    """The bytes that the stated layouts span. Checks every number that says so."""
    spans: dict[Any, int] = {}
    for key, entry in header.items():
        layout, shape = layouts.get(key, {}), _sizes(key, entry["shape"])
        strides = _sizes(key, layout.get("strides", ())) or _dense(shape)
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        (offset,) = _sizes(key, [layout.get("offset", 0)])
        span = (offset + last + 1) * _DTYPES[entry["dtype"]].itemsize if all(shape) else 0
        if "storage" in layout:
            number, count = _sizes(key, layout["storage"])
            if span > spans.setdefault(number, count):
                raise ValueError(f"{key} reaches past the end of its storage")
        elif "strides" in layout:
            spans[key] = span
    return sum(spans.values())


def _sizes(key: str, sizes: Any) -> tuple[int, ...]:
    if len(sizes) > _MAX_DIMENSIONS or not all(type(n) is int and 0 <= n < 2**63 for n in sizes):
        raise ValueError(f"the sizes of {key} are not those of a tensor")
    return tuple(sizes)


def present(name: str) -> torch.device:
    device = torch.device(name)
    if (
        device.type != "cpu"
        and (device.index or 0) >= torch.get_device_module(device).device_count()
    ):
        raise ArtifactError(
            f"The weights were saved on {device}, and this machine has only the CPU or other "
            "devices. Put tq.read_weights(path) into a model, and pass that as model=."
        )
    return device


def _fill(part: torch.Tensor, data: bytes) -> None:
    if part.is_cpu and part.is_contiguous():
        _bytes_of(part)[:] = data
        return
    values = torch.frombuffer(bytearray(data), dtype=part.dtype).view(part.shape)
    once = tuple(slice(None) if stride else slice(1) for stride in part.stride())
    part[once].copy_(values[once])


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most a chunk each that cover ``tensor`` in row-major order."""
    if tensor.nbytes <= CHUNK:
        yield from [tensor] if tensor.numel() else []
    elif len(tensor) == 1:
        yield from _parts(tensor[0])
    else:
        for part in tensor.split(max(1, CHUNK * len(tensor) // tensor.nbytes)):
            yield from _parts(part)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor. ``numpy()`` would forbid resizing it ever after."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def _dense(shape: Any) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))
