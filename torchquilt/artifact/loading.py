"""Make a compiled model from an artifact."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

from torchquilt.artifact import archive, passes, sources
from torchquilt.artifact.archive import Reader
from torchquilt.artifact.frames import load_frames
from torchquilt.artifact.lowerings import load_lowerings
from torchquilt.artifact.machine import mismatch
from torchquilt.artifact.model import first_difference, unpickled
from torchquilt.artifact.saving import FRAMES, GRAPHS, NATIVE, OUTLINE, PASSES
from torchquilt.artifact.script import MAIN
from torchquilt.artifact.signatures import Signatures
from torchquilt.artifact.values import Decoder
from torchquilt.artifact.weights import read_tensors
from torchquilt.compiled import Compiled, wrap
from torchquilt.errors import ArtifactError
from torchquilt.front.backend import Backend
from torchquilt.front.tracer import Tracer
from torchquilt.runners.collector import collector_paused
from torchquilt.transforms.toolkit import kernel  # noqa: F401  (defines an op that saved graphs may call)
from torchquilt.transforms.toolkit.pipeline import Pipeline


def restore(
    source: archive.Source,
    model: Any,
    *,
    strict: bool,
    pipeline: Pipeline | None = None,
    script: types.ModuleType | None = None,
) -> tuple[Compiled, str | None]:
    """The compiled model; and, if it starts with nothing compiled, the reason."""
    with archive.reading(source) as reader, collector_paused():
        foreign = mismatch(reader.manifest)
        try:
            return _restore(reader, model, strict, pipeline, script or sys.modules[MAIN], foreign)
        # Unpickling and importing run other people's code, which raises whatever it likes.
        except Exception as error:
            ours = isinstance(error, ArtifactError)
            if ours and (not foreign or str(error).startswith(reader.title)):
                raise
            cause = str(error) if ours else f"{type(error).__name__}: {error}."
            raise ArtifactError(
                f"{reader.title} cannot be loaded here{f', as {foreign}' if foreign else ''}. "
                f"{cause} tq.read_weights reads its weights, and tq.load takes a model as model=."
            ) from error


def _restore(
    reader: Reader,
    model: Any,
    strict: bool,
    pipeline: Pipeline | None,
    script: types.ModuleType,
    foreign: str | None,
) -> tuple[Compiled, str | None]:
    manifest = reader.manifest
    if model is None and archive.MODEL not in reader:
        raise ArtifactError(
            f"{reader.title} was saved with weights=False. Pass it to tq.load as model=."
        )
    about = reader.json(OUTLINE)
    if difference := model is not None and first_difference(about["outline"], model):
        raise ArtifactError(f"{reader.title} is for another model: {difference}.")
    weights = read_tensors(reader, archive.WEIGHTS) if model is None else {}
    constants = read_tensors(reader, archive.CONSTANTS) if archive.CONSTANTS in reader else {}
    reader.verify()

    if model is None:
        model, script = unpickled(reader.read(archive.MODEL), weights, about["script"])
        difference = first_difference(about["outline"], model)
    decode, extras = Decoder(constants, script), reader.json(PASSES)
    if pipeline is None:
        pipeline = passes.passes_from(manifest["transforms"], extras["unnamed"], decode)
    options = manifest["options"]
    compiled = wrap(Tracer(model, Backend(pipeline), options["dynamic"], options["fullgraph"]))
    dispatcher = compiled._dispatcher
    rules = Signatures.of(dispatcher).enforce(dispatcher)
    rules.script = script
    if script.__name__ not in sys.modules:  # Dynamo finds a function's globals by their name
        sys.modules[script.__name__] = script
        compiled._scope.on_close(functools.partial(_forget, script.__name__))
    if reason := foreign or manifest["retrace"]:
        return compiled, reason
    traced = [sources.TracedSource(**each) for each in manifest["source"]]
    change = difference or sources.first_change(traced, script)
    if change := change or passes.first_change(manifest["transforms"], pipeline):
        if strict:
            raise ArtifactError(
                f"{reader.title} is stale: {change}. Compile and save the model again, or pass "
                'on_miss="compile".'
            )
        return compiled, change
    for module in extras["imports"]:
        importlib.import_module(module)
    runs = load_lowerings(
        reader.json(GRAPHS), reader.json(NATIVE), decode, dispatcher.tracer.backend
    )
    load_frames(reader.json(FRAMES), decode, runs, dispatcher)
    rules.loaded_sources, rules.unstored = traced, manifest["unstored_guards"]
    # A model that was saved before its first call has no signature to insist on.
    dispatcher.tracer.sealed = strict and bool(
        dispatcher.tracer.frames or dispatcher.tracer.skipped
    )
    return compiled, None


def _forget(module: str) -> None:
    sys.modules.pop(module, None)
