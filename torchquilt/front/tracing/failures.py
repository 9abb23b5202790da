"""Say why a function could not be traced, and whose fault that is."""

import os
import sysconfig
import traceback
from typing import NamedTuple

from torchquilt._compat import dynamo
from torchquilt.errors import QuiltError
from torchquilt.front.tracing.frame import line_of, summary
from torchquilt.regions.source import SourceLine

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
#: In a checkout the lower layers are links, and a traceback may name either end.
_OURS = tuple(
    os.path.join(folder, "")
    for layer in ("", "regions", "runners", "transforms", "plugins")
    for folder in (os.path.join(_PACKAGE, layer), os.path.realpath(os.path.join(_PACKAGE, layer)))
)
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ", "<string>")


class Unguardable(Exception):
    """The trace read a value that no guard can hold on to."""


class Skipped(NamedTuple):
    """Why a function runs as Python, and where. No reason: it computes nothing."""

    reason: str
    line: SourceLine | None
    #: Whether this is a fault, which deserves a warning, and not a known limit of Dynamo.
    failed: bool = False


def skipped_for(error: Exception, *, fullgraph: bool) -> Skipped:
    """What to record of an error in a trace. One that the user must see is raised."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, QuiltError):
        raise cause from cause.__cause__
    reason, line = summary(cause), line_of(getattr(error, "real_stack", None))
    if isinstance(error, dynamo.exc.SkipFrame):
        return Skipped("", line)
    if isinstance(error, dynamo.exc.Unsupported):
        # An error that the model raises is no graph break. Python will raise it again.
        if fullgraph and not isinstance(error.__cause__, dynamo.exc.ObservedException):
            raise QuiltError(
                f"fullgraph=True, but the graph breaks at {line}: {reason} "
                "Change that line, or leave out fullgraph=True."
            ) from error
        return Skipped(reason, line)
    what = "tracing failed"
    if place := _our_line(cause):
        kind = type(cause).__name__
        what = f"a bug in torchquilt at {place} stopped the trace; please report it: {kind}"
    return Skipped(f"{what}: {reason}", line, failed=True)


def _our_line(error: BaseException) -> SourceLine | None:
    """The line that raised ``error`` by accident, or had the standard library do so, if ours."""
    if isinstance(error, Unguardable):
        return None
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.startswith(_OURS):
            return SourceLine(frame.filename, frame.lineno or 0)
        if not frame.filename.startswith(_STANDARD) or "-packages" in frame.filename:
            return None
    return None
