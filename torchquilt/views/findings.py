"""What a report opens with: what costs the most, and what to do about it."""

from collections.abc import Iterable, Iterator

from torchquilt.views.advice import advice_for, library_of
from torchquilt.views.schema import Event, Finding, ReportData, Source
from torchquilt.views.wording import counted, grouped, numbered, size, some, without_numbers

#: Copying more than this per call is worth a user's attention.
MANY_BYTES = 1 << 20


def alike(events: Iterable[Event], kind: str) -> list[list[Event]]:
    """The events of one kind, in groups with one cause, the most frequent first."""
    chosen = (event for event in events if event["kind"] == kind)
    groups = grouped(chosen, lambda event: (event["reason"], str(event["source"])))
    return sorted(groups, key=lambda group: -sum(event["count"] for event in group))


def findings(data: ReportData) -> list[Finding]:
    """Most important first: slow calls, then cuts in the replay, then repeated work."""
    found = [
        *_events(data, "stopped"),
        *_events(data, "cpu stand-in"),
        *_events(data, "fallback"),
        *_events(data, "break"),
        *_uncaptured(data),
        *_retraces(data),
        *_recaptures(data),
        *_events(data, "guess"),
        *_idle_passes(data),
        *_copies(data),
        *[*_events(data, "block refused")][:1],
        *_near_matches(data),
        *_progress(data),
    ]
    return sorted(found, key=lambda finding: not finding["urgent"])


def _finding(
    kind: str, urgent: bool, what: str, advice: str, source: Source | None = None
) -> Finding:
    what = what.rstrip(".") + "."
    return Finding(kind=kind, urgent=urgent, what=what, source=source, advice=advice)


_EVENTS = {
    "stopped": (
        "The plan covers only the start of the call",
        "Keep the value in a tensor, or plan each part of the model alone.",
    ),
    "guess": (
        "The plan does not know the values that this line reads",
        "Real values may take another branch, or give other sizes.",
    ),
    "cpu stand-in": (
        "The plan takes every CPU tensor for a CUDA one",
        "So it shows no work on the host and no copy to it. Look for those on a GPU.",
    ),
    "fallback": (
        "{where} ran the slow way {times}",
        "The results were right. CUDAGraphRunner(strict=True) raises at the call that causes it.",
    ),
    "break": (
        "Tracing stopped in {where}, so Python runs between graphs on every call",
        "Rewrite that line with tensor ops, or move it out. fullgraph=True gives the whole error.",
    ),
    "block refused": (
        "Tracing was not shared for {where}",
        "That makes the first call slower. Equal regions still share their code.",
    ),
}


def _events(data: ReportData, kind: str) -> Iterator[Finding]:
    template, otherwise = _EVENTS[kind]
    for group in alike(data["events"], kind):
        reason, count = group[0]["reason"], sum(event["count"] for event in group)
        where = numbered([event["where"] for event in group])
        what = template.format(where=where, times="once" if count == 1 else f"{count:,} times")
        advice, source = otherwise, group[0]["source"]
        if kind == "fallback":
            advice = advice_for(reason, source, choice=otherwise)
        elif kind == "break":
            advice = advice_for(reason, source, edit=otherwise)
        elif kind == "stopped" and library_of(source):
            advice = "Plan each part of the model alone."
        urgent = kind not in ("block refused", "guess")
        yield _finding(kind, urgent, f"{what}: {reason}", advice, source)


def _retraces(data: ReportData) -> Iterator[Finding]:
    again = (event for event in data["events"] if event["kind"] == "retrace")
    for group in grouped(again, lambda event: event["reason"].partition(": expected")[0]):
        last, graphs = group[-1], numbered([event["where"] for event in group])
        what = f"The model was traced again, as {graphs}, because of {last['reason']}"
        otherwise = "Each trace compiles again. If you set that value, keep it the same."
        advice = advice_for(last["reason"], last["source"], choice=otherwise)
        yield _finding("retrace", len(group) > 1, what, advice, last["source"])


