"""Make a compiled model from an artifact."""

from __future__ import annotations

import functools
import importlib
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from torchquilt.artifact import archive, passes, sources
from torchquilt.artifact.archive import Reader
from torchquilt.artifact.frames import load_frames
from torchquilt.artifact.lowerings import load_lowerings
from torchquilt.artifact.machine import mismatch
from torchquilt.artifact.model import first_difference, unpickled
from torchquilt.artifact.saving import FRAMES, GRAPHS, NATIVE, OUTLINE, PASSES
from torchquilt.artifact.script import MAIN
from torchquilt.artifact.signatures import OnMiss, Signatures, is_strict
from torchquilt.artifact.values import Decoder
from torchquilt.artifact.weights import read_tensors
from torchquilt.errors import ArtifactError, QuiltWarning
from torchquilt.front.backend import Backend
from torchquilt.front.compiled import Compiled, wrap
from torchquilt.front.tracer import Tracer
from torchquilt.runners.collector import collector_paused
from torchquilt.transforms.toolkit import kernel  # noqa: F401  (defines an op that saved graphs may call)
from torchquilt.transforms.toolkit.pipeline import Pipeline


def load(
    path: archive.Source, *, model: Callable[..., Any] | None = None, on_miss: OnMiss = "raise"
) -> Compiled:
    """Load what ``Compiled.save`` wrote. This runs code from the file, so trust its source.

    On another torch, Python, CPU or GPU it warns, and the model is compiled again as it is called.

    Args:
        path: a path, a binary file, or the file's bytes.
        model: the model to run, with its own weights. Needed if it was saved with weights=False.
        on_miss: for a call that no saved signature accepts, ``"raise"`` a ``GuardError``, or
            ``"compile"`` it. With ``"compile"``, changed source is traced again too.
    """
    strict = is_strict(on_miss)
    model = model.original if isinstance(model, Compiled) else model
    if model is not None and (isinstance(model, type) or not callable(model)):
        raise ArtifactError(f"model= takes a module or a function, not {type(model).__name__}.")
    compiled, reason = restore(path, model, strict=strict)
    if reason is not None:
        warnings.warn(
            f"The saved code is not used, because {reason}. The model is rebuilt: it is traced "
            "and compiled again as it is called. Save it again here to avoid that.",
            QuiltWarning,
            stacklevel=2,
        )
    return compiled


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
    entry = compiled._entry
    rules = Signatures.of(entry).enforce(entry)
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
    runs = load_lowerings(reader.json(GRAPHS), reader.json(NATIVE), decode, entry.tracer.backend)
    load_frames(reader.json(FRAMES), decode, runs, entry)
    rules.loaded_sources, rules.unstored = traced, manifest["unstored_guards"]
    # A model that was saved before its first call has no signature to insist on.
    entry.tracer.sealed = strict and bool(entry.tracer.frames or entry.tracer.skipped)
    return compiled, None


def _forget(module: str) -> None:
    sys.modules.pop(module, None)
