"""A compiled model's graphs as JSON, and back to the callables that its bytecode names."""

from __future__ import annotations

import base64
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchquilt._compat import core, saving
from torchquilt._compat.fields import function_of
from torchquilt._compat.lock import compile_lock
from torchquilt._native.library import Native
from torchquilt.artifact import programs
from torchquilt.artifact.graphs import graph_data, graph_from
from torchquilt.artifact.owned import owned_data, owned_from
from torchquilt.artifact.values import Decoder, Encoder, Table, Unstorable
from torchquilt.errors import ArtifactError
from torchquilt.front.backend import Backend
from torchquilt.front.lowering.aliasing import Aliasing
from torchquilt.front.lowering.aot_wrappers import Runtime
from torchquilt.front.lowering.lowering import HOLDS_STEP, OUTLINE, Lowering
from torchquilt.front.lowering.returned import Outputs
from torchquilt.front.lowering.unused import Flag, UnusedOutputs
from torchquilt.regions.scope import Scope, Trace, log
from torchquilt.regions.source import SourceLine
from torchquilt.runners import stamps
from torchquilt.runners.collector import collected_once
from torchquilt.runners.cpu import packed
from torchquilt.runners.cpu.library import library
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.transforms.inductor import CompiledRegion
from torchquilt.transforms.toolkit.transform import Transform

_ENCLOSE = "quilt_enclose"


class Retrace(Exception):
    """A graph cannot be stored, but the model can, to be traced again when it is loaded."""


def lowerings_data(backend: Backend, encode: Encoder) -> tuple[dict[str, Any], dict[str, Any]]:
    """The graphs, and their native code."""
    scope, code = backend.scope, Table()
    graphs = {}
    for name, lowering in backend.lowerings.items():
        try:
            graphs[name] = _lowering_data(lowering, encode, code)
        except Unstorable as error:
            raise ArtifactError(f"The graph {name} cannot be saved: {error}.") from error
    data = {
        "graphs": graphs,
        "order": list(scope.programs),
        "blocks": {name: programs.history_data(b.history) for name, b in scope.blocks.items()},
        "traces": [[t.kind, t.where, t.reason, t.source] for t in scope.traces],
    }
    return data, native_data(code, scope)


def native_data(code: Table, scope: Scope) -> dict[str, Any]:
    """The regions' machine code, and the libraries that check calls and replay on the CPU."""
    ports = (port for region in scope.regions() for port in (*region.inputs, *region.outputs))
    on_cpu = ModelCaptures in scope.state and any(
        port.device == torch.device("cpu") for port in ports
    )
    replay = _library_data(library) if on_cpu else None
    data = {"regions": code.entries, "replay": replay, "stamps": _library_data(stamps.library)}
    called = (node.target for region in scope.regions() for node in region.nodes)
    if any(target is packed.CONV2D or target is packed.LINEAR for target in called):
        data["packed"] = _library_data(packed.library)
    return data


def _library_data(native: Native[Any]) -> dict[str, str] | None:
    found = native.export()
    return found and {"name": found[0], "library": base64.b64encode(found[1]).decode()}


def load_native(native: dict[str, Any]) -> list[CompiledRegion]:
    """Load what ``native_data`` gave, and return the regions' code."""
    install_libraries(native)
    return list(map(CompiledRegion.from_data, native["regions"]))


def install_libraries(native: dict[str, Any]) -> None:
    """Adopt the libraries that ``native_data`` gave, so that none has to be built."""
    for key, each in ("replay", library), ("stamps", stamps.library), ("packed", packed.library):
        if stored := native.get(key):
            each.install(stored["name"], base64.b64decode(stored["library"]))


def defining_modules(encode: Encoder) -> Iterator[str]:
    """The modules to import so that the custom ops in the graphs exist."""
    for value in encode.named.values():
        if isinstance(value, core.OpOverload) and (op := saving.CUSTOM_OPS.get(value.name())):
            yield function_of(op).__module__


def _lowering_data(lowering: Lowering, encode: Encoder, code: Table) -> dict[str, Any]:
    traced, runtime = lowering.traced, lowering.runtime
    values = [node.meta.get("example_value") for node in traced.placeholders]
    if any(hasattr(value, "__tensor_flatten__") for value in values):
        raise Retrace(f"{traced.name} takes a tensor subclass")
    if traced.graph_module.meta.get(HOLDS_STEP):
        raise Retrace(f"{traced.name} takes a training step")
    if runtime is None or runtime.arguments["aot_config"].num_params_buffers:
        raise Retrace(f"{traced.name} holds weights of its own")
    stored = []
    for direction, unwrapped in lowering.unwrapped.items():
        program = traced.scope.programs[f"{traced.name}.{direction}"]
        if any(record.diff for record in program.history[unwrapped.passes :]):
            raise Retrace(f"a WRAP pass edited {program.name}")
        stored.append(programs.program_data(program, unwrapped, encode, code))
        for region in stored[-1]["regions"]:
            # A compiler adds guards on dynamic sizes, and only a trace can collect those.
            if region["callable"] == programs.AGAIN and region["is_dynamic"]:
                raise Retrace(f"the code of {region['name']} cannot be stored")
    aliasing, unused = lowering.aliasing, lowering.unused
    return {
        **_traced_data(lowering, encode),
        "history": programs.history_data(traced.history),
        "enclose": traced.graph_module.meta.get(_ENCLOSE, {}),
        "programs": stored,
        "autograd": [runtime.maker, encode.pickled(runtime.arguments), runtime.autocast],
        "aliasing": aliasing and [aliasing.tensors, sorted(aliasing.mutated), aliasing.overlaps],
        "offsets": aliasing.offsets if aliasing else (),
        "unused": list(unused.needs.items()),
        "flags": unused.flags,
        "related": lowering.backward.related,
        "owned": owned_data(lowering.owned, encode),
    }


