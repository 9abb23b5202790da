"""Trace one block on its own, and prove from its guards that another block would trace alike."""

import dataclasses
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchquilt._compat import core, dynamo
from torchquilt.front.blocks.op import Block, Layout, Modes
from torchquilt.front.blocks.writes import CONSTANTS, Writes, writes_of
from torchquilt.front.names import Names
from torchquilt.front.tracing.frame import Call, run_dynamo, summary
from torchquilt.guards.check import Failure, first_failure
from torchquilt.guards.extract import Extraction, in_order
from torchquilt.guards.guard import Guard
from torchquilt.guards.paths import LOCALS, Path, Values
from torchquilt.regions.program import results_of

BLOCK: Path = (LOCALS, "{0}['block']")
NAMES = Names({"L['block']": ""})
_STATIC = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_float": True,
}


class Refused(Exception):
    """Why a block takes the general path."""


@dataclass(frozen=True)
class Argument:
    """The n-th tensor among a call's arguments."""

    index: int


@dataclass(frozen=True)
class Result:
    """The n-th result of a block's graph."""

    index: int


def _call_block(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return block(*args, **kwargs)


@dataclass(eq=False)
class TracedBlock:
    """A block's graph, and what it takes to use that graph for another call."""

    block: Block
    #: Guards on the block and on globals. The arguments are matched before these are asked.
    guards: Sequence[Guard]
    objects: dict[str, Any]
    #: For each of the graph's inputs: an ``Argument``, or a weight's path and Dynamo source.
    inputs: Sequence[Argument | tuple[Path, Any]]
    #: What the block returns, with a ``Result`` or an ``Argument`` for each tensor.
    returned: Any
    traced_code: Sequence[types.CodeType]

    def values(self, module: torch.nn.Module) -> Values:
        """The values at the guards' paths, for ``module``."""
        return Values({LOCALS: {"block": module}, "objects": self.objects})

    def difference(self, values: Values) -> Failure | None:
        """The first thing that the trace read and that differs in this block."""
        return first_failure(self.guards, values)

    def guards_at(self, place: Path) -> list[Guard]:
        """The guards, for the block at ``place`` in the outer frame."""

        def moved(path: Path) -> Path:
            return place + path[2:] if path[0] == LOCALS else path

        return [
            Guard(moved(path), kind, moved(expected) if kind == "same" else expected)
            for path, kind, expected in self.guards
            if path[0] == LOCALS or (kind == "same" and expected[0] == LOCALS)
        ]


def trace_block(module: torch.nn.Module, call: Any, layouts: Sequence[Layout]) -> TracedBlock:
    """Trace ``module`` on ``call``, its ``(args, kwargs)`` with an ``Argument`` per tensor."""
    tensors = [layout.empty().requires_grad_(layout.requires_grad) for layout in layouts]
    args, kwargs = core.pytree.tree_map_only(Argument, lambda a: tensors[a.index], call)
    local = {"block": module, "args": args, "kwargs": kwargs}
    space: dict[str, Any] = {"__name__": __name__, "__builtins__": __builtins__}
    graphs: list[tuple[torch.fx.GraphModule, list[Any], Writes]] = []

    def keep(graph_module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        # Dynamo has forgotten the side effects by the time that it returns.
        output = dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        graphs.append((graph_module, inputs, writes_of(output)))
        count = len(results_of(graph_module.graph))
        return lambda *_: tuple(map(Result, range(count)))

    try:
        with dynamo.config.patch(_STATIC), dynamo.tracing(None):
            traced = run_dynamo(Call(_call_block.__code__, space, local), keep, whole=True)
    except dynamo.exc.TorchDynamoException as error:
        raise Refused(f"it does not trace as one graph: {summary(error)}") from error
    output = traced.tracer_output.output_graph
    if not graphs:
        raise Refused("it computes nothing")
    graph_module, inputs, writes = graphs[-1]
    if writes.changed or output.random_calls or dynamo.graph_inputs.has_user_objects():
        raise Refused("it changes Python state, such as an attribute, a list or a stream")
    extraction = Extraction(output)
    guards = _guards_of(extraction, writes)
    index = {id(tensor): Argument(i) for i, tensor in enumerate(tensors)}
    sources = [n._dynamo_source for n in graph_module.graph.find_nodes(op="placeholder")]
    given = [
        index.get(id(value)) or _weight(extraction, source, value)
        for source, value in zip(sources, inputs, strict=True)
    ]
    block = Block(graph_module, list(map(Layout.of, inputs)), _outputs(graph_module), Modes.now())
    NAMES.label(graph_module, inputs)
    # With no side effects and a stand-in for the graph, the bytecode only builds the result.
    returned = types.FunctionType(traced.bytecode, space)(module, args, kwargs)
    returned = _plain(returned, index)
    code = list(output.tracing_context.traced_code)
    return TracedBlock(block, guards, extraction.objects, given, returned, code)


def moved_source(source: Any, block: Any) -> Any:
    """``source``, which starts at the traced block, starting at the source ``block`` instead."""
    if isinstance(source, dynamo.source.LocalSource):
        return block
    fields = {"base": moved_source(source.base, block)}
    if isinstance(getattr(source, "index", None), dynamo.source.Source):
        fields["index"] = moved_source(source.index, block)
    return dataclasses.replace(source, **fields)


def _guards_of(extraction: Extraction, writes: Writes) -> list[Guard]:
    guards, foreign = extraction.translate()
    guards += [
        Guard((*extraction.path(source), f"{{0}}.{name}"), "equals", value)
        for source, name, value in writes.restored
    ]
    if foreign:
        raise Refused(f"it depends on {NAMES(foreign[0].name)}, which cannot be compared")

    def is_argument(path: Path) -> bool:
        return path[0] == LOCALS and path[:2] != BLOCK

    if any(g.kind == "same" and is_argument(g.path) != is_argument(g.expected) for g in guards):
        raise Refused("one of its arguments is also one of its attributes")
    return in_order(guard for guard in guards if not is_argument(guard.path))


def _weight(extraction: Extraction, source: Any, value: Any) -> tuple[Path, Any]:
    path = extraction.path(source)
    if path[:2] != BLOCK or extraction.values[path] is not value:
        raise Refused(f"it reads {NAMES(source.name)}, which is not one of its own tensors")
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        raise Refused(f"its {NAMES(source.name)} is not a plain dense tensor")
    return path, source


def _outputs(graph_module: torch.fx.GraphModule) -> list[Layout]:
    graph = graph_module.graph
    given = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
    values = [node.meta["example_value"] for node in results_of(graph)]
    if not all(is_static_tensor(value) for value in values):
        raise Refused("the size of a result depends on data")
    memory = [value.untyped_storage()._cdata for value in values]
    if len({*memory} - {value.untyped_storage()._cdata for value in given}) < len(values):
        raise Refused("it returns a view of an input, or of another result")
    if any(value._version for value in given):
        raise Refused("it changes an argument or a buffer in place")
    switches = [n for n in graph.nodes if getattr(n.target, "__name__", "") == "_set_grad_enabled"]
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        raise Refused("it leaves grad mode changed")
    return list(map(Layout.of, values))


def is_static_tensor(value: Any) -> bool:
    """Whether ``value`` is a traced dense tensor, all of whose sizes are known."""
    return (
        type(value) is core.FakeTensor
        and value.layout is torch.strided
        and not (value._has_symbolic_sizes_strides or value.is_conj() or value.is_neg())
    )


def _plain(value: Any, index: dict[int, Argument]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_plain(item, index) for item in value)
    if isinstance(value, Result) or type(value) in CONSTANTS:
        return value
    if id(value) in index:
        return index[id(value)]
    raise Refused(f"it returns a {type(value).__name__}, not tensors in tuples or lists")
