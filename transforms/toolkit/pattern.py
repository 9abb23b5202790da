"""Find where a function's ops occur in a torch-level graph."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from torchquilt.errors import QuiltError
from torchquilt.transforms.toolkit.naming import code_of
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.purity import is_pure
from torchquilt.transforms.toolkit.spelling import node_name, same_constant, spelling_of

#: What a pattern may ask of a tensor. The tracer has left only the answers in the graph.
_QUESTIONS = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "stride")
_COMMUTATIVE = ("add", "mul", "maximum", "minimum")


@dataclass
class Match:
    """One occurrence: its last node, all its nodes, and what the pattern's parameters stand for."""

    root: Node
    nodes: list[Node]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


class Mismatch(Exception):
    """Why a node is not the end of an occurrence. ``depth`` says how much of one it is."""

    def __init__(self, reason: str, node: Node, depth: int) -> None:
        super().__init__(reason)
        self.node, self.depth = node, depth


class FunctionPattern:
    """The ops that a function calls. Its parameters stand for any value."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        graph = Graph()
        tracer = GraphAppendingTracer(graph)
        try:
            self._wildcards = [graph.placeholder(name) for name in _names(function)]
            result = function(*(Proxy(node, tracer) for node in self._wildcards))
        except Exception as error:
            raise QuiltError(
                f"Cannot read the pattern {code_of(function)}: {type(error).__name__}: {error}. A "
                "pattern calls torch ops on its parameters, without branching on them; a tensor "
                "that it needs, such as a weight, is one more parameter."
            ) from error
        if not isinstance(result, Proxy) or result.node in self._wildcards:
            raise QuiltError(
                f"The pattern {code_of(function)} must return one tensor, which an op computes."
            )
        self._root = result.node
        self._asked: set[Node] = set()
        for node in graph.nodes:
            if _is_question(node) or (
                node.all_input_nodes and self._asked.issuperset(node.all_input_nodes)
            ):
                self._asked.add(node)
        if unused := [node.name for node in self._wildcards if not node.users]:
            raise QuiltError(
                f"The pattern {code_of(function)} does not use its parameter {unused[0]!r}, so "
                "nothing in a graph can stand for it. Remove it."
            )
        #: The plain name of the pattern's last op.
        self.last = node_name(self._root)

    def match(self, root: Node) -> Match:
        """The occurrence that ends at ``root``. Raises ``Mismatch`` if there is none."""
        bound = self._unify([(self._root, root, root)], {})
        nodes = [bound[each] for each in bound if each not in self._wildcards]
        args = tuple(bound[each] for each in self._wildcards)
        return Match(root, sorted(set(nodes)), args)

    def _unify(self, todo: list[tuple[Any, Any, Node]], bound: dict[Node, Any]) -> dict[Node, Any]:
        """Pair each wanted value with the one found, at the node that takes it. Backtracks."""
        questions = []
        while todo:
            wanted, found, at = todo.pop()
            depth = len(bound)
            if isinstance(wanted, Node) and wanted in self._asked:
                questions.append((wanted, found, at))
            elif isinstance(wanted, Node) and wanted in bound:
                if bound[wanted] is not found and not same_constant(bound[wanted], found):
                    raise Mismatch(f"{wanted} would be both {bound[wanted]} and {found}", at, depth)
            elif isinstance(wanted, Node) and wanted.op == "placeholder":
                bound[wanted] = found
            elif isinstance(wanted, Node):
                ways = _argument_pairs(wanted, found, at, depth)
                bound[wanted] = found
                failures = []
                for pairs in ways:
                    try:
                        return self._unify([*questions, *todo, *pairs], dict(bound))
                    except Mismatch as failure:
                        failures.append(failure)
                raise max(failures, key=lambda failure: failure.depth)
            elif (items := _item_pairs(wanted, found)) is not None:
                todo += [(left, right, at) for left, right in items]
            elif not same_constant(wanted, found):
                raise Mismatch(f"it has {found!r} where the pattern has {wanted!r}", at, depth)
        for wanted, found, at in questions:
            if str(answer := _answer(wanted, bound, at)) != str(_plain(found)):
                reason = f"it has {found!r} where the pattern has {answer!r}"
                raise Mismatch(reason, at, len(bound))
        return bound


def check_replaceable(match: Match) -> None:
    """Raise ``Mismatch`` unless the nodes can all give way to one call at the last of them."""
    inside, depth = set(match.nodes), 1000
    for node in match.nodes:
        if node is not match.root and (others := [u for u in node.users if u not in inside]):
            raise Mismatch(f"'{node}' is also used by '{others[0]}', outside it", node, depth)
    node = match.nodes[0]
    while node is not match.root:
        if node not in inside and not is_pure(node):
            reason = f"'{node}' stands inside it, and may write, draw or change a mode"
            raise Mismatch(reason, node, depth)
        node = node.next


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


def _argument_pairs(
    wanted: Node, found: Any, at: Node, depth: int
) -> list[list[tuple[Any, Any, Node]]]:
    """The ways in which the arguments of two calls may correspond."""
    if not isinstance(found, Node) or not node_name(found):
        raise Mismatch(f"it has {found!r} where the pattern calls {node_name(wanted)}", at, depth)
    ours, theirs = spelling_of(wanted), spelling_of(found)
    if ours.name != theirs.name:
        raise Mismatch(f"it calls {theirs.name} where the pattern calls {ours.name}", at, depth)
    left, right = {**theirs.defaults, **ours.arguments}, {**ours.defaults, **theirs.arguments}
    if left.keys() != right.keys():
        raise Mismatch(f"its {ours.name} has other arguments", found, depth)
    for key, value in left.items():
        is_constant = not isinstance(value, Node | tuple | list | slice)
        if is_constant and key not in ("self", "other") and not same_constant(value, right[key]):
            reason = f"it has {key}={right[key]!r} where the pattern has {key}={value!r}"
            raise Mismatch(reason, found, depth + 1)
    ways = [right]
    if ours.name in _COMMUTATIVE and "other" in right and right.get("alpha", 1) == 1:
        ways.append({**right, "self": right["other"], "other": right["self"]})
    return [[(left[key], way[key], found) for key in left] for way in ways]


def _item_pairs(wanted: Any, found: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(wanted, slice) and isinstance(found, slice):
        parts = operator.attrgetter("start", "stop", "step")
        wanted, found = parts(wanted), parts(found)
    both = isinstance(wanted, tuple | list) and isinstance(found, tuple | list)
    return list(zip(wanted, found, strict=True)) if both and len(wanted) == len(found) else None


def _plain(value: Any) -> Any:
    value = value_of(value)
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def _answer(question: Node, bound: dict[Node, Any], at: Node) -> Any:
    def evaluate(node: Node) -> Any:
        if node in bound:
            return value_of(bound[node])
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), evaluate)
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    try:
        return _plain(evaluate(question))
    except (AttributeError, IndexError) as error:
        raise Mismatch(f"the pattern's {question} has no value here: {error}", at, 0) from error