def _uncaptured(data: ReportData) -> Iterator[Finding]:
    told = {event["reason"] for event in data["events"] if event["kind"] == "fallback"}
    plain = (r for r in data["regions"] if r["blocked"] and r["reason"] not in told)
    groups = grouped(plain, lambda region: str(region["source"] or region["reason"]))
    for group in sorted(groups, key=len, reverse=True):
        reason, where = group[0]["reason"], numbered([region["name"] for region in group])
        what = f"{where} {'is' if len(group) == 1 else 'are'} not captured: {reason}"
        edit = "The work around it is captured. Move it out to join them."
        advice = advice_for(reason, group[0]["source"], edit=edit)
        yield _finding("not captured", True, what, advice, group[0]["source"])


def _recaptures(data: ReportData) -> Iterator[Finding]:
    again = [capture for capture in data["captures"] if capture["reason"]]
    if any(each.startswith("Buckets(") for each in data["pipeline"]):  # one per size was asked for
        again = [capture for capture in again if " changed from " not in capture["reason"]]
    for group in grouped(again, lambda capture: capture["step"]):
        reason = group[-1]["reason"]
        what = f"{group[0]['step']} was captured again"
        what += f" {len(group)} times, last because" if len(group) > 1 else ":"
        advice = advice_for(reason, None, choice="Each capture takes memory.")
        yield _finding("recapture", len(group) > 3, f"{what} {reason}", advice)


def _idle_passes(data: ReportData) -> Iterator[Finding]:
    for runs in grouped(data["passes"], lambda record: record["transform"]):
        counts = [record["matches"] for record in runs if record["matches"] is not None]
        if counts and not any(counts):
            what = f"{runs[0]['transform']} matched nothing"
            advice = (
                "Compare what it looks for with the graph that it gets, which dump_dir= writes."
            )
            yield _finding("no match", True, what, advice)


def _copies(data: ReportData) -> Iterator[Finding]:
    for steps in grouped(data["steps"], lambda step: step["name"].rpartition(".")[0]):
        graph = steps[0]["name"].rpartition(".")[0]
        if (total := sum(step["copied_in"] for step in steps)) >= MANY_BYTES:
            ports = [port for step in steps for port in step["inputs"] if port["static"] is False]
            largest = max(ports, key=lambda port: port["bytes"] or 0)
            what = f"Each call of {graph} copies {size(total)} in, most for {largest['name']}"
            advice = "If it is the same tensor on every call, name it in CUDAGraphRunner(static=)."
            if largest["origin"] == "argument":  # the caller has no hold on anything else
                yield _finding("copy", False, what, advice)
        # No option saves the copy of a gradient, so there is nothing to advise.
        total = sum(step["copied_out"] for step in steps) * (not graph.endswith(".bwd"))
        if total >= MANY_BYTES:
            advice = 'outputs="view" saves the copy, but the next call then overwrites the results.'
            yield _finding("copy", False, f"Each call of {graph} copies {size(total)} out", advice)


def _near_matches(data: ReportData) -> Iterator[Finding]:
    # Blocks in different lists are seldom meant to be equal, nor are the ends of a backward.
    siblings = (
        near
        for near in data["near_matches"]
        if near["region"].rpartition(".")[0] == near["other"].rpartition(".")[0]
        and not near["graph"].endswith(".bwd")
    )
    for group in grouped(siblings, lambda near: without_numbers(near["difference"])):
        near = group[0]
        what = f"{some(each['region'] for each in group)} cannot share the code of {near['other']}"
        advice = "Each variant compiles once. That costs time on the first call only."
        yield _finding("near match", False, f"{what}: {near['difference']}", advice)


def _progress(data: ReportData) -> Iterator[Finding]:
    pending = sum(region["state"] == "pending" for region in data["regions"])
    if not data["regions"] and not data["events"]:
        advice = "Call the model first. Code with no tensor ops in it gives no graph."
        yield _finding("empty", False, "Nothing has been compiled", advice)
    elif pending and not data["planned"]:
        what = f"{counted(pending, 'region')} {'has' if pending == 1 else 'have'} no capture yet"
        advice = "The first call with given shapes warms up, and the second captures."
        yield _finding("pending", False, what, advice)
