"""Cut a program around what cannot be captured, and find the runs that replay as one."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from torch.fx import Node

from torchquilt.regions.partition import partition
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.regions.source import source_of
from torchquilt.runners.policy import decoding, growth
from torchquilt.runners.policy.reasons import NO_LAUNCH
from torchquilt.runners.policy.verdicts import Verdicts, launches

#: The key of ``region.data`` that holds a region's verdict.
VERDICT = "capture"
#: The key of ``region.data`` under which any pass may give a reason to keep it out of captures.
NO_CAPTURE = "no_capture"


def cut(program: Program, veto: Callable[[Node], str | None], drivers: Container[str]) -> None:
    """Part the nodes that run plain from the others, and give every region its verdict."""
    growing = dict.fromkeys(growth.growing_work(program), growth.REASON)
    nodes = program.graph_module.graph.nodes
    verdicts = Verdicts(nodes, lambda node: veto(node) or growing.get(node), drivers)
    main = next(iter(verdicts.devices.values()), None)
    labels = {node: f"it runs on {at}" for node, at in verdicts.devices.items() if at != main}
    labels.update(verdicts.reasons)
    if labels:
        partition(program, labels.get, _why_cut)
    for region in program.regions.values():
        region.data[VERDICT] = _verdict(region, verdicts)
    runs(list(program.regions.values()))
    decoding.mark(program)


def _why_cut(reason: Any) -> str:
    return "next to work that cannot be captured" if reason is None else f"kept apart: {reason}"


def _verdict(region: Region, verdicts: Verdicts) -> dict[str, Any]:
    refused = [node for node in region.nodes if node in verdicts.reasons]
    if refused:
        return _plain(verdicts.reasons[refused[0]], source_of(refused[0]))
    devices = {str(verdicts.devices[n]) for n in region.nodes if n in verdicts.devices}
    if len(devices) > 1:
        return _plain(f"it works on {' and '.join(sorted(devices))}", _first_line(region))
    return {
        "captured": True,
        "reason": "every op in it can be captured",
        "source": None,
        "device": next(iter(devices), None),
        "launches": any(launches(node) for node in region.nodes if node in verdicts.devices),
    }


def _plain(reason: str, source: Any) -> dict[str, Any]:
    return {"captured": False, "reason": reason, "source": str(source) if source else None}


def _first_line(region: Region) -> Any:
    return next(filter(None, map(source_of, region.nodes)), None)


def runs(regions: Sequence[Region]) -> list[list[Region]]:
    """The longest runs of capturable ``regions`` on one device. Updates the others' verdicts."""
    found: list[list[Region]] = [[]]
    device = None
    for region in regions:
        if reason := region.data.get(NO_CAPTURE):
            region.data[VERDICT] = _plain(str(reason), _first_line(region))
        verdict = region.data[VERDICT]
        here = verdict.get("device")
        if not verdict["captured"] or (here and device and here != device):
            found.append([])
            device = None
        if verdict["captured"]:
            found[-1].append(region)
            device = here or device
    for run in found:
        if not any(map(has_work, run)):
            for region in run:
                region.data[VERDICT] = _plain(NO_LAUNCH, _first_line(region))
    return [run for run in found if any(map(has_work, run))]


def has_work(region: Region) -> bool:
    """Whether a capturable region launches anything."""
    return bool(region.data[VERDICT].get("launches"))
