"""A transform as data that JSON can hold, and back."""

import dataclasses
import enum
import functools
import pathlib
from collections.abc import Mapping
from typing import Any

import torch

from torchquilt.errors import ArtifactError, QuiltError
from torchquilt.plugins import registry
from torchquilt.plugins.codec import JsonDecoder, JsonEncoder
from torchquilt.plugins.events import offers
from torchquilt.transforms.toolkit.kernel import Kernel
from torchquilt.transforms.toolkit.naming import code_of, name_of, named
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage, Transform, lost_options, options_of


def to_data(transform: Transform) -> dict[str, Any]:
    """Describe ``transform``. Never fails: what has no name is recorded as such.

    The keys: ``name``, ``code`` and ``stage`` (None for a pipeline), to show; ``class``,
    ``registered`` and ``options``, to build it; and ``unnamed``, which lists what stops
    ``from_data`` from doing so, such as a lambda.
    """
    unnamed: list[str] = []
    cls = type(transform)
    found = offers("register_transforms")
    registered = next((f"{info.name}:{key}" for info, key, each in found if each is cls), None)
    if not (home := name_of(cls)) and not registered:
        unnamed.append(f"the class {cls.__qualname__}")
    unnamed += [
        f"{transform.name}'s option {key}, which it should keep as self.{key}"
        for key in lost_options(transform)
    ]
    options = {}
    for key, value in options_of(transform).items():
        encode = _OptionEncoder()
        options[key] = encode(value)
        within = "" if isinstance(transform, Pipeline) else f"{transform.name}'s option {key}: "
        unnamed += [within + each for each in encode.unnamed]
    stage = getattr(transform, "stage", None)
    return {
        "name": str(transform.name),
        "code": transform.as_code(),
        "stage": stage.name if isinstance(stage, Stage) else None,
        "class": home,
        "registered": registered,
        "options": options,
        "unnamed": unnamed,
    }


def from_data(data: Mapping[str, Any]) -> Transform:
    """Build what ``to_data`` described, or raise ``ArtifactError``. Imports the modules named."""
    if data["unnamed"]:
        raise ArtifactError(
            f"The pass {data['code']} cannot be built again, because these cannot be imported by "
            f"name: {'; '.join(data['unnamed'])}. Define them at the top level of a module."
        )
    try:
        cls, decode = _class(data), _OptionDecoder()
        return cls.from_options({key: decode(value) for key, value in data["options"].items()})
    except ArtifactError:
        raise
    except (ImportError, AttributeError, TypeError, QuiltError) as error:
        plugin = (data["registered"] or data["class"]).partition(":")[0]
        raise ArtifactError(
            f"The pass {data['code']}, from {plugin}, cannot be built here: {error} "
            "(install or register the version of its plugin that it was saved with)."
        ) from error


def _class(data: Mapping[str, Any]) -> type[Transform]:
    registry.observers()  # plugins register their ops when they load
    try:
        found = named(data["class"]) if data["class"] else registry.lookup(data["registered"])
    except (ImportError, AttributeError):
        if not data["registered"]:
            raise
        found = registry.lookup(data["registered"])  # the class may have moved
    if not (isinstance(found, type) and issubclass(found, Transform)):
        raise TypeError(f"{found!r} is not a transform")
    return found


class _OptionEncoder(JsonEncoder):
    """Stores no code: only names, and calls of plain types. ``unnamed`` lists what has neither."""

    def __init__(self) -> None:
        self.unnamed: list[str] = []

    def other(self, value: Any) -> Any:
        match value:
            case enum.Enum():
                return self._call(type(value), value.value)
            case tuple() if hasattr(value, "_fields"):
                return self._call(type(value), *value)
            case int() | str():
                return value
            case set() | frozenset():
                return self._call(type(value), sorted(value, key=repr))
            case float() | list() | tuple() | Mapping():
                plain: Any = next((c for c in (float, list, tuple) if isinstance(value, c)), dict)
                return self(plain(value))
            case Transform():
                data = to_data(value)
                self.unnamed += data["unnamed"]
                return {"transform": data}
            case pathlib.Path():
                return self._call(pathlib.Path, str(value))
            case functools.partial():
                return self._call(functools.partial, value.func, *value.args, **value.keywords)
            case Kernel():
                return self._call(Kernel, value.function, value.like, value.backward)
        if name := name_of(value):
            return {"name": name}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = [field.name for field in dataclasses.fields(value) if field.init]
            return self._call(type(value), **{field: getattr(value, field) for field in fields})
        self.unnamed.append(code_of(value)[:80])
        return {"unnamed": self.unnamed[-1]}

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {"call": self(function), "args": self(list(args)), "kwargs": self(kwargs)}


class _OptionDecoder(JsonDecoder):
    def other(self, data: dict[str, Any]) -> Any:
        match data:
            case {"transform": transform}:
                return from_data(transform)
            case {"name": name}:
                return named(name)
            case {"call": function, "args": args, "kwargs": kwargs}:
                if not _is_plain_type(cls := self(function)):
                    raise ArtifactError(f"A pass's options may not call {code_of(cls)}.")
                return cls(*self(args), **self(kwargs))
        raise ArtifactError(f"A pass's options hold {data!r:.80}, which is not understood.")


def _is_plain_type(cls: Any) -> bool:
    """Whether any release stores an option as a call of ``cls``."""
    known = (float, tuple, set, frozenset, range, torch.device, pathlib.Path, functools.partial)
    return isinstance(cls, type) and (
        issubclass(cls, (*known, Kernel, enum.Enum)) or dataclasses.is_dataclass(cls)
    )
