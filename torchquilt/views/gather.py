"""Read a compiled model's state into a report's data. Nothing here compiles, runs or changes it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from torchquilt.regions.port import Origin, Port
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.regions.repeats.difference import first_difference
from torchquilt.regions.scope import Scope
from torchquilt.regions.source import SourceLine, source_of
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.transforms.toolkit.naming import code_of
from torchquilt.transforms.toolkit.transform import Transform
from torchquilt.views.findings import findings
from torchquilt.views.listing import op_name, type_of
from torchquilt.views.replays import Replays, capture_data
from torchquilt.views.schema import (
    FORMAT,
    Event,
    GraphData,
    HistoryRow,
    NearMatch,
    PassData,
    RegionData,
    ReportData,
    Sharing,
    Source,
)
from torchquilt.views.wording import grouped, some

#: How many variants of one kind of block are compared with the commonest.
_MAX_VARIANTS = 8
#: Dynamo's name for the rest of a function, after a graph break.
_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+?)_at_\d+")
#: And its name for a value that was in no variable at the break.
_UNNAMED = re.compile(r"___stack\d+")


def gather(scope: Scope, pipeline: Iterable[Transform], planned: str | None = None) -> ReportData:
    """The report of everything in ``scope``."""
    programs = list(scope.programs.values())
    regions = [region for program in programs for region in program.regions.values()]
    replays = Replays(scope.state.get(ModelCaptures))
    described = describe(regions, replays)
    steps = [step for program in programs for step in program.steps]
    data = ReportData(
        format=FORMAT,
        planned=planned,
        pipeline=list(map(code_of, pipeline)),
        stats={name: scope.stats[name] for name in scope.stats.keys()},  # noqa: SIM118
        findings=[],
        regions=described,
        steps=[
            replays.step_data(step) for step in steps if replays.standing(step).state != "plain"
        ],
        captures=list(map(capture_data, replays.captures)),
        sharing=sharing(described),
        near_matches=[near for program in programs for near in _near_matches(program)],
        events=list(_events(scope)),
        passes=passes([*scope.traced.values(), *scope.blocks.values(), *programs]),
        graphs=[GraphData(name=program.name, takes=_takes(program)) for program in programs],
        history=[
            HistoryRow(
                call=each.call or None,
                kind=each.kind,
                where=_RESUMED.sub(r"\1", each.where),
                reason=_RESUMED.sub(r"\1 after a graph break", each.reason),
                source=source_data(each.source),
            )
            for each in scope.history.events()
        ],
    )
    data["findings"] = findings(data)
    return data


def describe(regions: Sequence[Region], replays: Replays) -> list[RegionData]:
    """The data of ``regions``, which stand in execution order."""
    makers = {port.node: region.name for region in regions for port in region.outputs}
    variants: dict[str, dict[object, int]] = {}
    pieces = Counter((r.name.rpartition(".")[0], str(_block(r))) for r in regions)
    described = []
    for region in regions:
        # Equal regions run different code if a pass skipped one, or compiled them apart.
        known = variants.setdefault(region.fingerprint, {})
        variant = known.setdefault((region.compiler, region.code), len(known))
        standing = replays.standing(region)
        lines = filter(None, map(source_of, region.nodes))
        described.append(
            RegionData(
                name=region.name,
                graph=region.name.rpartition(".")[0],
                label=_label(
                    region, pieces[region.name.rpartition(".")[0], str(_block(region))] == 1
                ),
                ops=len(region.nodes),
                source=source_data(standing.source or next(lines, None)),
                after=list({makers[p.node]: 0 for p in region.inputs if p.node in makers}),
                forward=list(region.forward),
                cut=str(region.cut),
                code=region.fingerprint[:12] + f"-{variant}" * bool(variant),
                compiler=region.compiler and str(region.compiler),
                notes={str(name): str(note) for name, note in region.notes.items()},
                state=standing.state,
                reason=standing.reason,
                blocked=standing.blocked,
            )
        )
    return described


def sharing(regions: Sequence[RegionData]) -> list[Sharing]:
    """The groups of regions that run the same code."""
    return [
        Sharing(
            code=group[0]["code"],
            regions=[region["name"] for region in group],
            sites=[region["label"] for region in group],
        )
        for group in grouped(regions, lambda region: region["code"])
        if len(group) > 1
    ]


def passes(programs: Iterable[Program]) -> list[PassData]:
    """What each pass did, graph by graph."""
    return [
        PassData(
            transform=record.transform,
            graph=program.name,
            seconds=record.seconds,
            matches=None if record.matches is None else int(record.matches),
            regions_before=record.regions_before,
            regions_after=record.regions_after,
            notes=list(map(str, record.notes)),
            diff=record.diff,
        )
        for graph in grouped(programs, lambda program: program.name.partition(".")[0])
        for program in graph
        for record in program.history
    ]


def source_data(line: SourceLine | None) -> Source | None:
    """``line`` as data."""
    return line and Source(file=line.file, line=line.line or 0, code=line.code or "")


def _takes(program: Program) -> str:
    """``input_ids: int64[1, 8]``. A backward takes the gradients of its forward's results."""
    ports = [port for port in map(Port.of, program.placeholders) if port.is_tensor]
    given = [(port, type_of(port.node)) for port in ports if port.node]
    if program.direction == "bwd":
        gradients = [kind for port, kind in given if port.origin is Origin.GRADIENT]
        return f"the gradient{'s' * (len(gradients) > 1)} of {some(gradients)}" * bool(gradients)
    named = some(f"{port.name}: {kind}" for port, kind in given if port.origin is Origin.ARGUMENT)
    return _UNNAMED.sub("a result from before the break", named)


