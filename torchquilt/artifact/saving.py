"""Write a compiled model to an artifact."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

from torchquilt._compat.lock import compile_lock
from torchquilt.artifact import archive, left_out, model
from torchquilt.artifact.frames import frames_data
from torchquilt.artifact.lowerings import Retrace, defining_modules, lowerings_data
from torchquilt.artifact.machine import describe_needs
from torchquilt.artifact.model_state import state_data
from torchquilt.artifact.passes import passes_data
from torchquilt.artifact.script import MAIN
from torchquilt.artifact.sources import provenance_of, traced_sources
from torchquilt.artifact.values import Encoder
from torchquilt.artifact.writer import writing
from torchquilt.errors import ArtifactError, QuiltWarning
from torchquilt.front.bounds import declared
from torchquilt.front.dispatch import Dispatcher
from torchquilt.views.report import Report

OUTLINE, PASSES = "model.json", "passes.json"
GRAPHS, FRAMES, NATIVE = "graphs.json", "frames.json", "native.json"


def save(
    dispatcher: Dispatcher, target: archive.Target, *, weights: bool, derived_only: bool = False
) -> None:
    """Write what ``dispatcher`` has compiled so far, and warn of what the file lacks."""
    if derived_only and not weights:
        raise ArtifactError(
            "derived_only=True saves some weights, and weights=False none. Give one."
        )
    manifest = write(dispatcher, target, weights=weights, derived_only=derived_only)
    if derived_only and not manifest["left_out_weights"]:
        warnings.warn(
            "derived_only=True left nothing out: no parameter or buffer of the module is read by "
            "passes such as QuantizeWeights alone. Compile only calls that need no gradient.",
            QuiltWarning,
            stacklevel=3,
        )
    if manifest["retrace"]:
        message = f"This model will be traced again when it is loaded: {manifest['retrace']}."
        warnings.warn(message, QuiltWarning, stacklevel=3)
    if weights and (outdated := dispatcher.signatures.outdated()):
        warnings.warn(
            f"No saved signature accepts the model as it is now ({outdated}). Call it once more "
            "before you save it.",
            QuiltWarning,
            stacklevel=3,
        )
    if hooked := manifest["unstored_hooks"]:
        more = f" and {len(hooked) - 3} more" if len(hooked) > 3 else ""
        warnings.warn(
            f"The gradient hooks on {', '.join(hooked[:3])}{more} are not saved. Register them "
            "again on the loaded model. The manifest lists the tensors as unstored_hooks.",
            QuiltWarning,
            stacklevel=3,
        )
    if unstored := manifest["unstored_guards"]:
        warnings.warn(
            "These guards cannot be stored in full, so a loaded model may not notice a change in "
            f"them: {'; '.join(unstored)}. The manifest lists them as unstored_guards.",
            QuiltWarning,
            stacklevel=3,
        )


def write(
    dispatcher: Dispatcher, target: archive.Target, *, weights: bool, derived_only: bool = False
) -> dict[str, Any]:
    """Write the artifact, and return the fields of its manifest."""
    tracer, rules, origin = (
        dispatcher.tracer,
        dispatcher.signatures,
        provenance_of(dispatcher.tracer),
    )
    backend, encode = tracer.backend, Encoder(origin.script)
    members: dict[str, Any] = {}
    unstored: list[str] = []
    retrace = None
    with compile_lock():
        backend.scope.build_deferred()
        for lowering in backend.lowerings.values():
            lowering.compile_backward()
        transforms, unnamed = passes_data(backend.pipeline, encode)
        try:
            members[GRAPHS], members[NATIVE] = lowerings_data(backend, encode)
            members[FRAMES], unstored = frames_data(dispatcher, encode)
        except Retrace as reason:
            retrace = str(reason)
        signatures, sources = list(map(rules.describe, rules.frames)), traced_sources(tracer)
        if derived_only and retrace:
            raise ArtifactError(
                f"The model must be traced again when it is loaded, since {retrace}, and that "
                "needs all its weights. Save it without derived_only=True."
            )
        unread = left_out.choose(tracer) if derived_only else None
    absent = unread.weights if unread else {}
    if weights:
        left_out.refuse_to_store(tracer.model, absent)
    pickle, tensors, script = (
        model.pickled(tracer.model, origin.script, absent) if weights else (b"", None, None)
    )
    members[OUTLINE] = {
        "outline": model.outline(tracer.model),
        "state": state_data(tracer, origin.state or {}),
        "script": script,
    }
    if unread and absent and tensors is not None:
        members[OUTLINE]["left_out"] = unread.data(tensors)
    members[PASSES] = {"unnamed": unnamed, "imports": sorted({*defining_modules(encode)} - {MAIN})}
    members[archive.REPORT] = Report(backend.scope, backend.pipeline).to_dict()
    ports = (
        port for region in backend.scope.regions() for port in (*region.inputs, *region.outputs)
    )
    kind = "function" if model.module_in(tracer.model) is None else "module"
    manifest = {
        **describe_needs({port.device for port in ports if port.device}, members.get(NATIVE)),
        "model": {"kind": kind, "name": model.name_of_model(tracer.model), "weights": weights},
        "options": tracer.options,
        "transforms": transforms,
        "signatures": signatures,
        "generate": list(map(dataclasses.asdict, declared(backend.scope))),
        "unstored_guards": list(dict.fromkeys([*origin.unstored_guards, *unstored])),
        "pickled_weights": [] if tensors is None else tensors.pickled,
        "unstored_hooks": [] if tensors is None else model.hooked(tracer.model, tensors),
        "left_out_weights": list(absent),
        "retrace": retrace,
        "source": [source._asdict() for source in sources],
    }
    with writing(target) as writer:
        for name, data in members.items():
            writer.add_json(name, data)
        if encode.tensors:
            writer.add(archive.CONSTANTS, encode.tensors.pieces())
        if tensors is not None:
            writer.add(archive.MODEL, [pickle])
            writer.add(archive.WEIGHTS, tensors.pieces())
        writer.add_manifest(manifest)
    return manifest
