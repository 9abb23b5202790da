"""The pass that swaps a pattern of ops for other code or for a kernel."""

import inspect
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchquilt._compat import core
from torchquilt.errors import QuiltError, TransformError
from torchquilt.regions.program import Program
from torchquilt.regions.source import source_of
from torchquilt.regions.tidy import PLACE
from torchquilt.transforms.toolkit.inline import NeedsRealTensors, inline, laid_out
from torchquilt.transforms.toolkit.kernel import Kernel
from torchquilt.transforms.toolkit.matching import NearMiss, PatternTransform, nearest
from torchquilt.transforms.toolkit.naming import code_of
from torchquilt.transforms.toolkit.pattern import (
    FunctionPattern,
    Match,
    Mismatch,
    check_replaceable,
)
from torchquilt.transforms.toolkit.pickling import reduced
from torchquilt.transforms.toolkit.propagate import (
    InvalidGraph,
    faking,
    has_unbacked,
    kind_text,
    value_of,
    with_modes,
)
from torchquilt.transforms.toolkit.spelling import is_torch_op, node_name, op_name, spelling_of
from torchquilt.transforms.toolkit.transform import Stage


@dataclass(frozen=True, repr=False)
class ReplacePattern(PatternTransform):
    """Replaces each occurrence of ``pattern`` with a call of ``replacement``.

    Args:
        pattern: one op, or a function of torch ops whose parameters stand for any value. It
            matches however the model spells the ops: function, module, method or operator.
        replacement: takes the pattern's parameters, or the op's arguments, and returns the same
            shape and dtype. Torch code, a custom op, a ``tq.Kernel``, or code that reads the
            tensors' memory, which becomes a kernel without a backward.
        where: takes the same arguments, as fake tensors, and says whether to replace this one.
    """

    stage = Stage.REWRITE
    pattern: Any
    replacement: Callable[..., Any]
    where: Callable[..., bool] | None = None

    def __post_init__(self) -> None:
        if not callable(self.replacement) or not (
            callable(self.pattern) or isinstance(self.pattern, str)
        ):
            raise QuiltError(
                "ReplacePattern takes an op or a function, and then a function to replace it; "
                f"it got {self.pattern!r} and {self.replacement!r}."
            )
        _ = self._pattern  # so that a pattern that cannot be read is refused here

    @cached_property
    def _pattern(self) -> "FunctionPattern | _OpPattern":
        if isinstance(self.pattern, str | type) or is_torch_op(self.pattern):
            return _OpPattern(self.pattern, self.replacement)
        return FunctionPattern(self.pattern)

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.replacement, like=self._pattern.function)

    def apply(self, program: Program) -> Program:
        self.report(program, *self.rewrite(program))
        return program

    def rewrite(self, program: Program) -> tuple[int, str]:
        """Do the work inside another pass. Returns the matches, and the likely cause of none."""
        if program.direction != "traced":
            raise TransformError("A pattern is replaced before autograd, in the stage REWRITE.")
        misses: list[Mismatch] = []
        # The bodies of checkpoints and conditions are graphs of their own.
        modules = [each for each in program.graph_module.modules() if isinstance(each, GraphModule)]
        matches = sum(self._rewrite(module, misses) for module in modules)

        def cause() -> str:
            if not misses:
                names = (node_name(node) for module in modules for node in module.graph.nodes)
                return nearest("op", [self._pattern.last], names)
            miss = max(misses, key=lambda each: each.depth)
            return NearMiss(f"The nearest is at '{miss.node}' ({source_of(miss.node)}): {miss}.")

        return matches, "" if matches else cause()

    def _rewrite(self, module: GraphModule, misses: list[Mismatch]) -> int:
        nodes, last = list(module.graph.nodes), self._pattern.last
        made: set[Node] = set()
        count = 0
        with faking(nodes), closing(with_modes(nodes)) as ordered:
            for node in ordered:
                if node_name(node).rstrip("_") != last.rstrip("_"):
                    continue
                try:
                    match = self._pattern.match(node)
                    check_replaceable(match)
                    self._check_wanted(match, made)
                except Mismatch as miss:
                    misses.append(miss)
                else:
                    made.update(self._replace(module, match))
                    count += 1
        if count:
            module.recompile()
        return count

    def _check_wanted(self, match: Match, made: set[Node]) -> None:
        if not made.isdisjoint(match.nodes):
            raise Mismatch("it overlaps an earlier match", match.root, 0)
        args, kwargs = torch.fx.map_arg((match.args, match.kwargs), value_of)
        if self.where is not None and not self.where(*args, **kwargs):
            raise Mismatch(f"where={code_of(self.where)} refused it", match.root, 2000)

    def _replace(self, module: GraphModule, match: Match) -> list[Node]:
        graph, node, previous = module.graph, match.root, match.root.prev
        with graph.inserting_before(node):
            try:
                result = inline(graph, self.replacement, match.args, match.kwargs)
            except NeedsRealTensors:
                result = inline(graph, self._kernel, match.args, match.kwargs)
        if (now := kind_text(value_of(result))) != (was := kind_text(value_of(node))):
            problem = f"the replacement's shape or type is {now}, where '{node}' was {was}"
            raise InvalidGraph(problem, node)
        if _is_view(value_of(result), match) and not _is_view(value_of(node), match):
            # The model may write to what it takes for a new tensor.
            with graph.inserting_before(node):
                result = inline(graph, torch.clone, (result,), {})
        if _memory_order(value_of(node)) != _memory_order(value_of(result)):
            # A later `view` in the model counts on the strides that it had.
            with graph.inserting_before(node):
                result = inline(graph, laid_out, (result, value_of(node).dim_order()), {})
        made = []
        while (previous := previous.next) is not node:
            previous.meta.update({key: node.meta[key] for key in PLACE if key in node.meta})
            previous.meta["source_fn_stack"] = [(previous.name, previous.target)]
            made.append(previous)
        node.replace_all_uses_with(result)
        for each in reversed(match.nodes):
            if not each.users:
                graph.erase_node(each)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self)


