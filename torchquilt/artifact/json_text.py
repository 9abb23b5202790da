"""JSON whose nesting is bounded, so that nothing which walks it can run out of stack."""

import itertools
import json
from typing import Any

MAX_DEPTH = 200

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_UNSTRUCTURED = bytes(set(range(256)) - set(b'"[{]}'))


def parse(text: bytes) -> Any:
    """The value of UTF-8 ``text``. Raises ``ValueError`` if it is not JSON, or is too deep."""
    check_depth(text)
    return json.loads(text.decode())


def check_depth(text: bytes) -> None:
    """Count the brackets outside strings. The parser itself would recurse."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotes in a row enclose nothing, or end one string and begin the next.
    marks = unescaped.translate(_STEPS, _UNSTRUCTURED).replace(b'""', b"")
    steps = memoryview(b"".join(marks.split(b'"')[::2])).cast("b")
    if (depth := max(itertools.accumulate(steps), default=0)) > MAX_DEPTH:
        raise ValueError(f"it is nested {depth} deep, and the limit is {MAX_DEPTH}")
