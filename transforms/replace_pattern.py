"""The pass that swaps a pattern of ops for other code or for a kernel."""

import inspect
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchquilt._compat.fields import function_of
from torchquilt.errors import QuiltError, TransformError
from torchquilt.regions.program import Program
from torchquilt.regions.source import source_of
from torchquilt.regions.tidy import PLACE
from torchquilt.transforms.toolkit.inline import NeedsRealTensors, inline, laid_out
from torchquilt.transforms.toolkit.kernel import Kernel
from torchquilt.transforms.toolkit.match import WHOLE, Match, check_replaceable, is_view
from torchquilt.transforms.toolkit.matching import NearMiss, PatternTransform, nearest
from torchquilt.transforms.toolkit.naming import code_of
from torchquilt.transforms.toolkit.pairing import Mismatch
from torchquilt.transforms.toolkit.pattern import FunctionPattern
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
            matches however the model spells the ops: function, module, method or operator; and
            across casts, copies and reshapes that change nothing. It may return a tuple.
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
        misses: dict[Node, Mismatch] = {}
        # The bodies of checkpoints and conditions are graphs of their own.
        modules = [each for each in program.graph_module.modules() if isinstance(each, GraphModule)]
        matches = sum(self._rewrite(module, misses) for module in modules)
        if matches:
            return matches, ""
        if not misses:
            names = (node_name(node) for module in modules for node in module.graph.nodes)
            return 0, nearest("op", [self._pattern.last], names)
        return 0, self._nearest(misses)

    def _nearest(self, misses: dict[Node, Mismatch]) -> NearMiss:
        """The miss that has most of the pattern's ops. Of those, the one that got furthest."""
        shares = {root: self._pattern.resemblance(root) for root in misses}
        root = max(misses, key=lambda each: (shares[each], misses[each].depth))
        miss, (count, total) = misses[root], shares[root]
        share = f" It has {count} of the pattern's {total} ops." if total > 1 else ""
        cause = NearMiss(
            f"The nearest is at '{miss.node}' ({source_of(miss.node)}): {miss}.{share}"
        )
        cause.nearness = count, miss.depth
        return cause

    def _rewrite(self, module: GraphModule, misses: dict[Node, Mismatch]) -> int:
        nodes = list(module.graph.nodes)
        made: set[Node] = set()
        count = 0
        with faking(nodes), closing(with_modes(nodes)) as ordered:
            for node in filter(self._pattern.ends_like, ordered):
                try:
                    match = self._pattern.match(node)
                    check_replaceable(match)
                    self._check_wanted(match, made)
                except Mismatch as miss:
                    misses[node] = miss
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
            raise Mismatch(f"where={code_of(self.where)} refused it", match.root, 2 * WHOLE)

    def _replace(self, module: GraphModule, match: Match) -> list[Node]:
        graph, root, previous = module.graph, match.root, match.root.prev
        olds, spread = match.results or (root,), bool(match.results)
        with graph.inserting_before(root):
            try:
                result = inline(graph, self.replacement, match.args, match.kwargs, spread)
            except NeedsRealTensors:
                result = inline(graph, self._kernel, match.args, match.kwargs, spread)
            news = result if isinstance(result, tuple) else (result,)
            now, was = (", ".join(kind_text(value_of(n)) for n in each) for each in (news, olds))
            if now != was:
                problem = f"the replacement's shape or type is {now}, where '{root}' was {was}"
                raise InvalidGraph(problem, root)
            news = tuple(_conformed(*pair, match) for pair in zip(news, olds, strict=True))
        made = []
        while (previous := previous.next) is not root:
            previous.meta.update({key: root.meta[key] for key in PLACE if key in root.meta})
            previous.meta["source_fn_stack"] = [(previous.name, previous.target)]
            made.append(previous)
        for old, new in zip(olds, news, strict=True):
            old.replace_all_uses_with(new, lambda user: user not in match.nodes)
        for each in sorted({*match.nodes, *match.passed}, reverse=True):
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

    def ends_like(self, node: Node) -> bool:
        return node_name(node).rstrip("_") == self.last.rstrip("_")

    def resemblance(self, root: Node) -> tuple[int, int]:
        return 1, 1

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


def _conformed(new: Node, old: Node, match: Match) -> Node:
    """``new``, with memory like that of ``old``, which it replaces."""
    given = match.args, match.kwargs
    if is_view(value_of(new), given) and not is_view(value_of(old), given):
        # The model may write to what it takes for a new tensor.
        new = inline(old.graph, torch.clone, (new,), {})
    if _memory_order(value_of(old)) != _memory_order(value_of(new)):
        # A later `view` in the model counts on the strides that it had.
        new = inline(old.graph, laid_out, (new, value_of(old).dim_order()), {})
    return new


def _memory_order(value: Any) -> list[int]:
    if not torch.is_tensor(value) or value.layout is not torch.strided or has_unbacked(value):
        return []
    return [dim for dim in value.dim_order() if str(value.shape[dim]) != "1"]


def _parameters(function: Any) -> list[inspect.Parameter] | None:
    """The parameters of ``function``; None if it takes anything, or does not say."""
    function = function.function if isinstance(function, Kernel) else function
    function = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        found = list(inspect.signature(function_of(function)).parameters.values())
    except (TypeError, ValueError):
        return None
    open_ended = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in found)
    return None if open_ended else found
