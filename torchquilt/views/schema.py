"""The shape of ``Report.to_dict()``, and a check that data from a file has it."""

import math
import types
from functools import cache
from typing import Any, Literal, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

from torchquilt.errors import ArtifactError

FORMAT = 1

#: ``pending`` will be captured once a call repeats; ``plain`` runs without a capture.
State = Literal["captured", "pending", "plain"]


class Source(TypedDict):
    """A line of code."""

    file: str
    line: int
    code: str


class PortData(TypedDict):
    name: str
    origin: str
    shape: list[int | str]
    dtype: str | None
    device: str | None
    bytes: int | None
    mutated: bool
    static: bool | None
    reason: str


class RegionData(TypedDict):
    name: str
    graph: str
    #: The module that contains all of it, or its first and last modules, or its ops.
    label: str
    ops: int
    source: Source | None
    #: The earlier regions whose results it reads, and for a backward region its forward ones.
    after: list[str]
    forward: list[str]
    cut: str
    #: Equal for regions that run the same code.
    code: str
    compiler: str | None
    notes: dict[str, str]
    state: State
    #: Why it runs plain.
    reason: str
    #: Whether it runs plain because an op in it cannot be captured. ``source`` is that op's line.
    blocked: bool


class StepData(TypedDict):
    """A run of regions that is captured as one."""

    name: str
    regions: list[str]
    inputs: list[PortData]
    copied_in: int
    copied_out: int


class CaptureData(TypedDict):
    step: str
    key: str
    reason: str
    replays: int
    bytes: int


class PassData(TypedDict):
    transform: str
    graph: str
    seconds: float
    matches: int | None
    regions_before: int
    regions_after: int
    notes: list[str]
    diff: str


class Sharing(TypedDict):
    code: str
    regions: list[str]
    sites: list[str]


class NearMatch(TypedDict):
    graph: str
    region: str
    other: str
    difference: str


class Event(TypedDict):
    """A fallback, a graph break, a retrace, or a block that was or was not traced once."""

    kind: str
    where: str
    reason: str
    source: Source | None
    count: int


class HistoryRow(TypedDict):
    call: int | None
    kind: str
    where: str
    reason: str
    source: Source | None


class GraphData(TypedDict):
    name: str
    #: Its arguments with their dtypes and shapes, which tell it from the model's other graphs.
    takes: str


class Finding(TypedDict):
    """Something that costs time, and what to do about it. ``advice`` may be empty."""

    kind: str
    urgent: bool
    what: str
    source: Source | None
    advice: str


class ReportData(TypedDict):
    format: int
    #: The device that a plan is for; None for a model that ran.
    planned: str | None
    pipeline: list[str]
    stats: dict[str, int]
    findings: list[Finding]
    regions: list[RegionData]
    steps: list[StepData]
    captures: list[CaptureData]
    sharing: list[Sharing]
    near_matches: list[NearMatch]
    events: list[Event]
    passes: list[PassData]
    graphs: list[GraphData]
    history: list[HistoryRow]


def checked(data: Any) -> ReportData:
    """``data``, if it is a report. Fields that a later release added are let through."""
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is int and version > FORMAT:
        raise ArtifactError(
            f"The report has format {version}, and this release reads {FORMAT}. Upgrade torchquilt."
        )
    if isinstance(data, dict):
        data = {"graphs": [], "history": [], **data}  # the first release wrote neither
    if (fault := _fault(data, ReportData)) is not None:
        raise ArtifactError(f"The report is damaged: report{fault} is missing or of a wrong type.")
    report: ReportData = data
    return report


_fields = cache(get_type_hints)


def _fault(value: Any, kind: Any) -> str | None:
    """The path to the first part of ``value`` that is not as ``kind`` says."""
    origin, args = get_origin(kind), get_args(kind)
    parts: list[tuple[object, Any, Any]]
    if is_typeddict(kind) and isinstance(value, dict):
        parts = [(key, value.get(key, ...), inner) for key, inner in _fields(kind).items()]
    elif origin is dict and isinstance(value, dict):
        parts = [(key, item, args[1]) for key, item in value.items()]
    elif origin is list and isinstance(value, list):
        parts = [(index, item, args[0]) for index, item in enumerate(value)]
    else:
        return None if _is_scalar_of(value, kind) else ""
    for key, item, inner in parts:
        if (fault := _fault(item, inner)) is not None:
            return f"[{key!r:.40}]{fault}"
    return None


def _is_scalar_of(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if isinstance(kind, types.UnionType) or get_args(kind)[1:] == (types.NoneType,):
        return any(_fault(value, option) is None for option in get_args(kind))
    if type(value) in (int, float) and kind in (float, type(value)):
        return abs(value) < 2**63 and math.isfinite(value)
    return type(value) is kind
