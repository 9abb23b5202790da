"""The sections of a report, drawn from its data alone."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torchquilt.views import history
from torchquilt.views.document import Block, Callout, Code, Facts, Grid, Page, Paragraph, Section
from torchquilt.views.findings import alike
from torchquilt.views.folding import folded, labels, names
from torchquilt.views.picture import Picture, state_word
from torchquilt.views.schema import (
    CaptureData,
    PassData,
    PortData,
    RegionData,
    ReportData,
    Sharing,
)
from torchquilt.views.wording import (
    counted,
    duration,
    grouped,
    numbered,
    place,
    size,
    some,
    without_numbers,
)

_MAX_FINDINGS, _MAX_DIFFS, _MAX_MASKS = 8, 12, 12


def report_page(data: ReportData) -> Page:
    """Everything that ``explain()`` says."""
    title = f"Plan for {data['planned']}" if data["planned"] else "Report"
    blocks = [
        *callouts(data, _MAX_FINDINGS),
        overview(data),
        picture(data),
        Section("Graphs", [graphs_grid(data)], folded=len(data["graphs"]) < 2),
        regions_section(data, folded=False),
        Section("Why the graph was cut", [_cuts(data)]),
        Section("Why work was not captured", [_plain(data), _events(data, "fallback")]),
        Section("What was traced, and why again", [_events(data, "retrace")]),
        Section("Captures", [captures_grid(data["captures"])]),
        Section("History", history.blocks([] if data["planned"] else data["history"]), True),
        Section("Shared code", _sharing(data)),
        Section("Copied per call", _copies(data), folded=not data["planned"]),
        Section("Passes", passes(data["passes"]), folded=True),
    ]
    return Page(f"{title}: {headline(data)}", blocks)


def headline(data: ReportData) -> str:
    """``34 regions (3 distinct) in 1 graph: 33 captured, 1 plain``."""
    regions = data["regions"]
    if not regions:
        return "no graphs"
    graphs, distinct = (len({region[key] for region in regions}) for key in ("graph", "code"))
    states = Counter(state_word(region["state"], bool(data["planned"])) for region in regions)
    return (
        counted(len(regions), "region")
        + f" ({distinct:,} distinct)" * (distinct < len(regions))
        + f" in {counted(graphs, 'graph')}; "
        + ", ".join(f"{count:,} {state}" for state, count in states.items())
    )


def callouts(data: ReportData, limit: int) -> list[Block]:
    """The most important findings."""
    found = data["findings"]
    blocks: list[Block] = [
        Callout(each["urgent"], each["what"], place(each["source"], code=True), each["advice"])
        for each in found[:limit]
    ]
    if len(found) > limit:
        blocks.append(Paragraph(f"… and {len(found) - limit:,} more in explain().findings"))
    return blocks or [Paragraph("Nothing needs attention.")]


def overview(data: ReportData) -> Facts:
    """The passes, the counters and the bytes."""
    stats = ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in data["stats"].items())
    held = sum(capture["bytes"] for capture in data["captures"])
    copies = [
        f"{size(sum(s['copied_in'] for s in steps))} in and "
        f"{size(sum(s['copied_out'] for s in steps))} out for {steps[0]['name'].rpartition('.')[0]}"
        for steps in grouped(data["steps"], lambda step: step["name"].rpartition(".")[0])
    ]
    return Facts(
        [
            ("passes", " → ".join(data["pipeline"]) or "none"),
            ("counters", "" if data["planned"] else stats),
            ("capture memory", size(held) if data["captures"] else ""),
            ("copied per call", some(copies, 4)),
        ]
    )


def letters(sharing: Sequence[Sharing]) -> dict[str, str]:
    """``A``, ``B``, ... for each code that several regions share."""
    return {each["code"]: _letter(index) for index, each in enumerate(sharing)}


def _letter(index: int) -> str:
    return (_letter(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def picture(data: ReportData) -> Picture:
    """The quilt."""
    takes = {graph["name"]: graph["takes"] for graph in data["graphs"]}
    return Picture(data["regions"], letters(data["sharing"]), bool(data["planned"]), takes)


def graphs_grid(data: ReportData) -> Grid:
    """What each graph takes."""
    return Grid(["graph", "takes"], [[each["name"], each["takes"]] for each in data["graphs"]])


def regions_section(data: ReportData, *, folded: bool) -> Section:
    """The table beside the picture."""
    grid = regions_grid(data["regions"], letters(data["sharing"]), bool(data["planned"]))
    return Section("Regions", [grid], folded)


def regions_grid(
    regions: Sequence[RegionData], codes: Mapping[str, str], planned: bool = False
) -> Grid:
    """A row per region, with repeats folded."""
    rows = [
        [
            names(slot),
            f"× {len(slot)}" if len(slot) > 1 else "",
            labels(slot),
            slot[0]["ops"],
            codes.get(slot[0]["code"]),
            slot[0]["compiler"] or ("" if planned else "ATen"),
            state_word(slot[0]["state"], planned),
            place(slot[0]["source"]),
        ]
        for folds in folded(regions).values()
        for fold in folds
        for slot in fold.slots
    ]
    return Grid(["region", "", "contains", "ops", "shared", "runs as", "state", "source"], rows)


def ports_grid(ports: Sequence[PortData], *, fold: bool = False) -> Grid:
    """A row per port, or with ``fold`` one for ports that differ only in a layer's number."""
    groups = [[port] for port in ports]
    if fold:
        groups = grouped(ports, lambda p: str({**p, "name": without_numbers(p["name"])}))
        groups.sort(key=lambda group: group[0]["static"] is not False)
    rows = [
        [
            numbered([each["name"] for each in group]),
            port["origin"] + ", changed in place" * port["mutated"],
            f"[{', '.join(map(str, port['shape']))}]" if port["dtype"] else "scalar",
            port["dtype"],
            port["device"],
            size(port["bytes"]) if port["dtype"] else "",
            {True: "static", False: "copied", None: ""}[port["static"]],
            port["reason"],
        ]
        for group in groups
        for port in group[:1]
    ]
    return Grid(["name", "origin", "shape", "dtype", "device", "size", "mask", "why"], rows)


