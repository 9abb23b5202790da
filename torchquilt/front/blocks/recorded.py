"""Trace a block in place, with its cache and its dynamic sizes, and repeat that for its likes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import dynamo
from torchquilt.front.blocks.arguments import check_lack, check_questions, traced_value
from torchquilt.front.blocks.effects import PUT_ASIDE, check_tensor_effects, effects_so_far
from torchquilt.front.blocks.notes import Notes
from torchquilt.front.blocks.op import Modes
from torchquilt.front.blocks.reads import Reads, instances_in
from torchquilt.front.blocks.recorder import Recorder
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.requests import Exchange, Request
from torchquilt.front.blocks.sizes import agree
from torchquilt.front.blocks.stretches import (
    Plan,
    Stretch,
    is_size,
)
from torchquilt.front.blocks.trace import Match, difference_in, moved_guards
from torchquilt.front.blocks.uses import is_tensor
from torchquilt.front.blocks.writes import check_unchanged
from torchquilt.front.names import Names
from torchquilt.guards.extract import Extraction, in_order
from torchquilt.guards.guard import Guard
from torchquilt.guards.paths import LOCALS, Path, attribute_of, expression


class RecordedBlock:
    """One call of the module ``variable``, which ``trace`` traces in place."""

    def __init__(
        self, tx: Any, variable: Any, place: Path, call: Any, trace: Callable[..., Any]
    ) -> None:
        output, self.source, self.modes = tx.output, variable.source, Modes.now()
        self.notes = notes = Notes(tx, place)
        uses, effects = Recorder(notes), effects_so_far(output)
        self._arguments, args, kwargs = notes.begin(*call)
        with uses.noted():
            self.result = trace(variable, tx, args, kwargs)
        if uses.refusal is not None:
            raise uses.refusal
        self.returned = notes.finish(self.result)
        if effects_so_far(output) != effects:
            raise Refused(PUT_ASIDE)
        check_tensor_effects(uses)
        self._check_received(uses)
        self.missed = check_questions(uses, self._is_received, lambda v: notes.is_own(v.source))
        self._read = {i: notes.exchange.values[i].as_python_constant() for i in notes.read}
        self.steps = self._planned()
        nodes = [node for each in notes.record if isinstance(each, Stretch) for node in each.nodes]
        seen = instances_in(output)
        self._reads = Reads(variable.value, place, uses, seen, notes.extraction, nodes)
        self._guards = self._own_guards()
        check_unchanged(notes.changed, self.match(variable.value, place).read)
        check_lack(tx, notes.exchange.tensor_variables(), self.missed)

    def guards_at(self, place: Path) -> list[Guard]:
        """The guards, for the block at ``place``."""
        return moved_guards(self._guards, self.notes.place, place)

    def match(self, module: torch.nn.Module, place: Path) -> Match:
        """Whether the own code of ``module``, which is at ``place``, would trace alike."""
        values, compared = Extraction(self.notes.output).values, list[Any]()
        difference = difference_in(self.guards_at(place), values, Names({expression(place): ""}))
        difference = difference or self._reads.difference(module, compared)
        return Match(difference, [*compared, *self._reads.globals])

    def accepts(self, exchange: Exchange, learnt: Any) -> bool:
        """Whether a call's arguments, which ``exchange`` has received, look like the recorded."""
        if self.modes != Modes.now() or not agree(self._arguments, learnt):
            return False
        return all(exchange.values[i].as_python_constant() == was for i, was in self._read.items())

    def _planned(self) -> list[Plan | Request]:
        notes, exchange = self.notes, self.notes.exchange
        stretches = [each for each in notes.record if isinstance(each, Stretch)]
        own = {node for each in stretches for node in each.nodes}
        used = {node for each in stretches for node in each.takes()}
        #: The node of each value in the exchange that has one.
        self.nodes = [v.as_proxy().node if is_tensor(v) else None for v in exchange.values]
        received = {node for i, node in enumerate(self.nodes) if i not in exchange.handed_out}
        #: The block's own tensors, with their paths and sources; None for one that all share.
        self.weights: dict[Node, tuple[Path, Any] | None] = {}
        for node in (used | notes.handed_out) - own - received:
            source = _source_of(node)
            if not is_size(node) and source is None:
                raise Refused("it uses a tensor that it was not given, and that is not its own")
            self.weights[node] = (notes.path(source), source) if notes.is_own(source) else None

        def inner_stack(node: Node) -> Any:
            return notes.inner_stack(node.meta.get("nn_module_stack", {}))

        known = used | notes.handed_out, self.symbol, notes.output.nn_modules, inner_stack
        return [Plan(each, *known) if isinstance(each, Stretch) else each for each in notes.record]

    def symbol(self, symbol: Any) -> Node:
        """The outer graph's input for one of the symbols in the block's sizes."""
        proxy = self.notes.output.root_tracer.bound_symbols.get(symbol)
        source = None if proxy is None else _source_of(proxy.node)
        if source is None or self.notes.is_own(source):
            raise Refused("one of its own numbers or sizes is dynamic")
        node: Node = proxy.node
        return node

    def _is_received(self, variable: Any) -> bool:
        exchange, variable = self.notes.exchange, variable.unwrap()
        if is_tensor(variable):
            return id(traced_value(variable)) in exchange.tensors
        return variable.is_realized() and type(variable) is dynamo.variables.TupleVariable

    def _check_received(self, uses: Recorder) -> None:
        """What the block receives must be nothing that its own code could reach by itself."""
        notes, exchange = self.notes, self.notes.exchange
        given = [v for i, v in enumerate(exchange.values) if i not in exchange.handed_out]
        sources = [v.source for v in given if v.source and (is_tensor(v) or v.mutation_type)]
        self._received = {notes.path(source) for source in sources}
        met_again = {notes.path(earlier) for source, earlier in uses.aliases if source != earlier}
        if any(notes.is_own(s) or notes.path(s)[:1] != (LOCALS,) for s in sources):
            raise Refused("it is given a global, or one of its own attributes")
        if met_again & self._received:
            raise Refused("one of its arguments is also one of its attributes, or a global")

    def _own_guards(self) -> list[Guard]:
        notes, name = self.notes, self.source.name
        ours, foreign = notes.extraction.translate(g for g in notes.output.guards if name in g.name)
        if foreign:
            raise Refused("it depends on a value that cannot be compared")
        if any(g.kind == "same" and {g.path, g.expected} & self._received for g in ours):
            raise Refused("one of its arguments is also one of its attributes")

        def is_for_requests(guard: Guard) -> bool:
            attribute = attribute_of(guard.path[-1]) if guard.kind == "equals" else None
            owner = notes.extraction.values[guard.path[:-1]]
            return attribute is not None and self._reads.is_unread(owner, attribute)

        return in_order(guard for guard in ours if not is_for_requests(guard))


def _source_of(node: Node) -> Any:
    return getattr(node.meta.get("grapharg"), "source", None)
