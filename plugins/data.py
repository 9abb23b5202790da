"""A transform as data that JSON can hold, and back."""

import dataclasses
import enum
import functools
import math
import pathlib
from collections.abc import Mapping
from typing import Any

import torch

from torchquilt.errors import ArtifactError, QuiltError
from torchquilt.plugins import registry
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
        missing: list[str] = []
        options[key] = _encode(value, missing)
        within = "" if isinstance(transform, Pipeline) else f"{transform.name}'s option {key}: "
        unnamed += [within + each for each in missing]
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
        cls = _class(data)
        return cls.from_options({key: _decode(value) for key, value in data["options"].items()})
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


def _encode(value: Any, unnamed: list[str]) -> Any:
    encode = functools.partial(_encode, unnamed=unnamed)

    def call(function: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {"call": encode(function), "args": encode(list(args)), "kwargs": encode(kwargs)}

    match value:
        case enum.Enum():
            return call(type(value), value.value)
        case float() if not math.isfinite(value):
            return call(float, str(value))
        case None | bool() | int() | float() | str():
            return value
        case list():
            return list(map(encode, value))
        case tuple() if hasattr(value, "_fields"):
            return call(type(value), *value)
        case tuple():
            return call(tuple, list(value))
        case set() | frozenset():
            return call(type(value), sorted(value, key=repr))
        case range():
            return call(range, value.start, value.stop, value.step)
        case Mapping():
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        case Transform():
            data = to_data(value)
            unnamed += data["unnamed"]
            return {"transform": data}
        case torch.device():
            return call(torch.device, str(value))
        case pathlib.Path():
            return call(pathlib.Path, str(value))
        case functools.partial():
            return call(functools.partial, value.func, *value.args, **value.keywords)
        case Kernel():
            return call(Kernel, value.function, value.like, value.backward)
    if name := name_of(value):
        return {"name": name}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return call(type(value), **{field: getattr(value, field) for field in fields})
    unnamed.append(code_of(value)[:80])
    return {"unnamed": unnamed[-1]}


def _decode(data: Any) -> Any:
    match data:
        case list():
            return list(map(_decode, data))
        case {"dict": pairs}:
            return {_decode(key): _decode(value) for key, value in pairs}
        case {"transform": transform}:
            return from_data(transform)
        case {"name": name}:
            return named(name)
        case {"call": function, "args": args, "kwargs": kwargs}:
            if not _is_plain_type(cls := _decode(function)):
                raise ArtifactError(f"A pass's options may not call {code_of(cls)}.")
            return cls(*_decode(args), **_decode(kwargs))
    return data


def _is_plain_type(cls: Any) -> bool:
    """Whether ``_encode`` ever asks for ``cls`` to be called."""
    known = (float, tuple, set, frozenset, range, torch.device, pathlib.Path, functools.partial)
    return isinstance(cls, type) and (
        issubclass(cls, (*known, Kernel, enum.Enum)) or dataclasses.is_dataclass(cls)
    )
