"""A progress bar for people who are watching, and a log for those who ask for one."""

import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO, TypeVar

from torchquilt.regions.program import Program
from torchquilt.regions.scope import Observer
from torchquilt.views.wording import counted, duration

log = logging.getLogger("torchquilt")
Item = TypeVar("Item")


def _watched_stream() -> TextIO | None:
    """Where a person would see a bar: a notebook's cell or a terminal, never a file or a pipe."""
    if type(sys.stdout).__module__.startswith("ipykernel."):
        return sys.stdout
    terminal = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
    return sys.stderr if terminal else None


def tracked(items: Sequence[Item], title: str, unit: str) -> Iterator[Item]:
    """``items`` in turn, with a bar that is cleared at the end."""
    stream = _watched_stream()
    if stream is None:
        yield from items
        return
    from tqdm import tqdm

    # A few items take nearly all the time, so a rate or an estimate would mislead.
    shape = "{l_bar}{bar}| {n_fmt}/{total_fmt} {unit}s [{elapsed}]"
    yield from tqdm(items, title, unit=unit, file=stream, leave=False, miniters=1, bar_format=shape)


class Progress(Observer):
    """Shows a bar while a compiler works through a graph's distinct regions, then clears it."""

    def __init__(self) -> None:
        self._bar: Any = None

    def on_progress(self, program: Program, done: int, total: int) -> None:
        if done >= total:
            self._close()
        elif self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        elif stream := _watched_stream():
            from tqdm import tqdm

            title = f"compiling {program.name}"
            self._bar = tqdm(
                desc=title, total=total, initial=done, unit="region", file=stream, leave=False
            )

    def before_transform(self, transform: Any, program: Program) -> None:
        self._close()

    def after_transform(self, transform: Any, program: Program) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class Log(Observer):
    """Logs graphs and captures at INFO, and passes at DEBUG, to the ``torchquilt`` logger."""

    def after_transform(self, transform: Any, program: Program) -> None:
        record = program.history[-1]
        log.debug("%s ran on %s in %s", record.transform, program.name, duration(record.seconds))

    def on_program(self, program: Program) -> None:
        seconds = duration(sum(record.seconds for record in program.history))
        regions = counted(len(program.regions), "region")
        log.info("built %s in %s: %s", program.name, seconds, regions)
