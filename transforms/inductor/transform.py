"""The pass that gives regions callables compiled by Inductor."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchquilt._compat import inductor
from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.regions.program import Program
from torchquilt.regions.region import AtenCallable, Region
from torchquilt.regions.repeats.modules import works
from torchquilt.regions.scope import Scope
from torchquilt.runners.cpu.library import library
from torchquilt.transforms.inductor.batch import Batch, Code, devices_of
from torchquilt.transforms.inductor.choice import saving
from torchquilt.transforms.inductor.images import pass_channels_last
from torchquilt.transforms.inductor.safety import why_unsafe
from torchquilt.transforms.inductor.sizes import Assumptions, sizes_of
from torchquilt.transforms.inductor.skip import is_skipped, skip_rules
from torchquilt.transforms.inductor.surroundings import Surroundings, surroundings
from torchquilt.transforms.inductor.toolchain import has_compiler
from torchquilt.transforms.toolkit.pickling import reduced
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass
class _Memory:
    """What the graphs of one compiled model share."""

    #: By key: the first region with that key, and its code or why it has none.
    code: dict[Hashable, tuple[str, Code | str]] = field(default_factory=dict)
    has_blocks: bool = False
    warned: bool = False


@dataclass(frozen=True, init=False, repr=False)
class Inductor(Transform):
    """Compiles each distinct region once, and gives equal regions the same code.

    Args:
        skip: regions to leave alone: a glob of region names or module paths, an op, a module
            class, a function of a ``Region``, or several of these.
        options: Inductor's configuration, as for ``torch.compile(options=...)``.
        min_saving: in a model with repeated blocks, a CPU region that runs once is compiled only
            if that is expected to save this many seconds per call. 0 compiles them all.
    """

    stage = Stage.COMPILE
    skip: tuple[Any, ...]
    settings: Mapping[str, Any] = field(hash=False)
    min_saving: float

    def __init__(
        self,
        skip: Any = (),
        *,
        options: Mapping[str, Any] | None = None,
        min_saving: float = 300e-6,
    ) -> None:
        if not isinstance(min_saving, int | float) or not min_saving >= 0:
            raise QuiltError(f"min_saving is {min_saving!r}. Give a number of seconds, or 0.")
        vars(self).update(skip=skip_rules(skip), settings=_checked(options), min_saving=min_saving)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self)

    def options(self) -> dict[str, Any]:
        """The keyword arguments that build an equal pass."""
        settings = dict(self.settings) or None
        return {"skip": self.skip, "options": settings, "min_saving": self.min_saving}

    def cut(self, program: Program) -> None:
        """Give the cuts between convolutions the layout that the compiled code works in."""
        pass_channels_last(program, lambda each: _is_free(each) and not is_skipped(each, self.skip))

    def apply(self, program: Program) -> Program:
        """Give every region that can have one, and gains from one, a compiled callable."""
        memory = program.scope.state.setdefault(Inductor, _Memory())
        memory.has_blocks |= any("block" in region.data for region in program.regions.values())
        context = surroundings(self.settings)
        sites: dict[Hashable, list[Region]] = {}
        for region in filter(_is_free, program.regions.values()):
            if is_skipped(region, self.skip):
                region.notes[self.name] = "left alone: skip= selects it"
            else:
                sites.setdefault((context, _identity(region, program)), []).append(region)
        for key, equal in list(sites.items()):
            sites[key] = self._choose(equal, key in memory.code, memory)
        new = {equal[0]: key for key, equal in sites.items() if equal and key not in memory.code}
        while new:
            self._compile_unlike(program, new, context, memory)
            new = {region: key for region, key in new.items() if key not in memory.code}
        for key, equal in sites.items():
            for region in equal:
                self._give(region, program.scope, *memory.code[key])
        return program

    def _choose(self, equal: list[Region], known: bool, memory: _Memory) -> list[Region]:
        """Those of these equal regions that get compiled code. The others get a note."""
        if not equal:
            return []
        first, reason = equal[0], None
        once = len(equal) == 1 and "block" not in first.data
        on_cpu = devices_of(first) <= {"cpu"}
        is_choosy = memory.has_blocks and self.min_saving > 0 and not known
        if is_choosy and not any(map(works, first.nodes)):
            reason = "it only takes views"
        elif is_choosy and once and on_cpu and saving(first) < self.min_saving:
            reason = "it runs once on small tensors, so compiling would cost more than it saves"
        elif on_cpu and not has_compiler():
            reason = "there is no C++ compiler"
            if not memory.warned:
                memory.warned = True
                warnings.warn(
                    "Inductor found no C++ compiler, so regions run as ATen ops. The result is "
                    "right, but slower. Install g++, or name a compiler in CXX.",
                    QuiltWarning,
                    stacklevel=2,
                )
        chosen = []
        for region in equal:
            if why := reason or why_unsafe(region):
                region.notes[self.name] = f"runs as ATen ops: {why}"
            else:
                chosen.append(region)
        return chosen

    def _compile_unlike(
        self,
        program: Program,
        new: Mapping[Region, Hashable],
        context: Surroundings,
        memory: _Memory,
    ) -> None:
        """Compile one region of each structure. Others get its code if their sizes allow."""
        alike: dict[Hashable, list[tuple[Region, tuple[Any, ...]]]] = {}
        for region in new:
            sizes = sizes_of(region) if region.is_dynamic else ()
            alike.setdefault(region.structure, []).append((region, sizes))
        firsts = {first: others for (first, _), *others in alike.values()}
        assumed = {first: Assumptions(first) for first, others in firsts.items() if others}
        self._compile(program, {first: new[first] for first in firsts}, context, memory)
        for first, assumptions in assumed.items():
            assumptions.settle()
            for region, sizes in firsts[first]:
                if assumptions.impose_on(sizes):
                    memory.code[new[region]] = memory.code[new[first]]

    def _compile(
        self,
        program: Program,
        new: Mapping[Region, Hashable],
        context: Surroundings,
        memory: _Memory,
    ) -> None:
        def announce(done: int) -> None:
            for observer in program.scope.observers:
                observer.on_progress(program, done, len(new))

        if any(devices_of(region) <= {"cpu"} for region in new):
            library.prepare()
        announce(0)
        results = Batch(program.scope, self.settings, context).run(list(new))
        for done, (region, code, from_disk) in enumerate(results, 1):
            outcome = _summary(code) if isinstance(code, Exception) else code
            memory.code[new[region]] = region.name, outcome
            if from_disk:
                region.notes[self.name] = "loaded from the disk cache"
            announce(done)

    def _give(self, region: Region, scope: Scope, first: str, code: Code | str) -> None:
        if isinstance(code, str):
            region.notes[self.name] = f"runs as ATen ops: {code}"
            if region.name == first:
                scope.fall_back(region.name, code, next(iter(region.source), None))
            return
        region.callable, region.compiler, region.code = code, self.name, code.code
        region.notes.setdefault(
            self.name, "compiled" if region.name == first else f"shares the code of {first}"
        )


def _is_free(region: Region) -> bool:
    """Whether no earlier pass has given ``region`` a callable."""
    given = vars(region).get("callable")
    return region.compiler is None and (given is None or type(given) is AtenCallable)


def _identity(region: Region, program: Program) -> Hashable:
    """Equal for regions that can share code. The structure itself is compared, not its hash."""
    if not region.is_dynamic:
        return region.structure
    # Inductor guards the sizes that it saw, and those guards belong to this graph.
    return region.structure, program.name, sizes_of(region)


def _summary(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"Inductor failed with {type(error).__name__}: {first_line[:300]}"


def _checked(options: Any) -> dict[str, Any]:
    if not options:
        return {}
    if not isinstance(options, Mapping):
        raise QuiltError(f"options is {options!r}. Give a dict of Inductor's settings.")
    known = inductor.config.get_config_copy()
    settings = {str(name).replace("-", "_"): value for name, value in options.items()}
    if unknown := sorted(settings.keys() - known.keys()):
        raise QuiltError(
            f"Inductor has no option {unknown[0]!r}. torch._inductor.list_options() names them all."
        )
    return settings
