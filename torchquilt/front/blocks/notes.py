"""The record of one call of a block: stretches of its own nodes, and the requests between them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import dynamo
from torchquilt._compat.fields import version_of
from torchquilt.front.blocks.arguments import traced_value
from torchquilt.front.blocks.op import Layout, Modes
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.requests import (
    Attribute,
    Built,
    Constant,
    Exchange,
    Received,
    Request,
    Term,
    is_constant,
    items_of,
    stand_in_for,
)
from torchquilt.front.blocks.stretches import Stack, Stretch, storage_of, tensors_of
from torchquilt.front.blocks.writes import writes_of
from torchquilt.guards import state
from torchquilt.guards.extract import Extraction, Foreign
from torchquilt.guards.paths import LOCALS, Path

CHANGES_STATE = "it changes Python state, such as an attribute, a list or a stream"


class Notes:
    """Taken while Dynamo traces the block at ``place``, which ``tx`` calls."""

    def __init__(self, tx: Any, place: Path) -> None:
        self.output, self.place, self.extraction = tx.output, place, Extraction(tx.output)
        self.exchange = Exchange()
        self.record: list[Stretch | Request] = []
        #: The nodes that a request or the caller gets.
        self.handed_out: set[Node] = set()
        #: The integers and strings among the arguments that the block's own code has read.
        self.read: set[int] = set()
        #: Dynamo's variable for each object from before the trace that has been changed, by its id.
        self.changed: dict[int, Any] = {}
        #: The global objects whose attributes the block's own code sets, and must put back.
        self.borrowed: dict[int, Any] = {}
        self.depth = len(tx.nn_module_stack) + 1
        self._modes = Modes.now()
        self._terms: dict[int, tuple[Any, Term]] = {}
        self._last = self._last_node()
        self._nodes: list[Node] = []
        #: The memory that ``_nodes`` have made, and the version of each tensor seen so far.
        self._made: set[int] = set()
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}

    def begin(self, args: Any, kwargs: Any) -> tuple[Any, list[Any], dict[str, Any]]:
        """What the block can learn of its arguments, and the arguments to call it with."""
        learnt = self.exchange.receive_arguments(args, kwargs)
        given = [*args, *kwargs.values()]
        for i, each in enumerate(learnt[1:]):
            if isinstance(each, tuple) and isinstance(term := each[0], Received):
                given[i] = stand_in_for(given[i].realize(), lambda n=term.index: self.read.add(n))  # type: ignore[misc]
                self._terms[id(given[i])] = given[i], term
        self._resume()
        return learnt, given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))

    def begin_request(
        self, tx: Any, function: Any, args: Any, kwargs: Any
    ) -> tuple[list[Any], Callable[..., None]]:
        """The arguments to make a request with, and what to call with its answer."""
        if tx.output.current_tracer is not tx.output.root_tracer:
            raise Refused("it uses an object that it is given inside a higher-order op")
        given = [*args, *kwargs.values()]
        callee = function if isinstance(function, Constant) else self._term(function)
        terms = self._end(given)
        stack = self.inner_stack(tx.nn_module_stack)

        def finish(*answers: Any) -> None:
            named = dict(zip(kwargs, terms[len(args) :], strict=True))
            learnt = tuple(map(self.exchange.receive, answers))
            self.record.append(Request(callee, (*terms[: len(args)],), named, stack, learnt))
            self._resume()

        # A request gets its own variable, so that the block's shows whether the block has read it.
        return [self._fresh(tx, *pair) for pair in zip(given, terms, strict=True)], finish

    def _end(self, handed_out: list[Any]) -> list[Term]:
        """Close the present stretch, and describe what leaves the block after it."""
        terms = list(map(self._term, handed_out))
        self.take_nodes()
        self._close(writes=False)
        self._check_surroundings()
        return terms

    def take_nodes(self) -> None:
        """Add the nodes that the block's own code has made since the last look."""
        last, nodes = self._last_node(), list[Node]()
        node = last
        while node and node is not self._last and node.op not in ("placeholder", "root"):
            nodes.insert(0, node)
            node = node.prev
        self._last = last
        if any([self._writes(node) for node in nodes]):  # noqa: C419
            given = (t for node in nodes for each in node.all_input_nodes for t in tensors_of(each))
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
                raise Refused("it writes to an argument or a buffer, with a gradient")
            self._check_surroundings()
            self._close(writes=False)
            self._nodes = nodes
            self._close(writes=True)
        else:
            self._nodes += nodes

    def borrow(self, variable: Any) -> bool:
        """Whether the block's own code may set attributes of ``variable`` for a while."""
        is_instance = type(variable) is dynamo.variables.UserDefinedObjectVariable
        if is_instance and self.path(variable.source)[:1] not in ((), (LOCALS,)):
            self.borrowed[id(variable)] = variable
        return id(variable) in self.borrowed

    @contextlib.contextmanager
    def hiding_borrowed(self, refuse: Callable[[Refused], None]) -> Iterator[None]:
        """Around a request. A repeated call sets no attribute, so no request may read one."""

        def watched(owner: Any, name: str, position: int) -> Any:
            read = getattr(owner, name)

            def watch(*args: Any, **kwargs: Any) -> Any:
                if id(args[position].unwrap()) in self.borrowed:
                    refuse(Refused(CHANGES_STATE))
                return read(*args, **kwargs)

            return dynamo.replaced(owner, name, watch)

        with (
            watched(dynamo.variables.UserDefinedObjectVariable, "var_getattr", 0),
            watched(dynamo.side_effects.SideEffects, "load_attr", 1),
        ):
            yield

    def finish(self, result: Any) -> Term:
        """Close the record, and describe the block's ``result``."""
        (term,) = self._end([result])
        if any(id(each) in self.borrowed for each in writes_of(self.output).changed.values()):
            raise Refused(CHANGES_STATE)
        return term

    def inner_stack(self, stack: dict[str, Any]) -> Stack:
        """The module calls in ``stack`` that lie below the block."""
        calls = list(stack.items())[self.depth - 1 :]
        prefix = f"{calls[0][1][0]}." if calls else ""
        below = ((key, path, kind) for key, (path, kind) in calls[1:] if path.startswith(prefix))
        return {key: (path.removeprefix(prefix), kind) for key, path, kind in below}

    def path(self, source: Any) -> Path:
        """The path for ``source``; empty if there is none."""
        try:
            return self.extraction.path(source) if source else ()
        except Foreign:
            return ()

    def is_own(self, source: Any) -> bool:
        """Whether ``source`` leads through the block."""
        return self.path(source)[: len(self.place)] == self.place

    def _last_node(self) -> Any:
        return next(iter(reversed(self.output.graph.nodes)), None)

    def _resume(self) -> None:
        """The block's own code goes on. What was traced meanwhile is none of its business."""
        self._check_surroundings()
        self._last = self._last_node()
        self._note_versions(list(map(traced_value, self.exchange.tensor_variables())))

    def _note_versions(self, more: list[torch.Tensor]) -> None:
        known = (tensor for tensor, _ in self._versions.values())
        self._versions = {id(each): (each, version_of(each)) for each in (*known, *more)}

    def _check_surroundings(self) -> None:
        if Modes.now() != self._modes:
            raise Refused("it makes a request or a write under a mode of its own")
        self.exchange.check_lent()
        changed = writes_of(self.output).changed.items()
        self.changed |= {key: each for key, each in changed if id(each) not in self.borrowed}

    def _writes(self, node: Node) -> bool:
        """Whether ``node`` may have written to memory from before the present stretch."""
        given = [tensor for each in node.all_input_nodes for tensor in tensors_of(each)]
        memory = set(map(storage_of, given))
        for tensor in tensors_of(node):
            if storage_of(tensor) not in memory:
                self._made.add(storage_of(tensor))
            elif storage_of(tensor) not in self._made and all(tensor is not t for t in given):
                self._versions.setdefault(id(tensor), (tensor, version_of(tensor)))
        return any(
            version_of(tensor) != self._versions.setdefault(id(tensor), (tensor, 0))[1]
            for tensor in given
            if storage_of(tensor) not in self._made
        )

    def _close(self, *, writes: bool) -> None:
        nodes = (each for node in self._nodes for each in (node, *node.all_input_nodes))
        tensors = {id(tensor): tensor for node in nodes for tensor in tensors_of(node)}
        if not all(each.layout is torch.strided for each in tensors.values()):
            raise Refused("it uses a tensor that is not a plain dense one")
        if self._nodes:
            layouts = {key: Layout.of(tensor) for key, tensor in tensors.items()}
            versions = {k: self._versions.get(k, (t, version_of(t)))[1] for k, t in tensors.items()}
            self.record.append(Stretch(self._nodes, writes, self._modes, layouts, versions))
        self._nodes, self._made = [], set()
        self._note_versions(list(tensors.values()))

    def _term(self, variable: Any) -> Term:
        kinds = dynamo.variables
        if id(variable) in self._terms:
            return self._terms[id(variable)][1]
        is_passed_on = not variable.is_realized() and state.is_plain(variable.peek_value())
        if is_passed_on and self.is_own(variable.source):
            return Attribute(self.path(variable.source), variable.source)
        variable = variable.realize()
        if id(variable) in self.exchange.objects:
            return Received(self.exchange.objects[id(variable)])
        if isinstance(variable, kinds.TensorVariable | kinds.SymNodeVariable):
            self.exchange.hand_out(variable)
            self.handed_out.add(node := variable.as_proxy().node)
            return node
        if is_constant(variable):
            return Constant(variable)
        if (items := items_of(variable)) is None:
            raise Refused(f"it hands out a {variable.python_type_name()}")
        term = Built(type(variable), tuple(map(self._term, items)))
        self._terms[id(variable)] = variable, term
        if isinstance(variable, kinds.ListVariable | kinds.ConstDictVariable):
            self.exchange.lend(variable)
        return term

    def _fresh(self, tx: Any, variable: Any, term: Term) -> Any:
        if isinstance(term, Attribute):
            value = self.extraction.values[term.path]
            return dynamo.variables.VariableTracker.build(tx, value, term.source).realize()
        return self.exchange.values[term.index] if isinstance(term, Received) else variable
