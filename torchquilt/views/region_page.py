"""The pages of a region and of a capture."""

from collections.abc import Sequence
from typing import Any

from torchquilt.regions.region import Region
from torchquilt.runners.capture import Capture
from torchquilt.views import listing, sections
from torchquilt.views.advice import advice_for
from torchquilt.views.document import Block, Callout, Code, Facts, Grid, Page, Paragraph, Section
from torchquilt.views.gather import describe
from torchquilt.views.op_picture import OpPicture
from torchquilt.views.picture import state_word
from torchquilt.views.replays import Replays, capture_data, port_data
from torchquilt.views.schema import PortData
from torchquilt.views.wording import counted, numbered, place, size


def region_page(region: Region) -> Page:
    """Where it came from, what goes in and out, what runs, and its captures."""
    replays = Replays.around(region)
    [data] = describe([region], replays)
    inputs, outputs = list(map(port_data, region.inputs)), list(map(port_data, region.outputs))
    captures = list(map(capture_data, replays.of(region)))
    facts = [
        ("ops", data["ops"]),
        ("state", ": ".join(filter(None, [state_word(data["state"], False), data["reason"]]))),
        ("runs as", region.compiler or "ATen ops"),
        ("cut because", region.cut),
        ("backward of", numbered(region.forward)),
        ("joins", numbered([part.name for part in region.parts])),
        ("fingerprint", region.fingerprint),
        *data["notes"].items(),
    ]
    line, advice = place(data["source"], code=True), advice_for(data["reason"], data["source"])
    modules = [[call.path, call.type_name] for call in region.modules if call.path]
    lines = [[str(each), each.code] for each in region.source]
    blocks: list[Block] = [
        *([Callout(True, f"Not captured: {data['reason']}.", line, advice)] * data["blocked"]),
        Facts(facts),
        Section(f"Inputs: {_summary(inputs)}", [sections.ports_grid(inputs)]),
        Section("Outputs", [sections.ports_grid(outputs)], folded=len(outputs) > 4),
        Section("Captures", [sections.captures_grid(captures)]),
        Section("Picture", [OpPicture(region)]),
        Section("Modules", [Grid(["module", "class"], modules)], folded=True),
        Section("Source lines", [Grid(["line", "text"], lines)], folded=True),
        Section("Graph", [Code(listing.of_region(region))], True, in_text=False),
        Section("Generated code", [Code(region.code or "", limit=1500)], True, in_text=False),
        Paragraph("See also .graph_module, .code, .example_inputs() and .to_records()."),
    ]
    return Page(f"Region {region.name}: {data['label']}", blocks)


def capture_page(capture: Capture) -> Page:
    """Its key, its counters, and how it takes each input."""
    inputs = capture_ports(capture)
    facts = [
        ("key", capture.key),
        ("why", capture.reason),
        ("replays", f"{capture.replays:,}"),
        ("memory", size(capture.bytes)),
        ("copied per call", size(capture.copied_bytes)),
    ]
    ports = Section(f"Inputs: {_summary(inputs)}", [sections.ports_grid(inputs, fold=True)])
    return Page(f"Capture of {capture.region.name}", [Facts(facts), ports])


def capture_ports(capture: Capture) -> list[PortData]:
    """The region's inputs under this capture's mask, which may differ from the latest one's."""
    ports = list(map(port_data, capture.region.inputs))
    for port, static in zip(ports, capture.static_mask, strict=True):
        if port["static"] not in (None, static):
            port["static"], port["reason"] = static, "as it was when this capture was made"
    return ports


def port_records(region: Region) -> list[dict[str, Any]]:
    """A record per input, then one per output."""
    sides = {"input": region.inputs, "output": region.outputs}
    return [
        {"region": region.name, "side": side, **port_data(port)}
        for side, ports in sides.items()
        for port in ports
    ]


def _summary(ports: Sequence[PortData]) -> str:
    copied = [port["bytes"] for port in ports if port["static"] is False]
    if not (static := sum(port["static"] is True for port in ports)) and not copied:
        return counted(len(ports), "value")
    total = None if None in copied else sum(filter(None, copied))
    return f"{static:,} static, {len(copied):,} copied" + f" ({size(total)})" * bool(copied)
