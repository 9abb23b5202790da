"""Traced frames as JSON, and back: Dynamo's bytecode, the globals that it needs, its guards."""

from __future__ import annotations

import re
import sys
import types
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from torchquilt._compat import dynamo
from torchquilt.artifact.guard_data import guards_data, guards_from
from torchquilt.artifact.script import module_named, module_of, path_in
from torchquilt.artifact.values import Decoder, Encoder, Unstorable
from torchquilt.errors import ArtifactError
from torchquilt.front.dispatch import OUTERMOST, Dispatcher
from torchquilt.front.names import Names
from torchquilt.front.tracing.failures import Skipped
from torchquilt.front.tracing.frame import Frame
from torchquilt.guards.members import HEAP_TYPE
from torchquilt.guards.paths import MODEL
from torchquilt.regions.source import SourceLine
from torchquilt.transforms.toolkit.naming import name_of

_SUFFIX = re.compile(r"_loaded_\w{8}$")


def frames_data(dispatcher: Dispatcher, encode: Encoder) -> tuple[dict[str, Any], list[str]]:
    """The frames, and the guards of theirs that could not be stored."""
    tracer = dispatcher.tracer
    frames = [frame for versions in tracer.frames.values() for frame in versions]
    names = Names.of_call(tracer.model, {MODEL: tracer.model})
    stored = []
    unstored: list[str] = []
    for frame in frames:
        try:
            guards, lost = guards_data(frame.guards, encode)
            stored.append({**_frame_data(frame, dispatcher, encode), "guards": guards})
        except Unstorable as error:
            raise ArtifactError(_complaint(frame, frames, error)) from error
        unstored += map(names, lost)
    skipped = [[_original(code, encode), *why] for code, why in tracer.skipped.items()]
    return {"frames": stored, "skipped": skipped}, list(dict.fromkeys(unstored))


def _frame_data(frame: Frame, dispatcher: Dispatcher, encode: Encoder) -> dict[str, Any]:
    def shared(value: Any) -> Any:
        if value is frame.globals:
            return "globals"
        is_class = isinstance(value, type) and value.__flags__ & HEAP_TYPE
        if is_class and not name_of(value) and not path_in(encode.script, value):
            raise TypeError(f"no name leads to the class {value.__qualname__}")
        return None

    objects = frame.guards.roots["objects"]
    needed = {n: v for n, v in frame.installed.items() if n not in frame.graphs}
    needed = {name: value for name, value in needed.items() if name in frame.code.co_names}
    for value in (*needed.values(), *objects.values()):
        _check_findable(value, frame)
    outermost = frame.globals is dispatcher.globals
    if not outermost and module_of(frame.globals) is None:
        raise Unstorable("its module cannot be imported by name")
    return {
        "original": _original(frame.original, encode),
        "module": None if outermost else module_of(frame.globals),
        "code": encode.pickled((frame.code, needed, objects), shared),
        "imports": frame.imports,
        "graphs": frame.graphs,
        "broken": frame.broken,
    }


def _check_findable(value: Any, frame: Frame) -> None:
    """The bytecode holds ``value`` itself, so a copy will not do unless it is only code."""
    kinds = (types.ModuleType, types.FunctionType, types.CodeType, type)
    is_scope = isinstance(value, dict) and (value is frame.globals or module_of(value))
    if not (isinstance(value, kinds) or is_scope or value is vars(sys.modules["builtins"])):
        raise Unstorable(f"it holds on to a {type(value).__name__} that no name leads to")


def _original(code: types.CodeType, encode: Encoder) -> str | None:
    return None if code == OUTERMOST else encode.pickled(code)


def _complaint(frame: Frame, frames: list[Frame], error: Exception) -> str:
    breaks = [each.broken for each in (frame, *reversed(frames)) if each.broken]
    if not breaks:
        return f"The traced code cannot be saved: {error}."
    reason, line = breaks[0]
    where = f"{line.file}:{line.line} ({line.code})" if line else "an unknown line"
    return (
        f"The code around the graph break at {where} cannot be saved: {error}. "
        f"Remove the break, whose cause is: {reason}"
    )


def load_frames(
    data: dict[str, Any],
    decode: Decoder,
    runs: Mapping[str, Callable[..., Any]],
    dispatcher: Dispatcher,
) -> None:
    """Give ``dispatcher``'s tracer the frames. ``runs`` are the graphs' callables."""
    tracer = dispatcher.tracer
    suffix = f"_loaded_{uuid.uuid4().hex[:8]}"

    def original(text: str | None) -> types.CodeType:
        code: types.CodeType = OUTERMOST if text is None else decode.unpickled(text)
        return code

    for each in reversed(data["frames"]):
        scope = (
            dispatcher.globals
            if each["module"] is None
            else vars(module_named(each["module"], decode.script))
        )
        tracer.add(_frame(each, decode, runs, scope, original(each["original"]), suffix))
    for text, reason, line, *flag in data["skipped"]:
        # Release 0.1.0 stored the flag as the reason's first words.
        failed = flag[0] if flag else reason.startswith("tracing failed")
        tracer.skipped[original(text)] = Skipped(reason, line and SourceLine(*line), failed)
    dispatcher.reported.update(tracer.skipped)


def _frame(
    data: dict[str, Any],
    decode: Decoder,
    runs: Mapping[str, Callable[..., Any]],
    scope: dict[str, Any],
    original: types.CodeType,
    suffix: str,
) -> Frame:
    code, needed, objects = decode.unpickled(data["code"], lambda _: scope)
    needed.update({name: runs[graph] for name, graph in data["graphs"].items()})
    # Two models that were loaded from one file share their modules' globals.
    fresh = {name: _SUFFIX.sub("", name) + suffix for name in needed}
    code = code.replace(co_names=tuple(fresh.get(name, name) for name in code.co_names))
    dynamo.skip_code(code)
    installed = {fresh[name]: value for name, value in needed.items()}
    for value in installed.values():
        if getattr(value, "__name__", "") == "_make_fn":
            dynamo.skip_code(value.__code__)
    scope.update(installed)
    scope.update(
        {alias: module_named(name, decode.script) for alias, name in data["imports"].items()}
    )
    reason, line = data["broken"] or (None, None)
    return Frame(
        *(original, code, guards_from(data["guards"], decode, {"G": scope, "objects": objects})),
        globals=scope,
        installed=installed,
        imports=data["imports"],
        graphs={fresh[name]: graph for name, graph in data["graphs"].items()},
        broken=None if reason is None else (reason, line and SourceLine(*line)),
    )
