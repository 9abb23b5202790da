"""Find where a function's ops occur in a torch-level graph."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from torchquilt._compat import core
from torchquilt.errors import QuiltError
from torchquilt.transforms.toolkit.match import Match, is_view
from torchquilt.transforms.toolkit.naming import code_of
from torchquilt.transforms.toolkit.pairing import (
    Mismatch,
    Pair,
    argument_pairs,
    item_pairs,
    matched_name,
)
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.same_value import (
    COPIES,
    NAMED_CASTS,
    cast_source,
    same_values,
)
from torchquilt.transforms.toolkit.spelling import node_name, same_constant

#: What a pattern may ask of a tensor. The tracer has left only the answers in the graph.
_QUESTIONS = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "stride")


@dataclass(frozen=True)
class _Attempt:
    """A match in the making."""

    #: Casts between this dtype and wider ones are seen through. None: only casts to the same.
    precision: torch.dtype | None
    #: Where the pattern writes, a copy is not as good as its original.
    writes: bool
    #: The graph's value for each of the pattern's parameters and ops.
    bound: dict[Node, Any] = field(default_factory=dict)
    inside: tuple[Node, ...] = ()
    passed: tuple[Node, ...] = ()
    #: What can be compared only once the parameters are known.
    questions: tuple[Pair, ...] = ()

    @property
    def depth(self) -> int:
        return sum(each.op != "placeholder" for each in self.bound)

    def options(self, found: Any) -> list[tuple[Any, list[Node]]]:
        return [(found, [])] if self.writes else same_values(found, self.precision)

    def binding(self, wanted: Node, found: Any, passed: list[Node]) -> "_Attempt":
        bound = {**self.bound, wanted: found}
        if wanted.op == "placeholder":
            return replace(self, bound=bound, passed=(*self.passed, *passed))
        return replace(self, bound=bound, inside=(*self.inside, found, *passed))


class FunctionPattern:
    """The ops that a function calls. Its parameters stand for any value."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        graph = Graph()
        tracer = GraphAppendingTracer(graph)
        try:
            self._wildcards = [graph.placeholder(name) for name in _names(function)]
            returned = function(*(Proxy(node, tracer) for node in self._wildcards))
        except Exception as error:
            raise QuiltError(
                f"Cannot read the pattern {code_of(function)}: {type(error).__name__}: {error}. A "
                "pattern calls torch ops on its parameters, without branching on them; a tensor "
                "that it needs, such as a weight, is one more parameter."
            ) from error
        self._is_tuple = isinstance(returned, tuple | list)
        results = list(returned) if self._is_tuple else [returned]
        self._results = [each.node for each in results if isinstance(each, Proxy)]
        self._root = max(self._results, default=None) or graph.output(None)
        self._asked: set[Node] = set()
        for node in graph.nodes:
            if _is_question(node) or (
                node.all_input_nodes and self._asked.issuperset(node.all_input_nodes)
            ):
                self._asked.add(node)
        self._ops = self._ops_behind(self._root)
        if not results or len(self._ops.intersection(self._results)) != len(results):
            raise QuiltError(
                f"The pattern {code_of(function)} must return one tensor, which an op computes; "
                "or a tuple of that and values from which it is computed."
            )
        if unused := [node.name for node in self._wildcards if not node.users]:
            raise QuiltError(
                f"The pattern {code_of(function)} does not use its parameter {unused[0]!r}, so "
                "nothing in a graph can stand for it. Remove it."
            )
        self._writes = any(
            node_name(node).endswith("_") or "out" in node.kwargs for node in self._ops
        )
        #: The plain name of the pattern's last op.
        self.last = matched_name(self._root)

    def ends_like(self, node: Node) -> bool:
        """Whether ``node`` calls the pattern's last op, perhaps in place."""
        return matched_name(node).rstrip("_") == self.last.rstrip("_")

    def match(self, root: Node) -> Match:
        """The occurrence that ends at ``root``. Raises ``Mismatch`` if there is none."""
        dtype = _dtype(root)
        precisions = [None, dtype] if dtype in NAMED_CASTS.values() else [None]
        todo = [(self._root, root, root)]
        done = self._first(((todo, _Attempt(each, self._writes)) for each in precisions), root)
        args = tuple(done.bound[each] for each in self._wildcards)
        results = tuple(done.bound[each] for each in self._results if self._is_tuple)
        return Match(root, sorted(set(done.inside)), args, {}, results, sorted(set(done.passed)))

    def resemblance(self, root: Node) -> tuple[int, int]:
        """How many of the pattern's ops lead to ``root``, out of how many.

        It reads on past a difference: an op too many, too few or in place of another.
        """

        @functools.cache
        def common(wanted: Node, found: Node, slips: int) -> frozenset[Node]:
            ours = [each for each in wanted.all_input_nodes if each in self._ops]
            is_same = matched_name(wanted) == matched_name(found)
            ways = [frozenset[Node]()]
            if is_same or slips:
                left, theirs = slips - (not is_same), found.all_input_nodes
                best = (max((common(w, f, left) for f in theirs), key=len) for w in ours if theirs)
                ways.append(frozenset([wanted] * is_same).union(*best))
            ways += [common(wanted, each, slips) for each, _ in same_values(found, dtype)[1:2]]
            if slips:
                ways += [common(wanted, each, slips - 1) for each in found.all_input_nodes]
                ways += [common(each, found, slips - 1) for each in ours]
            return max(ways, key=len)

        dtype = _dtype(root)
        return len(common(self._root, root, 2)), len(self._ops)

    def _ops_behind(self, node: Node) -> set[Node]:
        if node.op in ("placeholder", "output") or node in self._asked:
            return set()
        return {node}.union(*map(self._ops_behind, node.all_input_nodes))

    def _first(self, ways: Iterator[tuple[list[Pair], _Attempt]], root: Node) -> _Attempt:
        """The first of ``ways`` that leads to a match. Otherwise, the miss that got furthest."""
        misses = []
        for todo, attempt in ways:
            try:
                return self._unify(list(todo), attempt, root)
            except Mismatch as miss:
                misses.append(miss)
        raise max(misses, key=lambda miss: miss.depth)

    def _unify(self, todo: list[Pair], attempt: _Attempt, root: Node) -> _Attempt:
        """Pair each wanted value with the one found, at the node that takes it. Backtracks."""
        while todo:
            wanted, found, at = pair = todo.pop()
            if not isinstance(wanted, Node):
                if (items := item_pairs(wanted, found)) is not None:
                    todo += [(left, right, at) for left, right in items]
                elif not same_constant(wanted, found):
                    reason = f"it has {found!r} where the pattern has {wanted!r}"
                    raise Mismatch(reason, at, attempt.depth)
            elif wanted in self._asked:
                attempt = replace(attempt, questions=(*attempt.questions, pair))
            elif wanted.op == "placeholder":
                attempt = _with_parameter(attempt, pair)
            elif wanted in attempt.bound:
                attempt = _with_same_op(attempt, pair)
            else:
                ways = self._ways(attempt, pair)
                return self._first((([*todo, *more], each) for more, each in ways), root)
        self._check_answers(attempt, root)
        return attempt

    def _ways(self, attempt: _Attempt, pair: Pair) -> list[tuple[list[Pair], _Attempt]]:
        """The ways in which one of the pattern's ops may stand in the graph. At least one."""
        wanted, found, at = pair
        name, is_root = matched_name(wanted), wanted is self._root
        options = attempt.options(found)[: 1 if is_root else None]
        ways: list[tuple[list[Pair], _Attempt]] = []
        misses = []
        if dtype := _dtype_of_cast(wanted):
            asked = dtype[0], _dtype(found), at
            attempt = replace(attempt, questions=(*attempt.questions, asked))
        for node, passed in options:
            try:
                if dtype and (source := cast_source(node)):
                    pairings = [[(wanted.args[0], source, node)]]
                else:
                    pairings = argument_pairs(wanted, node, at, attempt.depth, attempt.precision)
                ways += [(pairs, attempt.binding(wanted, node, passed)) for pairs in pairings]
            except Mismatch as miss:
                misses.append(miss)
        if (dtype or name in COPIES) and not self._writes and wanted not in self._results:
            ways.append(([(wanted.args[0], found, at)], attempt))  # here it would do nothing
        if not ways:
            raise max(reversed(misses), key=lambda miss: miss.depth)
        return ways

    def _check_answers(self, attempt: _Attempt, root: Node) -> None:
        for wanted, found, at in attempt.questions:
            answer = _answer(wanted, attempt.bound, at)
            if isinstance(found, torch.dtype):
                answer = getattr(answer, "dtype", answer)  # as in x.to(other)
            if str(answer) != str(_plain(found)):
                reason = f"it has {found!r} where the pattern has {answer!r}"
                raise Mismatch(reason, at, attempt.depth)
        if any(node_name(each) in COPIES for each in self._ops - attempt.bound.keys()):
            given = [attempt.bound[each] for each in self._wildcards]
            if is_view(value_of(root), given):
                raise Mismatch("it is a view, where the pattern copies", root, attempt.depth)
        # The replacement has the dtype of its arguments, which must then be that of its results.
        for each in (*self._wildcards, *self._results) if attempt.precision else ():
            for node in core.pytree.tree_leaves(attempt.bound[each]):
                dtype = _dtype(node)
                if dtype in NAMED_CASTS.values() and dtype != attempt.precision:
                    reason = f"it casts to {attempt.precision}, and its {each} is {dtype}"
                    raise Mismatch(reason, root, attempt.depth)


