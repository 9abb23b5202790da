"""Write each graph before and after each pass, and each region's code."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchquilt.errors import QuiltWarning
from torchquilt.regions.program import Program
from torchquilt.regions.scope import Observer
from torchquilt.views import listing
from torchquilt.views.dump_folder import DumpFolder, GraphFolder
from torchquilt.views.script import Script
from torchquilt.views.wording import printable


class Dumper(Observer):
    """Writes one compiled model's graphs into a dump folder."""

    def __init__(self, folder: DumpFolder) -> None:
        self._folder = folder
        self._graphs: dict[str, GraphFolder] = {}
        self._traced: set[str] = set()
        self._warned = False
        #: By program, the file that holds its graph as the latest pass received it.
        self.before: dict[str, Path] = {}

    def before_transform(self, transform: Any, program: Program) -> None:
        with self._writing():
            name = f"{len(program.history):02}-before-{_file_name(transform.name)}.py"
            self.before[program.name] = self._write(program, name, listing.of_program(program))

    def after_transform(self, transform: Any, program: Program) -> None:
        with self._writing():
            name = f"{len(program.history) - 1:02}-after-{_file_name(transform.name)}.py"
            self._write(program, name, listing.of_program(program))

    def on_program(self, program: Program) -> None:
        with self._writing():
            graph, scope = program.name.partition(".")[0], program.scope
            for name, traced in {**scope.traced, **scope.blocks}.items():
                if name.partition(".")[0] == graph and name not in self._traced:
                    self._traced.add(name)
                    self._write(traced, "graph.py", listing.of_program(traced))
            self._write(program, "graph.py", listing.of_program(program))
            for region in program.regions.values():
                home = _file_name(region.name.rpartition(".")[2])
                self._write(program, f"{home}/graph.py", listing.of_region(region))
                if region.code:
                    self._write(program, f"{home}/generated.py", region.code)
                script = Script(region)
                constants = script.constants()
                file = constants and self._write(program, f"{home}/constants.pt", constants).name
                self._write(program, f"{home}/run.py", script.source(file or None))

    def _write(self, program: Program, name: str, content: str | bytes) -> Path:
        graph, _, part = program.name.partition(".")
        if graph not in self._graphs or not self._graphs[graph].is_ours:
            self._graphs[graph] = self._folder.claim()
        return self._graphs[graph].write(f"{_file_name(part or 'traced')}/{name}", content)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A disk that fills up costs the dump, and not the user's call."""
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                message = f"The dump in {printable(self._folder.root)} is incomplete: {error}"
                warnings.warn(message, QuiltWarning, stacklevel=2)


def _file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