def _label(region: Region, lone_block: bool = True) -> str:
    """Its block; failing that, the first and last modules in it; failing that, its ops."""
    if lone_block and (path := _block(region).get("path")):
        return str(path)
    paths = list(dict.fromkeys(call.path for call in region.modules if call.path))
    parents = {path[:at] for path in paths for at, char in enumerate(path) if char == "."}
    inner = [path for path in paths if path not in parents]
    if len(inner) > 1:
        first, last = inner[0], inner[-1]
        shared = max(
            (p for p in parents if first.startswith(f"{p}.") and last.startswith(f"{p}.")),
            key=len,
            default="",
        )
        return f"{first} … {last.removeprefix(f'{shared}.')}"
    calls = [op_name(node) for node in region.nodes if node.op != "get_attr"]
    names = [name for name in dict.fromkeys(calls) if name != "getitem"]
    ops = ", ".join(names[:3] + ["…"] * (len(names) > 3))
    if inner and len(region.nodes) < 4 and len(inner[0] + ops) < 32:
        return f"{inner[0]}: {ops}"
    return inner[0] if inner else ops


def _block(region: Region) -> dict[str, object]:
    block = region.data.get("block")
    return block if isinstance(block, dict) else {}


def _near_matches(program: Program) -> Iterator[NearMatch]:
    """Blocks of one class that do not share, each beside the commonest variant."""
    blocks = [r for r in program.regions.values() if _block(r)]
    # A block that other passes cut up is compared piece by piece.
    pieces = [
        (index, region)
        for block in grouped(blocks, lambda region: str(_block(region)))
        for index, region in enumerate(block)
    ]
    for kind in grouped(pieces, lambda piece: (piece[0], str(_block(piece[1]).get("type")))):
        variants = grouped((region for _, region in kind), lambda region: region.fingerprint)
        (usual, *_), *others = sorted(variants, key=len, reverse=True)
        for odd, *_ in others[:_MAX_VARIANTS]:
            if difference := first_difference(odd, usual):
                yield NearMatch(
                    graph=program.name,
                    region=_label(odd),
                    other=_label(usual),
                    difference=difference,
                )


def _events(scope: Scope) -> Iterator[Event]:
    for fallback in list(scope.fallbacks.values()):
        yield _event("fallback", fallback.where, fallback.reason, fallback.source, fallback.count)
    broken = set()
    for trace in list(scope.traces):
        if trace.kind == "break" and trace.source is not None:
            if trace.source[:2] in broken:  # each frame around a break reports it again
                continue
            broken.add(trace.source[:2])
        yield _event(trace.kind, trace.where, trace.reason, trace.source, 1)


def _event(kind: str, where: str, reason: str, line: SourceLine | None, count: int) -> Event:
    where = _RESUMED.sub(r"\1", where)
    return Event(kind=kind, where=where, reason=reason, source=source_data(line), count=count)