def _with_parameter(attempt: _Attempt, pair: Pair) -> _Attempt:
    """A parameter stands for the latest node that all its uses have the value of."""
    wanted, found, _ = pair
    options = attempt.options(found)
    if attempt.precision:  # from before the model widened it
        options = [o for o in options if _dtype(o[0]) == attempt.precision] or options
    if wanted not in attempt.bound:
        return attempt.binding(wanted, *options[0])
    for earlier, before in attempt.options(attempt.bound[wanted]):
        for node, passed in options:
            if node is earlier or same_constant(node, earlier):
                return attempt.binding(wanted, node, [*before, *passed])
    raise _twice(attempt, pair)


def _with_same_op(attempt: _Attempt, pair: Pair) -> _Attempt:
    wanted, found, _ = pair
    for node, passed in attempt.options(found):
        if node is attempt.bound[wanted]:
            return attempt.binding(wanted, node, passed)
    raise _twice(attempt, pair)


def _twice(attempt: _Attempt, pair: Pair) -> Mismatch:
    wanted, found, at = pair
    return Mismatch(
        f"{wanted} would be both {attempt.bound[wanted]} and {found}", at, attempt.depth
    )


def _names(function: Callable[..., Any]) -> list[str]:
    called = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = inspect.signature(called).parameters
    except ValueError:  # a partial of a built-in, which does not say
        return ["input"]
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, each in parameters.items() if each.kind in positional]