def captures_grid(captures: Sequence[CaptureData]) -> Grid:
    """A row per capture."""
    rows = [
        [each["step"], f"{each['replays']:,}", size(each["bytes"]), each["key"], each["reason"]]
        for each in captures
    ]
    return Grid(["regions", "replays", "memory", "key", "captured again because"], rows)


def _cuts(data: ReportData) -> Grid:
    rows = [
        [numbered([e["where"] for e in group]), place(group[0]["source"]), group[0]["reason"]]
        for group in alike(data["events"], "break")
    ]
    cut = (region for region in data["regions"] if region["cut"])
    for group in grouped(cut, lambda region: (without_numbers(region["cut"]), region["graph"])):
        why = numbered([region["cut"] for region in group])
        rows.append([names(group), some((place(r["source"]) for r in group), 1), why])
    return Grid(["where", "source", "why"], rows)


def _plain(data: ReportData) -> Grid:
    plain = (r for r in data["regions"] if r["state"] == "plain" and r["reason"])
    groups = grouped(plain, lambda r: (r["reason"], r["blocked"] and place(r["source"])))
    rows = [[names(g), place(g[0]["source"]) * g[0]["blocked"], g[0]["reason"]] for g in groups]
    return Grid(["region", "source", "why"], rows)


def _events(data: ReportData, *kinds: str) -> Grid:
    rows = [
        [
            kind,
            numbered([event["where"] for event in group]),
            f"{sum(event['count'] for event in group):,}",
            place(group[0]["source"]),
            group[0]["reason"],
        ]
        for kind in kinds
        for group in alike(data["events"], kind)
    ]
    return Grid(["event", "where", "times", "source", "why"], rows)


def _sharing(data: ReportData) -> list[Block]:
    codes = letters(data["sharing"])
    shared = [
        [
            codes[each["code"]],
            len(each["regions"]),
            numbered(each["regions"]),
            numbered(each["sites"]),
        ]
        for each in data["sharing"]
    ]
    near = [
        [each["graph"], each["region"], each["other"], each["difference"]]
        for each in data["near_matches"]
    ]
    noted = [(region, *note) for region in data["regions"] for note in region["notes"].items()]
    notes = [
        [names([region for region, *_ in group]), *group[0][1:]]
        for group in grouped(noted, lambda note: (note[0]["graph"], note[1:]))
    ]
    return [
        Grid(["shared", "count", "regions", "call sites"], shared),
        Grid(["graph", "block", "nearly matches", "first difference"], near),
        _events(data, "block", "block refused"),
        Section("What passes say of each region", [Grid(["region", "pass", "note"], notes)], True),
    ]


def _copies(data: ReportData) -> list[Block]:
    steps = sorted(data["steps"], key=lambda step: -step["copied_in"] - step["copied_out"])
    rows = [
        [
            step["name"],
            size(step["copied_in"]),
            size(step["copied_out"]),
            sum(port["static"] is True for port in step["inputs"]),
            some((port["name"] for port in step["inputs"] if port["static"] is False), 4),
        ]
        for step in steps
    ]
    masks = [
        Section(f"Inputs of {step['name']}", [ports_grid(step["inputs"], fold=True)], True, planned)
        for planned in [bool(data["planned"])]
        for step in steps[:_MAX_MASKS]
    ]
    return [Grid(["regions", "in", "out", "static inputs", "copied inputs"], rows), *masks]


def passes(records: Sequence[PassData]) -> list[Block]:
    """What each pass did to each graph: a table, then the diffs."""
    rows = [
        [
            each["graph"],
            each["transform"],
            duration(each["seconds"]),
            each["matches"],
            _changed_lines(each["diff"]),
            f"{each['regions_before']} → {each['regions_after']}"
            * (each["regions_before"] != each["regions_after"]),
            "; ".join(each["notes"]),
        ]
        for each in records
    ]
    diffs = [
        Section(f"{each['transform']} on {each['graph']}", [Code(each["diff"], True, 120)], True)
        for each in records
        if each["diff"]
    ]
    columns = ["graph", "pass", "time", "matches", "lines", "regions", "notes"]
    return [Grid(columns, rows), *diffs[:_MAX_DIFFS]]


def _changed_lines(diff: str) -> str:
    marks = Counter(line[:1] for line in diff.splitlines() if not line.startswith(("+++", "---")))
    return diff and f"+{marks['+']} −{marks['-']}"
