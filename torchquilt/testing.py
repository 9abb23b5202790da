"""The test kit for authors of passes and drivers.

In every function, ``inputs`` is a tensor, a tuple of arguments, a dict of keyword arguments, or a
function that returns a fresh one of these. A module is copied first, and inputs are never changed.
"""

from importlib import import_module
from typing import Any, cast

from torchquilt.compiled import Compiled, compile
from torchquilt.errors import QuiltError
from torchquilt.plugins.registry import Transforms, pipeline_of
from torchquilt.plugins.testing import culprit, text
from torchquilt.plugins.testing.culprit import Culprit
from torchquilt.plugins.testing.drivers import DriverConformance
from torchquilt.plugins.testing.oracle import Trial, calls_of
from torchquilt.plugins.testing.text import GraphText, program_text

__all__ = [
    "Culprit",
    "DriverConformance",
    "GraphText",
    "assert_matches_eager",
    "before_and_after",
    "find_culprit",
    "program_text",
]
_NEED_HYPOTHESIS = ("KINDS", "RandomCuts", "RandomProgram", "cuts", "programs", "stacks")


def assert_matches_eager(
    model: Any,
    inputs: Any,
    transforms: Transforms = None,
    *,
    calls: int = 5,
    gradients: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
) -> Compiled:
    """Assert that ``transforms`` keep all that eager does, over ``calls`` calls.

    Compares outputs, gradients, inputs and buffers after each call, and the random state. With
    ``gradients=False`` the calls run under ``no_grad``. A failure names the pass and region at
    fault. Returns the compiled copy, to assert more about.
    """
    __tracebackhide__ = True
    trial = Trial(model, calls_of(inputs, calls), gradients, rtol, atol)
    pipeline, expected = pipeline_of(transforms), trial.eager()
    fast, found = trial.compiled(compile, pipeline)
    if difference := trial.difference(found, expected):
        raise AssertionError(str(culprit.find(compile, trial, pipeline) or difference))
    for reason, line, failed in fast._dispatcher.tracer.skipped.values():
        if failed:
            where = f" ({line})" if line else ""
            raise AssertionError(f"The model ran eagerly, so no pass was tested: {reason}{where}")
    if not fast.stats.traces:
        raise AssertionError("Nothing was traced, so no pass was tested.")
    return cast(Compiled, fast)


def find_culprit(
    model: Any,
    inputs: Any,
    transforms: Transforms = None,
    *,
    calls: int = 5,
    gradients: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
) -> Culprit | None:
    """The first pass, and its first region, to differ from eager; None if the result is right."""
    trial = Trial(model, calls_of(inputs, calls), gradients, rtol, atol)
    return culprit.find(compile, trial, pipeline_of(transforms))


def before_and_after(
    model: Any, inputs: Any, transforms: Transforms, *, gradients: bool = False
) -> GraphText:
    """The graphs of one call as text, before and after ``transforms``.

    REWRITE passes show the torch-level graphs, and later ones the ATen graphs with their regions.
    """
    trial = Trial(model, calls_of(inputs, 1), gradients)
    return text.around(compile, trial, pipeline_of(transforms))


def __getattr__(name: str) -> Any:
    if name not in _NEED_HYPOTHESIS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module("torchquilt.plugins.testing.strategies"), name)
    except ModuleNotFoundError as error:
        message = f"torchquilt.testing.{name} needs Hypothesis: pip install 'torchquilt[testing]'."
        raise QuiltError(message) from error
