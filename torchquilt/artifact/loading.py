"""Read an artifact, and make a dispatcher that has its traces."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

from torchquilt.artifact import archive, left_out, passes, sources
from torchquilt.artifact.archive import Reader
from torchquilt.artifact.frames import load_frames
from torchquilt.artifact.lowerings import install_libraries, load_lowerings
from torchquilt.artifact.machine import mismatch
from torchquilt.artifact.model import first_difference, unpickled
from torchquilt.artifact.model_state import state_difference
from torchquilt.artifact.saving import FRAMES, GRAPHS, NATIVE, OUTLINE, PASSES
from torchquilt.artifact.script import MAIN
from torchquilt.artifact.values import Decoder
from torchquilt.artifact.weights import read_tensors
from torchquilt.errors import ArtifactError
from torchquilt.front.backend import Backend
from torchquilt.front.bounds import Generate, declared
from torchquilt.front.dispatch import Dispatcher
from torchquilt.front.tracer import Tracer
from torchquilt.runners.collector import collected_once
from torchquilt.transforms.toolkit import kernel  # noqa: F401  (defines an op that saved graphs may call)
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.views.observers import observers


def restore(
    source: archive.Source,
    model: Any,
    *,
    strict: bool,
    pipeline: Pipeline | None = None,
    script: types.ModuleType | None = None,
    mapped: bool = False,
) -> tuple[Dispatcher, str | None]:
    """The model's dispatcher; and, if it starts with nothing compiled, the reason."""
    with archive.reading(source, mapped=mapped) as reader, collected_once():
        foreign = mismatch(reader.manifest)
        try:
            return _restore(reader, model, strict, pipeline, script or sys.modules[MAIN], foreign)
        except ArtifactError:
            raise
        # Unpickling and importing run other people's code, which raises whatever it likes.
        except Exception as error:
            raise _unloadable(reader, foreign, f"{type(error).__name__}: {error}.") from error


def _unloadable(reader: Reader, foreign: str | None, cause: str) -> ArtifactError:
    return ArtifactError(
        f"{reader.title} cannot be loaded here{f', as {foreign}' if foreign else ''}. "
        f"{cause} tq.read_weights reads its weights, and tq.load takes a model as model=."
    )


def _not_rebuilt(reader: Reader, reason: str) -> ArtifactError:
    return ArtifactError(
        f"{reader.title} cannot be used here, because {reason}. It was saved with "
        "derived_only=True, so it lacks the weights to be compiled again. Save it again on such a "
        'machine, or pass the whole model as model=, with on_miss="compile".'
    )


def _restore(
    reader: Reader,
    model: Any,
    strict: bool,
    pipeline: Pipeline | None,
    script: types.ModuleType,
    foreign: str | None,
) -> tuple[Dispatcher, str | None]:
    manifest = reader.manifest
    if model is None and archive.MODEL not in reader:
        raise ArtifactError(
            f"{reader.title} was saved with weights=False. Pass it to tq.load as model=."
        )
    about = reader.json(OUTLINE)
    if difference := model is not None and first_difference(about["outline"], model):
        raise ArtifactError(f"{reader.title} is for another model: {difference}.")
    derived = about.get("left_out") if model is None else None
    if derived and (reason := foreign or left_out.foreign(derived)):
        raise _not_rebuilt(reader, reason)
    weights = read_tensors(reader, archive.WEIGHTS) if model is None else {}
    constants = read_tensors(reader, archive.CONSTANTS) if archive.CONSTANTS in reader else {}
    reader.verify()
    if derived:
        install_libraries(reader.json(NATIVE))  # one of them makes the weights that are left out

    is_given, state = model is not None, about.get("state", {})
    pickle, extras = reader.read(archive.MODEL) if model is None else b"", reader.json(PASSES)
    try:
        if model is None:
            model, script = unpickled(pickle, weights, about["script"])
            difference = first_difference(about["outline"], model)
        decode = Decoder(constants, script)
        if pipeline is None:
            pipeline = passes.passes_from(manifest["transforms"], extras["unnamed"], decode)
    except ArtifactError as error:
        if not foreign:
            raise
        raise _unloadable(reader, foreign, str(error)) from error
    tracer = Tracer(model, Backend(pipeline, observers(None)), **manifest["options"])
    dispatcher, scope = Dispatcher(tracer), tracer.backend.scope
    dispatcher.signatures.enforce()
    scope.state[sources.Provenance] = sources.Provenance(script)
    if script.__name__ not in sys.modules:  # Dynamo finds a function's globals by their name
        sys.modules[script.__name__] = script
        scope.on_close(functools.partial(_forget, script.__name__))
    if reason := foreign or manifest["retrace"]:
        return dispatcher, reason
    traced = [sources.TracedSource(**each) for each in manifest["source"]]
    change = difference or sources.first_change(traced, script)
    if change := change or passes.first_change(manifest["transforms"], pipeline):
        if derived:
            raise _not_rebuilt(reader, change)
        if strict:
            raise ArtifactError(
                f"{reader.title} is stale: {change}. Compile and save the model again, or pass "
                'on_miss="compile".'
            )
        return dispatcher, change
    if difference := is_given and state_difference(state, model):
        if strict:
            raise ArtifactError(
                f'{reader.title} is for another model: {difference}. With on_miss="compile" '
                "this one is compiled instead."
            )
        return dispatcher, f"it is for another model: {difference}"
    for module in extras["imports"]:
        importlib.import_module(module)
    # Bounds bring many graphs, of which a request runs two.
    deferred = bool(manifest.get("generate")) and not derived
    graphs, native = reader.json(GRAPHS), reader.json(NATIVE)
    runs = load_lowerings(graphs, native, decode, tracer.backend, deferred=deferred)
    if derived:
        left_out.restore(derived, weights, tracer)
    load_frames(reader.json(FRAMES), decode, runs, dispatcher)
    declared(scope).extend(Generate(**each) for each in manifest.get("generate", ()))
    scope.state[sources.Provenance] = sources.Provenance(
        script, traced, manifest["unstored_guards"], state
    )
    # A model that was saved before its first call has no signature to insist on.
    tracer.sealed = strict and bool(tracer.frames or tracer.skipped)
    return dispatcher, None


def _forget(module: str) -> None:
    sys.modules.pop(module, None)
