"""While Dynamo traces a model, stand one op in for each call of a repeated block."""

import contextlib
import math
import types
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from torchquilt._compat import dynamo
from torchquilt._compat.fields import version_of
from torchquilt.errors import QuiltError
from torchquilt.front.blocks.arguments import Argument, Arguments, is_static_tensor, traced_value
from torchquilt.front.blocks.op import Modes, Site
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.trace import Match, TracedBlock, moved_source, trace_block
from torchquilt.front.blocks.writes import writes_of
from torchquilt.front.names import Names
from torchquilt.front.tracing.frame import summary
from torchquilt.guards.extract import Extraction, Foreign
from torchquilt.guards.guard import Guard
from torchquilt.guards.paths import LOCALS
from torchquilt.regions.scope import Trace, log
from torchquilt.transforms.share_repeats import ShareRepeats
from torchquilt.transforms.toolkit.pipeline import Pipeline

#: Fewer equal blocks than this are traced where they stand, which is then no slower.
MIN_REPEATS = 3
#: A kind of block is traced on its own at most this often, for calls that differ.
MAX_VARIANTS = 4


class BlockTracer:
    """Finds the repeated blocks in one frame's trace, and traces each kind once."""

    def __init__(self, pipeline: Pipeline, names: Names) -> None:
        self._sharing = [each for each in pipeline if isinstance(each, ShareRepeats)]
        self._names = names
        self._kinds: dict[int, Any] = {}
        self._counts: Counter[Any] = Counter()
        self._variants: dict[Any, list[tuple[str, TracedBlock]]] = defaultdict(list)
        #: For each kind that is traced in place, the number of the call from which on it is.
        self._refused_from: dict[Any, int] = {}
        self._calls = 0
        self._first_path = ""
        self._notes: dict[Trace, None] = {}
        self._busy = False
        self._output: Any = None
        self._uses: dict[TracedBlock, list[str]] = {}
        self._guards: list[Guard] = []

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """See Dynamo's calls of modules, for the length of one trace. No module is touched."""
        kind = dynamo.variables.UnspecializedNNModuleVariable
        trace_through = kind.call_function

        def call_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            result = None if self._busy else self._stand_in(variable, tx, args, kwargs)
            return trace_through(variable, tx, args, kwargs) if result is None else result

        with dynamo.replaced(
            kind, "call_function", call_function if self._sharing else trace_through
        ):
            yield

    def retreat(self, error: Exception) -> bool:
        """After a failed trace: share nothing more. False if sharing had no part in the trace."""
        cause = getattr(error, "inner_exception", error)
        is_models = isinstance(error, dynamo.exc.Unsupported | dynamo.exc.SkipFrame)
        if not (self._sharing and self._first_path) or is_models or isinstance(cause, QuiltError):
            return False
        log.info("the trace with shared blocks failed", exc_info=error)
        reason = f"traced call by call: with shared blocks the trace failed ({summary(cause)})"
        self._sharing, self._notes = [], {Trace("block refused", self._first_path, reason): None}
        return True

    def outcome(self, output: Any) -> tuple[list[Guard], dict[str, Any], list[types.CodeType]]:
        """What the blocks add to the finished trace: guards, their root objects, traced code."""
        self._follow(output)
        shared = [g for traced in self._uses for g in traced.guards if g.path[0] != LOCALS]
        shared = [g for g in shared if g.kind != "same" or g.expected[0] != LOCALS]
        objects = {name: value for traced in self._uses for name, value in traced.objects.items()}
        return shared + self._guards, objects, [c for each in self._uses for c in each.traced_code]

    def report(self) -> list[Trace]:
        """Which blocks were traced once, and why others were not."""
        once = [
            Trace(
                "block", paths[0], f"traced once for {len(paths)} calls, {paths[0]} to {paths[-1]}"
            )
            for paths in self._uses.values()
            if len(paths) > 1
        ]
        return [*once, *self._notes]

    def _follow(self, output: Any) -> None:
        """Dynamo starts over at a graph break. Traced blocks stay valid; their calls do not.

        It insists on meeting the same instructions again, so each call is decided as before.
        """
        if output is not self._output:
            self._output, self._uses, self._guards, self._calls = output, {}, [], 0

    def _stand_in(self, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        module, output = variable.value, tx.output
        if variable.source is None or output.current_tracer is not output.root_tracer:
            return None
        kind = self._repeated_kind(module)
        if kind is None:
            return None
        self._follow(output)
        self._calls += 1
        if self._calls >= self._refused_from.get(kind, math.inf):
            return None
        path = self._names(variable.source.name)
        self._first_path = self._first_path or path or "the model"
        try:
            return self._call(variable, tx, kind, path, Arguments(args, kwargs))
        except Refused as refusal:
            self._refused_from[kind] = self._calls
            self._notes[Trace("block refused", path, f"traced call by call: {refusal}")] = None
            return None

    def _repeated_kind(self, module: torch.nn.Module) -> Any:
        """What ``module`` has in common with its likes, if it has enough of them."""
        if id(module) not in self._kinds:
            for each in module.modules():
                if id(each) not in self._kinds:
                    self._kinds[id(each)] = kind = self._kind(each)
                    self._counts[kind] += 1
        kind = self._kinds[id(module)]
        return kind if self._counts[kind] >= MIN_REPEATS else None

    def _kind(self, module: torch.nn.Module) -> Any:
        cls = type(module)
        named = [block for each in self._sharing for block in each.blocks]
        if named:
            if not any(
                b == cls.__name__ or (isinstance(b, type) and issubclass(cls, b)) for b in named
            ):
                return None
        elif next(module.children(), None) is None:
            return None
        weights = list(module.parameters())
        if any(torch.nn.parameter.is_lazy(weight) for weight in weights):
            return None
        return cls, tuple(weight.shape for weight in weights)

    def _call(self, variable: Any, tx: Any, kind: Any, path: str, given: Arguments) -> Any:
        if (
            dynamo.mode_stack_state.stack
            or tx.symbolic_torch_function_state.mode_stack
            or dynamo.functorch_depth()
            or dynamo.graph_inputs.has_user_objects()
        ):
            raise Refused("it runs under a mode, a stream or a torch.func transform")
        try:
            place = Extraction(tx.output).path(variable.source)
        except Foreign:
            raise Refused("no guard can reach it") from None
        traced, match = self._variant(variable.value, kind, path, given)
        _check_unchanged(tx.output, match)
        given.check_lack(tx, traced.missed)
        inputs = [
            given.tensors[each.index]
            if isinstance(each, Argument)
            else _build(tx, match.guarded[each[0]], moved_source(each[1], variable.source))
            for each in traced.inputs
        ]
        if not all(is_static_tensor(traced_value(each)) for each in inputs):
            raise Refused("the size of a weight or a buffer is dynamic")
        self._uses.setdefault(traced, []).append(path)
        self._guards += traced.guards_at(place)
        source, module = variable.get_nn_module_stack_source(), variable.value
        with dynamo.record_module_call(str(id(module)), source, tx, module):
            proxies = tuple(each.as_proxy() for each in inputs)
            node = tx.output.create_proxy("call_function", site := Site(traced.block), proxies, {})
            results = dynamo.wrap_fx_proxy(tx, node).items
        site.versions = [
            (fake, version_of(fake)) for fake in map(traced_value, [*inputs, *results])
        ]
        return given.results(traced.returned, results)

    def _variant(
        self, module: torch.nn.Module, kind: Any, path: str, given: Arguments
    ) -> tuple[TracedBlock, Match]:
        """The trace that is valid for this call of ``module``, made now if there is none."""
        key, variants = repr((given.key(), Modes.now())), self._variants[kind]
        why = "its arguments differ in value, layout or need of a gradient"
        for traced in (traced for traced_key, traced in variants if traced_key == key):
            match = traced.match(module)
            if match.difference is None:
                return traced, match
            why = f"its {match.difference}"
        if len(variants) >= MAX_VARIANTS:
            raise Refused(why)
        if variants:
            self._notes[Trace("block refused", path, f"traced apart from its likes: {why}")] = None
        self._busy = True
        try:
            traced = trace_block(module, given)
        finally:
            self._busy = False
        variants.append((key, traced))
        match = traced.match(module)
        if match.difference is not None:
            raise Refused(f"it changes each time that it is read: its {match.difference}")
        return traced, match


def _build(tx: Any, value: Any, source: Any) -> Any:
    return dynamo.variables.VariableTracker.build(tx, value, source).realize()


def _check_unchanged(output: Any, match: Match) -> None:
    """The block was matched against real objects, which lack the writes traced so far."""
    changed = writes_of(output).changed
    read = set(map(id, [*match.guarded.values(), *match.compared])) if changed else set()
    for key, variable in changed.items():
        if key in read or isinstance(variable, dynamo.variables.NewGlobalVariable):
            raise Refused("it may read an attribute or a global that the model has just set")
