"""A program as JSON, and back: its graph, its regions, their code and its history."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from torchquilt._compat import saving
from torchquilt._compat.lock import compile_lock
from torchquilt.artifact.graphs import graph_data, graph_from
from torchquilt.artifact.values import Decoder, Encoder, Table, Unstorable
from torchquilt.front.lowering.lowering import Unwrapped
from torchquilt.regions.port import Port
from torchquilt.regions.program import PassRecord, Program
from torchquilt.regions.region import AtenCallable, Region
from torchquilt.regions.scope import Scope, log
from torchquilt.transforms.inductor import CompiledRegion
from torchquilt.transforms.toolkit import callables
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage

_PLAIN_FIELDS = ("compiler", "cut", "notes", "fingerprint", "is_dynamic")
#: In place of a callable that has no stored form. Its pass makes it again at load.
AGAIN = "compile again"


def history_data(records: Sequence[PassRecord]) -> list[dict[str, Any]]:
    """What the passes did."""
    return list(map(dataclasses.asdict, records))


def history_from(data: Sequence[dict[str, Any]]) -> list[PassRecord]:
    """Undoes ``history_data``."""
    return [PassRecord(**record) for record in data]


def program_data(
    program: Program, unwrapped: Unwrapped, encode: Encoder, code: Table
) -> dict[str, Any]:
    """``program`` as it was before its WRAP passes. ``code`` collects the native code."""
    regions = []
    for region in program.regions.values():
        regions.append(region_data(region, unwrapped.callables.get(region), encode, code))
        if region in unwrapped.capturable:  # or a pass after the runner would come before it
            regions[-1]["data"].pop("no_capture", None)
    return {
        "name": program.name,
        "direction": program.direction,
        "saved_outputs": program.saved_outputs,
        "history": history_data(program.history[: unwrapped.passes]),
        "graph": graph_data(program.graph_module, encode),
        "regions": regions,
    }


def lone_region_data(region: Region, run: Any, encode: Encoder, code: Table) -> dict[str, Any]:
    """A program that is ``region`` alone, with the callable ``run``."""
    inputs, outputs = (
        [p.node for p in ports if p.node] for ports in (region.inputs, region.outputs)
    )
    name = region.name.rpartition(".")[0]
    return {
        "name": name,
        "direction": name.rpartition(".")[2],
        "saved_outputs": 0,
        "history": [],
        "graph": graph_data(region._owner, encode, (inputs, region.nodes, outputs)),
        "regions": [region_data(region, run, encode, code)],
    }


def region_data(region: Region, run: Any, encode: Encoder, code: Table) -> dict[str, Any]:
    """``region`` with the callable ``run``. Its nodes are the next ``nodes`` of the graph."""
    return {
        "name": region.name,
        "nodes": len(region.nodes),
        "inputs": [[port.wire, port.mutated] for port in region.inputs],
        "outputs": [port.wire for port in region.outputs],
        "callable": _callable_data(region, run, encode, code),
        "code": None if isinstance(run, CompiledRegion) else region.code,
        "forward": region.forward,
        "data": {key: value for key, value in region.data.items() if _is_json(key, value)},
        **{field: getattr(region, field) for field in _PLAIN_FIELDS},
    }


def _callable_data(region: Region, run: Any, encode: Encoder, code: Table) -> Any:
    own = vars(region).get("graph_module")

    def shared(value: Any) -> Any:
        if isinstance(value, CompiledRegion):
            return "native", code.position(value, value.to_data)
        if value is region or (value is own and own is not None):
            return ("region",) if value is region else ("graph",)
        if isinstance(value, AtenCallable) and value.graph_module is own:
            return ("aten",)
        if isinstance(value, Port) and value in (ports := (*region.inputs, *region.outputs)):
            return "port", ports.index(value)
        is_ours = type(value).__module__.startswith("torchquilt.")
        if isinstance(value, GraphModule | Graph) or (is_ours and not hasattr(value, "as_code")):
            raise TypeError(f"it holds a {type(value).__name__}")
        return None

    if run is None or (isinstance(run, AtenCallable) and run.graph_module is own):
        return None
    if isinstance(run, CompiledRegion):
        return {"native": shared(run)[1]}
    try:
        if isinstance(run, callables._Checked):
            return {"replaced": encode.pickled(run.function, shared)}
        return {"pickle": encode.pickled(run, shared)}
    except Unstorable as error:
        log.info("%s will be compiled again when it is loaded: %s", region.name, error)
        return AGAIN


def program_from(
    data: dict[str, Any],
    decode: Decoder,
    code: Sequence[CompiledRegion],
    scope: Scope,
    pipeline: Pipeline,
) -> Program:
    """The program, compiled and ready for its WRAP passes."""
    again = any(entry["callable"] == AGAIN for entry in data["regions"])
    owner = graph_from(data["graph"], decode, for_compiler=again)
    program = bare_program(data["name"], owner, scope)
    program.direction, program.saved_outputs = data["direction"], data["saved_outputs"]
    body = [node for node in decode.nodes.values() if node.op not in ("placeholder", "output")]
    nodes, start = decode.nodes, 0
    for entry in data["regions"]:
        inputs = [Port.of(nodes[wire], mutated=mutated) for wire, mutated in entry["inputs"]]
        outputs = [Port.of(nodes[wire]) for wire in entry["outputs"]]
        inside = body[start : (start := start + entry["nodes"])]
        region = Region(entry["name"], owner, inside, inputs, outputs)
        vars(region).update({field: entry[field] for field in (*_PLAIN_FIELDS, "code", "data")})
        region.forward = tuple(entry["forward"])
        _give_callable(region, entry["callable"], decode, code)
        program.steps.append(region)
    program._regions = {region.name: region for region in program.steps}
    if again:
        pairs = zip(program.steps, data["regions"], strict=True)
        kept = {r: vars(r).get("callable") for r, entry in pairs if entry["callable"] != AGAIN}
        with compile_lock():
            pipeline.run_stages(program, Stage.COMPILE)
        for region, run in kept.items():
            if run is not None:
                region.callable = run
    program.history = history_from(data["history"])
    return program


def bare_program(name: str, owner: GraphModule | None, scope: Scope) -> Program:
    """A program with no regions, and with an empty graph if ``owner`` is None."""
    if owner is None:
        owner = saving.LazyGraphModule({}, Graph())
        owner.graph.output(())
    return Program(name, "traced", owner, scope)


def _give_callable(
    region: Region, data: Any, decode: Decoder, code: Sequence[CompiledRegion]
) -> None:
    shared = functools.partial(_shared, region, code)
    match data:
        case {"native": position}:
            region.callable, region.code = code[position], code[position].code
        case {"replaced": text}:
            callables.replace_callable(
                region, decode.unpickled(text, shared), region.compiler or ""
            )
        case {"pickle": text}:
            region.callable = decode.unpickled(text, shared)
        case str():
            region.compiler = None


def _shared(region: Region, code: Sequence[CompiledRegion], key: Any) -> Any:
    match key:
        case ["native", position]:
            return code[position]
        case ["port", position]:
            return (*region.inputs, *region.outputs)[position]
        case ["graph"]:
            return region.graph_module
        case ["aten"]:
            return AtenCallable(region.graph_module)
    return region


def _is_json(key: Any, value: Any) -> bool:
    try:
        json.dumps({key: value})
    except (TypeError, ValueError):
        return False
    return isinstance(key, str)
