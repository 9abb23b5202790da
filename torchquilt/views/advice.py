"""What a user can do about a reason. An edit is advised only for a line of their own."""

import re

from torchquilt.views.schema import Source

_LIBRARY = re.compile(r"[\\/](?:site|dist)-packages[\\/](\w+)")

#: Edits to the line at fault, by the first pattern that a reason matches.
_EDITS = (
    (r"`print`|\blogging\b|\blogger\b", "Move the printing or logging out of the compiled code."),
    (
        r"\.item\(\)|\btolist\b|generic_jump|data-dependent branch|known only once the graph",
        "Keep the value in a tensor (torch.where in place of `if`), or read it after the call.",
    ),
    (
        r"shape depends on|dynamic shape operator",
        "Keep shapes fixed: multiply by a mask or use torch.where, in place of selecting.",
    ),
    (
        r"moves data between|runs on the cpu",
        "Make the tensor on the model's device (device=x.device), or move it outside the call.",
    ),
    (r"waits for the device|collective", "Move this op to the start or end of the compiled code."),
    (r"generator of its own", "Use the default generator, and seed it with torch.manual_seed."),
)
#: Changes to how the model is compiled or called, which need no edit to it.
_CHOICES = (
    (r"runs beside the graph", "The result is the same. docs/training.md says what joins a graph."),
    (r"at the unpadded size", "Buckets(same_dropout=False) captures it, with other masks."),
    (r"^tracing failed", "Set the torchquilt logger to INFO to see the traceback."),
    (r"evicted", "Raise max_captures, or pad inputs to a few sizes with tq.Buckets."),
    (r"keep changing|changed from \w+\[", "Pad to a few sizes with tq.Buckets."),
    (r"\bmoved$|keeps moving", "Name the tensor in copied=, or if you replace it, use copy_."),
    (r"still in use", "Run each backward before the next forward, or use torch.no_grad()."),
    (
        r"expected (\w+)(\[[^]]*\])(?!.*got \1\2).*got \1\[",
        "After one change a size is dynamic. dynamic=True traces it so from the start.",
    ),
    (
        r"grad.*expected|training.*expected",
        "That is usual, once for each mode that the model runs in.",
    ),
)


def library_of(source: Source | None) -> str | None:
    """The installed package that ``source`` is in, if it is in one."""
    found = source and _LIBRARY.search(source["file"])
    return found[1] if found else None


def advice_for(reason: str, source: Source | None, *, edit: str = "", choice: str = "") -> str:
    """What to do about ``reason``. ``edit`` and ``choice`` are for one that is not known."""
    library = library_of(source)
    known = (*(() if library else _EDITS), *_CHOICES)
    if advice := next((text for pattern, text in known if re.search(pattern, reason, re.I)), None):
        return advice
    if library and not choice:
        return f"The line is in {library}, so leave it. tq.profile shows what it costs."
    return choice or edit
