"""The reasons of fallbacks and evictions. Each stays the same from call to call, to warn once."""

from typing import Any

from torchquilt.errors import QuiltError
from torchquilt.runners.driver import Uncapturable

CHANGING = (
    "its shapes or numbers keep changing, so it captures only those that keep coming back; "
    "tq.Buckets makes them repeat"
)
FIRST = "the first capture of this region"
NO_LAUNCH = "it only takes views or computes sizes, which launches nothing"
KEPT = "the caller kept a result that it had been lent, so such results are now copied"
GRADIENTS_KEPT = "gradients stay in use for longer than before, so they now have other memory"
IN_THE_WAY = "something that is still in use lies in its memory"
OVER_COUNT = "max_captures was reached, and it was the least recently used"
OVER_BYTES = "the captures took more memory than they may"
MEMORY_NEEDED = "other work needed its memory"
OUTGROWN = "an input that it used in place has moved"
LENDER_DROPPED = "the capture whose results it read was evicted"
CLEARED = "the captures were cleared"
FORKED = "the process forked during a replay"


def full(limit: int, regions: int) -> str:
    """For a call that could be captured only in place of a capture that is in steady use."""
    need = f"it has {regions} regions to capture" if regions > limit else "it needs more captures"
    return f"{need}, and max_captures is {limit}, so the rest run plain; raise max_captures"


def too_large(max_bytes: int | None) -> str:
    """For a capture that does not fit."""
    if max_bytes is None:
        return (
            "its capture would take memory that the rest of the program may need; "
            "CUDAGraphRunner(max_bytes=...) allows more"
        )
    return f"its capture does not fit in max_bytes={max_bytes:,}, or in the device's free memory"


def failure(error: Exception) -> str:
    """For a capture that raised."""
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, Uncapturable | QuiltError):
        return message
    return f"capturing it failed: {type(error).__name__}: {message}"


def declined(returned: Any) -> str:
    """For a subclass's ``capture`` that gave no capture."""
    if returned is None:
        return "the runner's capture method declined it"
    return f"capture() returned a {type(returned).__name__}, not what super().capture() does"


def unusable(region: str, error: Exception) -> str:
    """The error when a failed capture has spoilt the device."""
    return (
        f"Capturing {region} failed. {error}. Restart the process, and keep the op at fault out "
        "of captures: override can_capture in a subclass of the runner."
    )