def _is_question(node: Node) -> bool:
    asked = node.args[1] if node.target is getattr else node.target
    return node.op != "placeholder" and asked in _QUESTIONS


def _dtype(node: Any) -> Any:
    return getattr(value_of(node), "dtype", None)


def _dtype_of_cast(wanted: Node) -> list[Any]:
    """What says the dtype, if ``wanted`` is a cast that changes nothing else; or nothing."""
    if matched_name(wanted) != "to":
        return []
    if dtype := NAMED_CASTS.get(node_name(wanted)):
        return [dtype]
    given = [*wanted.args[1:], *wanted.kwargs.values()]
    if len(given) == 1 and isinstance(given[0], Node):
        is_dtype = given[0].target is getattr and given[0].args[1] == "dtype"
        return given if is_dtype or node_name(wanted) == "type_as" else []
    return given if len(given) == 1 and isinstance(given[0], torch.dtype) else []


def _plain(value: Any) -> Any:
    value = value_of(value)
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def _answer(question: Any, bound: dict[Node, Any], at: Node) -> Any:
    def evaluate(node: Node) -> Any:
        if node in bound:
            return value_of(bound[node])
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), evaluate)
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    try:
        return _plain(torch.fx.map_arg(question, evaluate))
    except (AttributeError, IndexError) as error:
        raise Mismatch(f"the pattern's {question} has no value here: {error}", at, 0) from error
