"""Trace one block on its own, and note what it takes for another call to reuse the trace."""

import dataclasses
import types
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchquilt._compat import dynamo
from torchquilt._compat.fields import dynamo_source_of
from torchquilt.front.blocks.arguments import (
    Argument,
    Arguments,
    Result,
    check_questions,
    is_argument,
    is_attribute,
    returned_by,
)
from torchquilt.front.blocks.effects import check_python_effects, checked_outputs
from torchquilt.front.blocks.op import Block, Layout, Modes
from torchquilt.front.blocks.reads import Reads, instances_in
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.uses import Uses
from torchquilt.front.blocks.writes import Writes, writes_of
from torchquilt.front.names import Names
from torchquilt.front.tracing.frame import Call, run_dynamo, summary
from torchquilt.guards.check import first_failure
from torchquilt.guards.extract import Extraction, in_order
from torchquilt.guards.guard import Guard
from torchquilt.guards.lookups import shadow_guards
from torchquilt.guards.paths import LOCALS, Path, Values
from torchquilt.regions.program import results_of

BLOCK: Path = (LOCALS, "{0}['block']")
NAMES = Names({"L['block']": ""})
_STATIC = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_float": True,
}


def _call_block(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return block(*args, **kwargs)


class Match(NamedTuple):
    """How a block differs from a traced one, if it does, and the objects that were looked at."""

    difference: str | None
    read: list[Any]


@dataclass(eq=False)
class TracedBlock:
    """A block's graph, and what it takes to use that graph for another call."""

    block: Block
    #: Guards on the block and on globals. The arguments are matched before these are asked.
    guards: Sequence[Guard]
    objects: dict[str, Any]
    reads: Reads
    #: Attributes that the trace looked for on its tensor arguments, and did not find.
    missed: set[str]
    #: For each of the graph's inputs: an ``Argument``, or a weight's path and Dynamo source.
    inputs: Sequence[Argument | tuple[Path, Any]]
    #: What the block returns, with a ``Result`` or an ``Argument`` for each tensor.
    returned: Any
    traced_code: Sequence[types.CodeType]

    def match(self, module: torch.nn.Module) -> Match:
        """Whether ``module`` would trace alike."""
        values = Values({LOCALS: {"block": module}, "objects": self.objects})
        read: list[Any] = []
        difference = difference_in(self.guards, values, NAMES) or self.reads.difference(
            module, read
        )
        return Match(difference, [*read, *values.values()])

    def guards_at(self, place: Path) -> list[Guard]:
        """The guards, for the block at ``place`` in the outer frame."""
        return moved_guards(self.guards, BLOCK, place)


def difference_in(guards: Sequence[Guard], values: Values, names: Names) -> str | None:
    """The first of ``guards`` that fails, in words."""
    if not (failure := first_failure(guards, values)):
        return None
    if failure.expected.startswith("it to "):
        return f"{names(failure.what)} was expected {failure.expected.removeprefix('it ')}"
    return f"{names(failure.what)} is {failure.got}, not {failure.expected}"


def moved_path(path: Path, old: Path, new: Path) -> Path:
    """``path``, by way of ``new`` if it goes by way of ``old``."""
    return new + path[len(old) :] if path[: len(old)] == old else path


def moved_guards(guards: Iterable[Guard], old: Path, new: Path) -> list[Guard]:
    """Those of ``guards`` that are about the block at ``old``, for the one at ``new``."""
    return [
        Guard(moved_path(path, old, new), kind, moved_path(also, old, new) if also else expected)
        for path, kind, expected in guards
        if old in (path[: len(old)], (also := expected if kind == "same" else ())[: len(old)])
    ]


def trace_block(module: torch.nn.Module, arguments: Arguments) -> TracedBlock:
    """Trace ``module`` on stand-ins for ``arguments``."""
    tensors, (args, kwargs) = arguments.stand_ins()
    local = {"block": module, "args": args, "kwargs": kwargs}
    space: dict[str, Any] = {"__name__": __name__, "__builtins__": __builtins__}
    uses = Uses()
    traced, found = _run(Call(_call_block.__code__, space, local), uses)
    output = traced.tracer_output.output_graph
    extraction = Extraction(output)
    guards = _guards_of(extraction, found.writes)
    guards += shadow_guards(guards, extraction.values)
    index = {id(tensor): Argument(i) for i, tensor in enumerate(tensors)}
    graph_module, inputs = found.graph_module, found.inputs
    sources = [dynamo_source_of(n) for n in graph_module.graph.find_nodes(op="placeholder")]
    given = [
        index.get(id(value)) or _weight(extraction, source, value)
        for source, value in zip(sources, inputs, strict=True)
    ]
    outputs = checked_outputs(graph_module)
    block = Block(graph_module, list(map(Layout.of, inputs)), outputs, Modes.now())
    graphs = (
        each.graph for each in graph_module.modules() if isinstance(each, torch.fx.GraphModule)
    )
    nodes = [node for graph in graphs for node in graph.nodes]
    reads = Reads(module, BLOCK, uses, found.instances, extraction, nodes)
    NAMES.label(graph_module, inputs)
    # With no side effects and a stand-in for the graph, the bytecode only builds the result.
    build = types.FunctionType(traced.bytecode, space)
    returned = returned_by(build(module, args, kwargs), build(module, args, kwargs), index)
    code = list(output.tracing_context.traced_code)
    return TracedBlock(
        block, guards, extraction.objects, reads, found.missed, given, returned, code
    )


class _Found(NamedTuple):
    graph_module: torch.fx.GraphModule
    inputs: list[Any]
    writes: Writes
    missed: set[str]
    instances: list[Any]


def _run(call: Call, uses: Uses) -> tuple[Any, _Found]:
    """Dynamo's output, and what Dynamo has forgotten by the time that it returns."""
    found: list[_Found | Refused] = []

    def keep(graph_module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        output = dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        writes, instances = writes_of(output), instances_in(output)
        try:
            check_python_effects(output, writes, uses)
            missed = check_questions(uses, is_argument, is_attribute)
            found.append(_Found(graph_module, inputs, writes, missed, instances))
        except Refused as refusal:  # Dynamo would report it as a failure of its backend
            found.append(refusal)
        count = len(results_of(graph_module.graph))
        return lambda *_: tuple(map(Result, range(count)))

    try:
        with dynamo.config.patch(_STATIC), dynamo.tracing(None), uses.noted():
            traced = run_dynamo(call, keep, whole=True)
    except dynamo.exc.TorchDynamoException as error:
        raise Refused(f"it does not trace as one graph: {summary(error)}") from error
    if not found:
        raise Refused("it computes nothing")
    if isinstance(found[-1], Refused):
        raise found[-1]
    return traced, found[-1]


def moved_source(source: Any, old: str, new: Any) -> Any:
    """``source``, which goes by way of the source named ``old``, by way of ``new`` instead."""
    if source.name == old:
        return new
    fields = {"base": moved_source(source.base, old, new)}
    if isinstance(getattr(source, "index", None), dynamo.source.Source):
        fields["index"] = moved_source(source.index, old, new)
    return dataclasses.replace(source, **fields)


def build(tx: Any, value: Any, source: Any) -> Any:
    """Dynamo's variable for ``value``."""
    return dynamo.variables.VariableTracker.build(tx, value, source).realize()


def _guards_of(extraction: Extraction, writes: Writes) -> list[Guard]:
    guards, foreign = extraction.translate()
    guards += [
        Guard((*extraction.path(source), f"{{0}}.{name}"), "equals", value)
        for source, name, value in writes.restored
    ]
    if foreign:
        raise Refused(f"it depends on {NAMES(foreign[0].name)}, which cannot be compared")

    def is_given(path: Path) -> bool:
        return path[0] == LOCALS and path[:2] != BLOCK

    if any(g.kind == "same" and is_given(g.path) != is_given(g.expected) for g in guards):
        raise Refused("one of its arguments is also one of its attributes")
    return in_order(guard for guard in guards if not is_given(guard.path))


def _weight(extraction: Extraction, source: Any, value: Any) -> tuple[Path, Any]:
    path = extraction.path(source)
    if path[:2] != BLOCK or extraction.values[path] is not value:
        raise Refused(f"it reads {NAMES(source.name)}, which is not one of its own tensors")
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        raise Refused(f"its {NAMES(source.name)} is not a plain dense tensor")
    return path, source
