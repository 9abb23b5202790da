"""Repeat a recorded call for another block: its shared steps, and its requests traced anew."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from torchquilt._compat import dynamo
from torchquilt._compat.fields import version_of
from torchquilt._compat.sizes import symbols_shared
from torchquilt.front.blocks.arguments import check_lack, traced_value
from torchquilt.front.blocks.op import Block, Layout, Modes, Site
from torchquilt.front.blocks.recorded import RecordedBlock
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.requests import (
    Attribute,
    Built,
    Constant,
    Exchange,
    Received,
    Request,
    Term,
    built,
    is_builtin,
)
from torchquilt.front.blocks.sizes import agree
from torchquilt.front.blocks.stretches import Plan, Stack, Step, filled, value_of
from torchquilt.front.blocks.trace import Match, build, moved_path, moved_source
from torchquilt.front.blocks.writes import check_unchanged, writes_of
from torchquilt.guards.extract import Extraction
from torchquilt.guards.paths import Path


class Repetition:
    """One call of the module ``variable``, whose arguments ``exchange`` has received."""

    def __init__(
        self, tx: Any, variable: Any, place: Path, recorded: RecordedBlock, exchange: Exchange
    ) -> None:
        self._tx, self._source, self._place = tx, variable.source, place
        self._recorded, self._exchange = recorded, exchange
        self._values = Extraction(tx.output).values
        #: This call's variable for each step, node and container of the recorded call.
        self._made: dict[Any, Any] = {}

    def run(self, match: Match) -> Any:
        """The block's result. A refusal leaves the outer trace half done, to be started over."""
        recorded = self._recorded
        self._take_received()
        for step in recorded.steps:
            if isinstance(step, Plan):
                self._follow(step)
            else:
                # All that torch has worked out about the first layer's tensors then serves again.
                with symbols_shared(self._tx.output.shape_env):
                    self._ask(step)
                check_unchanged(writes_of(self._tx.output).changed, match.read)
        result = self._build(recorded.returned)
        check_lack(self._tx, self._exchange.tensor_variables(), recorded.missed)
        return result

    def _take_received(self) -> None:
        for node, variable in zip(self._recorded.nodes, self._exchange.values, strict=False):
            self._made.setdefault(node, variable)

    def _ask(self, request: Request) -> None:
        exchange, function = self._exchange, self._build(request.function)
        args = list(map(self._build, request.args))
        kwargs = {name: self._build(term) for name, term in request.kwargs.items()}
        tensors = list(map(traced_value, exchange.tensor_variables()))
        layouts = tuple(map(Layout.of, tensors))
        try:
            with self._inside(request.stack), self._recorded.notes.hiding_borrowed(_raise):
                if is_builtin(function, operator.setitem):  # as Dynamo takes the instruction
                    answer = args[0].call_method(self._tx, "__setitem__", args[1:], {})
                else:
                    answer = function.call_function(self._tx, args, kwargs)
        except (dynamo.exc.ObservedException, dynamo.exc.Unsupported) as error:
            raise Refused("an object that it is given fails on one of its requests") from error
        exchange.check_lent()
        learnt = tuple(exchange.receive(answer) for _ in request.answer)
        now = learnt, tuple(map(Layout.of, tensors)), Modes.now()
        if not agree((request.answer, layouts, self._recorded.modes), now):
            raise Refused("an object that it is given answers it differently")
        self._take_received()

    def _follow(self, plan: Plan) -> None:
        for step in plan.steps:
            stack = step.like.meta.get("nn_module_stack", {}) if step.like else {}
            with self._inside(self._recorded.notes.inner_stack(stack)):
                self._made[step] = self._take(step)
        for node, given in plan.gives.items():
            self._made[node] = self._variable(given)

    def _take(self, step: Step) -> Any:
        tx, kinds, target = self._tx, dynamo.variables, step.target
        if target is operator.getitem and isinstance(step.args[0], Step):
            several = self._made[step.args[0]]
            if isinstance(several, kinds.BaseListVariable):
                return several.items[step.args[1]]
        args, kwargs = filled(
            (step.args, step.kwargs), lambda each: self._variable(each).as_proxy()
        )
        if isinstance(target, Block):
            inputs = [value_of(proxy.node) for proxy in args[len(target.sizes) :]]
            if not agree(tuple(target.inputs), tuple(map(Layout.of, inputs))):
                raise Refused("its tensors differ in layout or need of a gradient")
            target = Site(target)
        proxy = tx.output.create_proxy(step.op, target, args, dict(kwargs))
        if step.like is None and not isinstance(target, Site):
            return kinds.SymNodeVariable.create(tx, proxy, step.value)
        if step.like is not None:
            proxy.node.meta["stack_trace"] = step.like.meta.get("stack_trace")
        if step.value is None:  # there for its effect
            return dynamo.utils.get_fake_value(proxy.node, tx)
        result = dynamo.wrap_fx_proxy(tx, proxy)
        if isinstance(target, Site):
            fakes = [*inputs, *map(traced_value, result.items)]
            target.versions = [(fake, version_of(fake)) for fake in fakes]
        return result

    def _variable(self, given: Any) -> Any:
        """This call's variable for a step, a node, or a size."""
        kinds = dynamo.variables
        if isinstance(given, tuple):
            return kinds.lists.SizeVariable(list(map(self._variable, given)))
        if not isinstance(given, Step | Node):
            return kinds.ConstantVariable.create(given)
        if given not in self._made:
            assert isinstance(given, Node)
            if weight := self._recorded.weights.get(given):
                self._made[given] = self._own(*weight)
            elif given in self._recorded.weights and hasattr(value_of(given), "shape"):
                argument = given.meta["grapharg"]
                self._made[given] = build(self._tx, argument.example, argument.source)
            else:
                proxy = self._tx.output.root_tracer.proxy(given)
                self._made[given] = kinds.SymNodeVariable(proxy, value_of(given))
        return self._made[given]

    def _own(self, path: Path, source: Any) -> Any:
        value = self._values[moved_path(path, self._recorded.notes.place, self._place)]
        return build(
            self._tx, value, moved_source(source, self._recorded.source.name, self._source)
        )

    def _build(self, term: Term) -> Any:
        match term:
            case Constant():
                return term.variable
            case Received():
                return self._exchange.values[term.index]
            case Attribute():
                return self._own(term.path, term.source)
            case Built():
                if term not in self._made:
                    self._made[term] = built(term.kind, list(map(self._build, term.items)))
                    self._exchange.lend(self._made[term])
                return self._made[term]
        self._exchange.hand_out(variable := self._variable(term))
        return variable

    @contextlib.contextmanager
    def _inside(self, stack: Stack) -> Iterator[None]:
        """Be inside these of the block's modules."""
        calls = self._tx.nn_module_stack
        prefix = next(reversed(calls.values()))[0]
        calls.update({f"{prefix}.{k}": (f"{prefix}.{p}", kind) for k, (p, kind) in stack.items()})
        try:
            yield
        finally:
            for key in stack:
                del calls[f"{prefix}.{key}"]


def _raise(refusal: Refused) -> None:
    raise refusal
