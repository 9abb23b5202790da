"""Find the first pass, and the first region, that changed a result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchquilt.plugins.testing.oracle import Compile, Trial
from torchquilt.plugins.testing.strangers import Spy, Stranger, first_stranger
from torchquilt.regions.program import Program
from torchquilt.regions.source import SourceLine, source_of
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True)
class Culprit:
    """The first pass that changes a result, and the first region to show it.

    ``transform`` is None if the model differs from eager with no pass at all. ``region`` is named
    as it is with the whole pipeline's cuts, and is None if no op's value differs. ``source`` is
    the line of the first op that does.
    """

    transform: Transform | None
    region: str | None
    source: SourceLine | None
    difference: str

    def __str__(self) -> str:
        if self.transform is None:
            return f"It differs with no pass at all. {self.difference}"
        where = f", first in {self.region}" if self.region else ""
        line = f" ({self.source})" if self.source else ""
        return f"{self.transform.as_code()} changed the result{where}{line}. {self.difference}"


class Found(NamedTuple):
    """What ``search`` finds."""

    transform: Transform | None
    stranger: Stranger | None
    difference: str


def find(compile: Compile, trial: Trial, pipeline: Pipeline) -> Culprit | None:
    """The culprit among the passes of ``pipeline``. None if all of it is right."""
    expected = trial.eager()

    def attempt(passes: Sequence[Transform]) -> str | None:
        return trial.difference(trial.compiled(compile, passes)[1], expected)

    if (found := search(attempt, list(pipeline), lambda: trial.now)) is None:
        return None
    node, region = found.stranger or (None, None)
    return Culprit(found.transform, region, source_of(node) if node else None, found.difference)


def search(
    attempt: Callable[[Sequence[Transform]], str | None],
    passes: Sequence[Transform],
    call: Callable[[], int],
) -> Found | None:
    """Add the passes one by one until a result differs. None if none ever does.

    ``attempt`` compiles and runs the model, and says how it differs from eager. ``call`` gives
    the number of the call that it is making.
    """
    if not (last := attempt(passes)):
        return None
    found = ((count, attempt(passes[:count])) for count in range(len(passes)))
    count, problem = next(((n, text) for n, text in found if text), (len(passes), last))
    if count == 0:
        return Found(None, None, problem)
    # Later passes only lend their cuts, so that the region has the name that the user sees.
    cuts = [_CutsOf(each) for each in passes[count:] if each.stage > Stage.REWRITE]
    good, bad = Spy(call), Spy(call)
    attempt([*passes[: count - 1], good])
    attempt([*sorted([*passes[:count], *cuts], key=lambda each: each.stage), bad])
    return Found(passes[count - 1], first_stranger(good, bad), problem)


class _CutsOf(Transform):
    """Cuts as another pass does, and does nothing else that the pass would."""

    stage = Stage.PARTITION

    def __init__(self, other: Transform) -> None:
        self.other = other

    def apply(self, program: Program) -> Program:
        if self.other.stage > Stage.PARTITION:
            self.other.cut(program)
            return program
        return self.other.apply(program)
