"""Find the first op of a wrong run whose value no op of a right run had.

Going by value needs no names in common, which a rewrite would not leave. A rewrite that is right
makes new values too, but they lead back to known ones. So only those count from which an unbroken
chain of new values leads to a wrong result.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from torchquilt.regions.effects import viewed_by, written_by
from torchquilt.regions.port import Origin, Port
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.runners.capture import as_traced
from torchquilt.transforms.toolkit.callables import wrap_steps
from torchquilt.transforms.toolkit.transform import Stage, Transform

#: How many sums stand for a tensor.
_SUMS = 64


class Stranger(NamedTuple):
    """The op, and the name of its region."""

    node: Node
    region: str


class _Sketch(NamedTuple):
    """A tensor's elements under fixed random signs, added up in groups. Distances carry over."""

    size: int
    dtype: torch.dtype
    sums: Tensor


class _Run(NamedTuple):
    """One run of one graph. A node whose value is a tuple has no sketch."""

    call: int
    program: Program
    values: dict[Node, _Sketch | None]


class Spy(Transform):
    """Notes every op's value as ATen computes it, and each step's results as they really are."""

    stage = Stage.WRAP

    def __init__(self, call: Callable[[], int]) -> None:
        self._call = call
        self.runs: list[_Run] = []

    def apply(self, program: Program) -> Program:
        wrap_steps(program, lambda step, inner: partial(self.run, program, step, inner))
        return program

    def run(self, program: Program, step: Region, inner: RegionCallable, *args: Any) -> Any:
        """Run one step by ``inner``."""
        if step is program.steps[0]:
            self.runs.append(_Run(self._call(), program, {}))
        values = next(run.values for run in reversed(self.runs) if run.program is program)
        spare = [a.clone() if p.mutated else a for p, a in zip(step.inputs, args, strict=True)]
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(gpus), as_traced():
            _Noting(step, values).run(*spare)
        results = inner(*args)
        given = {port.node: arg for port, arg in zip(step.inputs, args, strict=True)}
        real = [(port.node, each) for port, each in zip(step.outputs, results, strict=True)]
        real += [(n, given[t]) for n in step.nodes for t in written_by(n)[:1] if t in given]
        values.update((n, _sketch(each)) for n, each in real if n and torch.is_tensor(each))
        return results


class _Noting(Interpreter):
    def __init__(self, step: Region, values: dict[Node, _Sketch | None]) -> None:
        super().__init__(step.graph_module)
        copies = (n for n in self.graph.nodes if n.op not in ("placeholder", "output"))
        self._originals, self._values = dict(zip(copies, step.nodes, strict=True)), values

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if n in self._originals and isinstance(value, Tensor | tuple | list):
            self._values[self._originals[n]] = _sketch(value) if torch.is_tensor(value) else None
        return value


def first_stranger(good: Spy, bad: Spy) -> Stranger | None:
    """Where the runs that ``bad`` saw first leave those that ``good`` saw."""
    last = max((run.call for run in good.runs), default=0)
    known: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    dtypes = set()
    for run in good.runs:
        for sketch in filter(None, run.values.values()):
            known[run.call, sketch.size].append(sketch.sums)
            dtypes.add(sketch.dtype)
    stacked = {key: torch.stack(sums) for key, sums in known.items()}

    def distance(run: _Run, sketch: _Sketch | None) -> float:
        if sketch is None or (others := stacked.get((min(run.call, last), sketch.size))) is None:
            return math.inf
        sizes = others.norm(dim=1).clamp(min=float(sketch.sums.norm()) or 1e-300)
        return float(((others - sketch.sums).norm(dim=1) / sizes).min())

    apart = [{n: distance(run, sketch) for n, sketch in run.values.items()} for run in bad.runs]
    # A result whose very size is new was padded, so its values say nothing.
    ends = [
        {node: each[node] for node in _results(run) if each.get(node, math.inf) < math.inf}
        for run, each in zip(bad.runs, apart, strict=True)
    ]
    worst = max((each for results in ends for each in results.values()), default=0.0)
    rounding = max((torch.finfo(t).eps for t in dtypes if t.is_floating_point), default=0.0)
    if worst <= min(10 * rounding, 1e-6):
        return None
    limit = min(worst / 30, max(1e-4, 2 * rounding))
    for run, distances, results in zip(bad.runs, apart, ends, strict=True):
        if wrong := [node for node, each in results.items() if each > limit]:
            return _origin(run.program, wrong, distances, limit)
    return None


def _results(run: _Run) -> list[Node]:
    """What a graph returns or writes. A rewrite may rightly save other values for the backward."""
    program = run.program
    returned = program.results[: len(program.results) - program.saved_outputs]
    writes = [node for node in program.graph_module.graph.nodes if written_by(node)]
    sketches = {n: run.values.get(n) for n in [*returned, *writes] if isinstance(n, Node)}
    scales = {n: float(s.sums.norm()) / (s.size or 1) ** 0.5 for n, s in sketches.items() if s}
    if program.direction != "bwd" or not scales:
        return list(scales)
    # A gradient that is zero in theory is all rounding, and so is new in every run.
    noise = 1e-4 * statistics.median(scales.values())
    return [node for node, scale in scales.items() if not 0 < scale < noise]


def _origin(
    program: Program, wrong: Sequence[Node], distances: Mapping[Node, float], limit: float
) -> Stranger:
    """The first op on a chain of new values that ends in one of ``wrong``."""
    nodes, chain = list(program.graph_module.graph.nodes), set(wrong)
    for node in reversed(nodes):
        if node in chain:
            chain.update(arg for arg in node.all_input_nodes if distances.get(arg, 0.0) > limit)
    weights = (Origin.PARAMETER, Origin.BUFFER)
    varying = {node for node in program.placeholders if Port.of(node).origin not in weights}
    for node in nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    # A changed weight or constant is told by the op that uses it, and a view by what it views.
    first = min(
        (node for node in nodes if node in chain),
        key=lambda node: (node not in varying, viewed_by(node) is not None),
    )
    region = next(each for each in program.regions.values() if first in each.nodes)
    while (viewed := viewed_by(first)) is not None and viewed in region.nodes:
        first = viewed
    return Stranger(first, region.name)


def _sketch(tensor: Tensor) -> _Sketch:
    flat = tensor.detach().to_dense().resolve_conj().flatten()
    flat = (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).double()
    # The infinities of a mask would drown every other value.
    flat = torch.where(flat.abs() < 1e9, flat, flat.sign() + 3 * flat.isnan()).nan_to_num(3)
    flat = torch.nn.functional.pad(flat, (0, -len(flat) % _SUMS))
    sums = (flat * _signs(len(flat), flat.device)).view(-1, _SUMS).sum(0)
    return _Sketch(tensor.numel(), tensor.dtype, sums.cpu())


@lru_cache(maxsize=8)
def _signs(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (count,), generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(device)