def _traced_data(lowering: Lowering, encode: Encoder) -> dict[str, Any]:
    """The torch-level graph where something reads or runs it; otherwise its inputs alone."""
    traced = lowering.traced
    encloses = any(type(each).enclose is not Transform.enclose for each in lowering.pipeline)
    if (encloses or lowering.aliasing) and not traced.graph_module.meta.get(OUTLINE):
        try:
            return {"traced": graph_data(traced.graph_module, encode), "whole": True}
        except Unstorable as error:
            log.info("only the inputs of %s are saved: %s", traced.name, error)
    return {
        "traced": graph_data(traced.graph_module, encode, (traced.placeholders, (), ())),
        "whole": False,
    }


def load_lowerings(
    data: dict[str, Any],
    native: dict[str, Any],
    decode: Decoder,
    backend: Backend,
    *,
    deferred: bool = False,
) -> dict[str, Callable[..., Any]]:
    """Fill ``backend``'s scope, and return the callable of each graph.

    With ``deferred``, a graph of ATen ops and native code is built when it is first needed.
    """
    scope, code = backend.scope, load_native(native)
    scope.on_close(scope.deferred.clear)
    graphs, order = list(data["graphs"]), data["order"]

    def build(name: str, stored: dict[str, Any]) -> Callable[..., Any]:
        run = _load(name, stored, decode, code, backend)
        scope.programs = _in_order(scope.programs, order)
        scope.traced = _in_order(scope.traced, graphs)
        backend.lowerings = _in_order(backend.lowerings, graphs)
        return run

    runs = {}
    for name, stored in data["graphs"].items():
        make = functools.partial(build, name, stored)
        can_wait = deferred and _is_self_contained(stored, decode)
        runs[name] = _on_first_call(name, make, scope) if can_wait else _hidden(make())
    for name, history in data["blocks"].items():
        scope.blocks[name] = programs.bare_program(name, None, scope)
        scope.blocks[name].history = programs.history_from(history)
    for kind, where, reason, line in data["traces"]:
        scope.traces.append(Trace(kind, where, reason, line and SourceLine(*line)))
    return runs


def _in_order(named: dict[str, Any], order: list[str]) -> dict[str, Any]:
    return {name: named[name] for name in order if name in named}


def _is_self_contained(stored: dict[str, Any], decode: Decoder) -> bool:
    """Whether building a graph needs nothing that may be missing here. Raises if an op is."""
    for program in stored["programs"]:
        decode([target for _, target in program["graph"]["targets"]])
    decode(stored["owned"]["functions"])
    callables = (each["callable"] for program in stored["programs"] for each in program["regions"])
    return all(each is None or (isinstance(each, dict) and "native" in each) for each in callables)


def _on_first_call(
    name: str, make: Callable[[], Callable[..., Any]], scope: Scope
) -> Callable[..., Any]:
    run: Any = None

    def build() -> Any:
        nonlocal run
        with compile_lock(), collected_once(), torch.inference_mode(False):
            if run is None:
                run = make()
                scope.deferred.pop(name, None)
        return run

    scope.deferred[name] = build
    hidden: Callable[..., Any] = torch.compiler.disable(lambda *inputs: (run or build())(*inputs))
    return hidden


def _hidden(run: Callable[..., Any]) -> Callable[..., Any]:
    hidden: Callable[..., Any] = torch.compiler.disable(lambda *inputs: run(*inputs))
    return hidden


def _load(
    name: str, data: dict[str, Any], decode: Decoder, code: list[CompiledRegion], backend: Backend
) -> Callable[..., Any]:
    scope, pipeline = backend.scope, backend.pipeline
    owner = graph_from(data["traced"], decode)
    owner.meta.update({_ENCLOSE: data["enclose"], OUTLINE: not data["whole"]})
    for node in owner.graph.nodes:
        node.meta["example_value"] = node.meta.pop("val", None)
    traced = scope.traced[name] = programs.bare_program(name, owner, scope)
    traced.history = programs.history_from(data["history"])
    lowering = backend.lowerings[name] = Lowering(traced, pipeline)
    if data["aliasing"]:
        tensors, mutated, overlaps = data["aliasing"]
        offsets = data.get("offsets", ())
        lowering.aliasing = Aliasing(tensors, set(mutated), list(map(tuple, overlaps)), offsets)
    flags = [Flag(*each) for each in data.get("flags", ())]
    lowering.unused = UnusedOutputs(dict(data["unused"] or ()), flags)
    lowering.backward.related = [Outputs(*each) for each in data.get("related", ())]
    if "owned" in data:
        lowering.owned = owned_from(data["owned"], decode)
    maker, arguments, autocast = data["autograd"]
    lowering.runtime = Runtime(maker, decode.unpickled(arguments), autocast)
    forward, *_ = (
        lowering.finish(programs.program_from(each, decode, code, scope, pipeline))
        for each in data["programs"]
    )
    saved = data["programs"][0]["saved_outputs"]
    return lowering.enclose(lowering.runtime.around(forward, saved, lowering.backward))
