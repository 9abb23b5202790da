"""Errors that say which pass went wrong, from which package, on which graph and at which line."""

import inspect
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from torch.fx import Node

from torchquilt._compat import dynamo
from torchquilt.errors import QuiltError, TransformError
from torchquilt.regions.program import Program
from torchquilt.regions.source import SourceLine, source_of, users_line
from torchquilt.transforms.toolkit.transform import Transform
from torchquilt.transforms.toolkit.verify import InvalidGraph

_STDLIB = inspect.getfile(contextmanager)


@contextmanager
def blamed(transform: Transform, program: Program) -> Iterator[None]:
    """Make whatever goes wrong inside the fault of ``transform``."""
    try:
        yield
    except InvalidGraph as fault:
        line = fault.node and source_of(fault.node)
        raise TransformError(
            f"{describe(transform)} left {program.name} invalid: {fault}"
            f"{f' ({line})' if line else ''}. The pass is at {defined_at(transform)}."
            + _dump(program)
        ) from fault.__cause__
    except Exception as error:
        if isinstance(error, QuiltError) and type(error) is not TransformError:
            error.add_note(f"Raised while {transform.name} ran on {program.name}.")
            raise
        kind = "" if isinstance(error, TransformError) else f"{type(error).__name__}: "
        raise TransformError(
            f"{describe(transform)} failed on {program.name} {_place(transform, error)}: "
            f"{kind}{error}{_dump(program)}"
        ) from error


@contextmanager
def blamed_for_edits(passes: Sequence[Transform], traced: Program) -> Iterator[None]:
    """Make a failure to lower ``traced`` an error of the ``passes`` that edited it, if any did.

    The model would otherwise run as Python, without their edits.
    """
    try:
        yield
    except (QuiltError, dynamo.exc.RestartAnalysis):
        raise
    except Exception as error:
        ran = zip(passes, traced.history, strict=False)
        editors = [describe(each) for each, record in ran if record.diff or record.matches]
        if not editors:
            raise
        cause = getattr(error, "inner_exception", error)
        raise TransformError(
            f"{traced.name} cannot go through autograd as {' and '.join(editors)} left it. "
            f"{type(cause).__name__}: {str(cause).strip()}{_dump(traced)}"
        ) from error


def describe(transform: Transform) -> str:
    """The pass and its package: ``FuseNorm (from quilt-norms, quilt_norms.passes)``."""
    module = str(getattr(transform.author(), "__module__", "?"))
    top = module.partition(".")[0]
    if top == "torchquilt":
        return f"{transform.name} (from torchquilt)"
    # An editable install lists no files, but it does list its entry points.
    entries = metadata.entry_points(group="torchquilt")
    packages = [
        each.dist.name for each in entries if each.dist and each.module.split(".")[0] == top
    ]
    packages = packages or list(metadata.packages_distributions().get(top, ()))
    return f"{transform.name} (from {', '.join(dict.fromkeys([*packages[:1], module]))})"


def defined_at(transform: Transform) -> SourceLine | str:
    """Where the code of the pass starts."""
    author = transform.author()
    code = getattr(getattr(author, "apply", author), "__code__", None)
    return SourceLine(code.co_filename, code.co_firstlineno) if code else "an unknown line"


def _dump(program: Program) -> str:
    dumped = (getattr(each, "before", {}).get(program.name) for each in program.scope.observers)
    path = next(filter(None, dumped), None)
    return f"\nThe graph before this pass is in {path}." if path else ""


def _place(transform: Transform, error: Exception) -> str:
    """The author's line that raised, and the model's line that the pass was working on."""
    frames = list(traceback.walk_tb(error.__traceback__))
    lines = [SourceLine(frame.f_code.co_filename, line) for frame, line in frames]
    module = inspect.getmodule(transform.author())
    own = [line for line in lines if line.file == getattr(module, "__file__", None)]
    # A built-in pass fails in the code that the user gave it, if it was given any.
    ours = f"{Path(__file__).parents[2]}{os.sep}"
    theirs = [line for line in own if not line.file.startswith(ours)]
    others = [line for line in lines[1:] if not line.file.startswith((ours, _STDLIB))]
    place = f"at {users_line(theirs or others or lines)}"
    for frame, _ in reversed(frames):
        values: list[Any] = [frame.f_locals.get("node"), *frame.f_locals.values()]
        for node in (value for value in values if type(value) is Node):
            if line := source_of(node):
                return f"{place}, near '{node.name}' ({line})"
    return place
