"""A pipeline's passes in the manifest, and back."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from torchquilt.artifact.values import Decoder, Encoder, Unstorable
from torchquilt.errors import ArtifactError
from torchquilt.plugins.data import from_data, to_data
from torchquilt.regions.canonical import code_digest, digest
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Transform, options_of


def passes_data(pipeline: Pipeline, encode: Encoder) -> tuple[list[dict[str, Any]], list[Any]]:
    """Each pass as data; and for each, a pickle of its class and options if no names lead there."""
    described = [{**to_data(each), "checksum": _checksum(each)} for each in pipeline]
    unnamed = []
    for each, data in zip(pipeline, described, strict=True):
        try:
            unnamed.append(data["unnamed"] and encode.pickled((type(each), options_of(each))))
        except Unstorable as error:
            raise ArtifactError(
                f"The pass {data['code']} cannot be saved: {error}. Define "
                f"{'; '.join(data['unnamed'])} at the top level of a module."
            ) from error
    return described, unnamed


def passes_from(described: Sequence[Any], unnamed: Sequence[Any], decode: Decoder) -> Pipeline:
    """The pipeline again. Raises ``ArtifactError`` if a plugin is missing."""
    passes = []
    for data, text in zip(described, unnamed, strict=True):
        cls, options = decode.unpickled(text) if text else (None, None)
        passes.append(cls.from_options(options) if cls else from_data(data))
    return Pipeline(passes)


def first_change(described: Sequence[Any], pipeline: Pipeline) -> str | None:
    """Say which pass has other code now than the code that made the saved graphs."""
    for data, each in zip(described, pipeline, strict=True):
        if not data["unnamed"] and data["checksum"] != _checksum(each):
            return f"the source of the pass {data['code']} has changed since it ran"
    return None


def _checksum(transform: Transform) -> str | None:
    """None for our own passes: what an earlier release made of a graph stays valid."""
    author = transform.author()
    module = getattr(author, "__module__", None) or "torch"
    if module.partition(".")[0] in ("torch", "torchquilt"):
        return None
    own = (
        (name, member.__code__)
        for base in getattr(author, "__mro__", ())
        if not base.__module__.startswith("torchquilt.")
        for name, member in vars(base).items()
        if inspect.isfunction(member)
    )
    codes = [("", author.__code__)] if inspect.isfunction(author) else own
    return digest(repr([(name, code_digest(code)) for name, code in codes]))