class _OpPattern:
    """One op, with whatever arguments the replacement can take."""

    def __init__(self, op: Any, replacement: Callable[..., Any]) -> None:
        self.last = op_name(op)
        self._parameters = _parameters(replacement)

    def function(self, *args: Any, **kwargs: Any) -> Any:
        namespace, _, name = self.last.rpartition("::")
        return getattr(getattr(torch.ops, namespace or "aten"), name)(*args, **kwargs)

    def match(self, root: Node) -> Match:
        call = spelling_of(root)
        if call.name != self.last:
            raise Mismatch(f"it calls {call.name} where the pattern calls {self.last}", root, 0)
        given, order = call.given(), list(call.arguments)
        # What has no default goes by position, as do as many more as the replacement requires.
        names = [each.name for each in self._parameters or ()]
        positional = [each for each in self._parameters or () if each.kind is not each.KEYWORD_ONLY]
        required = sum(each.default is each.empty for each in positional)
        count = sum(key not in call.defaults for key in order)
        while (
            count < min(required, len(order)) and positional[count].name not in order[count + 1 :]
        ):
            count += 1
        args = tuple(call.arguments[key] for key in order[:count])
        needed = {each.name for each in self._parameters or () if each.default is each.empty}
        kwargs = {key: call.arguments[key] for key in order[count:] if key in {*given, *needed}}
        if self._parameters is not None:
            for key in [key for key in kwargs if key not in names]:
                if (
                    order.index(key) != len(args)
                    or len(args) >= len(positional)
                    or not isinstance(kwargs[key], Node)
                ):
                    reason = f"it has {key}={kwargs[key]!r}, which the replacement does not take"
                    raise Mismatch(reason, root, 1)
                args += (kwargs.pop(key),)
        return Match(root, [root], args, kwargs)


def _memory_order(value: Any) -> list[int]:
    if not torch.is_tensor(value) or value.layout is not torch.strided or has_unbacked(value):
        return []
    return [dim for dim in value.dim_order() if str(value.shape[dim]) != "1"]


def _is_view(value: Any, match: Match) -> bool:
    """Whether ``value`` shares memory with one of the match's inputs."""
    given = map(value_of, core.pytree.tree_leaves((match.args, match.kwargs)))
    tensors = [each for each in given if torch.is_tensor(each)]
    return torch.is_tensor(value) and any(core.is_alias_of(value, each) for each in tensors)


def _parameters(function: Any) -> list[inspect.Parameter] | None:
    """The parameters of ``function``; None if it takes anything, or does not say."""
    function = function.function if isinstance(function, Kernel) else function
    function = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        found = list(inspect.signature(getattr(function, "_init_fn", function)).parameters.values())
    except (TypeError, ValueError):
        return None
    open_ended = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in found)
    return None if open_ended else found
