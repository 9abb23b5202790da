"""While Dynamo traces a model, stand one op in for each call of a repeated block."""

import contextlib
import math
import types
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from torchquilt._compat import dynamo
from torchquilt._compat.fields import version_of
from torchquilt.errors import QuiltError
from torchquilt.front.blocks.arguments import (
    Argument,
    Arguments,
    check_lack,
    is_static_tensor,
    traced_value,
)
from torchquilt.front.blocks.early import compile_while_tracing
from torchquilt.front.blocks.first_calls import share_first_calls
from torchquilt.front.blocks.op import Modes, Site
from torchquilt.front.blocks.recorded import RecordedBlock
from torchquilt.front.blocks.refusal import NeedsItsCaller, Refused
from torchquilt.front.blocks.repeating import Repetition
from torchquilt.front.blocks.requests import Exchange
from torchquilt.front.blocks.trace import Match, TracedBlock, build, moved_source, trace_block
from torchquilt.front.blocks.writes import check_unchanged, writes_of
from torchquilt.front.names import Names
from torchquilt.front.tracing.frame import Frame, summary
from torchquilt.guards.extract import Extraction, Foreign
from torchquilt.guards.guard import Guard
from torchquilt.guards.paths import LOCALS, Path, Values
from torchquilt.regions.scope import Scope, Trace, log
from torchquilt.transforms.share_repeats import ShareRepeats
from torchquilt.transforms.toolkit.pipeline import Pipeline

#: Fewer equal blocks than this are traced where they stand, which is then no slower.
MIN_REPEATS = 3
#: A kind of block is traced on its own at most this often, for calls that differ.
MAX_VARIANTS = 4
#: The trace starts over when a call strays from a recorded one: at most this often for a kind.
MAX_STRAYS = 2
#: With more equal blocks than this, autograd takes as long as a compiler that starts after Dynamo.
_SHALLOW = 16
_ARGUMENTS_DIFFER = "its arguments differ in value, layout or need of a gradient"


class BlockTracer:
    """Finds the repeated blocks in one frame's trace, and traces each kind once."""

    def __init__(
        self, pipeline: Pipeline, scope: Scope, names: Names, earlier: Iterable[Frame]
    ) -> None:
        """``earlier`` are the versions of the same function that have been traced before."""
        guards = (guard for frame in earlier for guard in frame.guards.guards)
        floats = {(path, value) for path, _, value in guards if type(value) is float}
        #: The paths of the floats that they have at several values.
        self._changing = [path for path, n in Counter(path for path, _ in floats).items() if n > 1]
        self._sharing = [each for each in pipeline if isinstance(each, ShareRepeats)]
        self._pipeline, self._scope, self._names = pipeline, scope, names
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
        self._uses: dict[TracedBlock | RecordedBlock, list[str]] = {}
        self._guards: list[Guard] = []
        #: For each kind whose shared trace is made in place: from which call on, and those traces.
        self._recorded_from: dict[Any, int] = {}
        self._recorded: dict[Any, list[RecordedBlock]] = defaultdict(list)
        #: The kinds of the calls that could not repeat a recorded call, by the numbers of both.
        self._strayed: dict[tuple[int, int], Any] = {}
        self._trace_through: Any = None

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """See Dynamo's calls of modules, for the length of one trace. No module is touched."""
        if not self._sharing:
            yield
            return
        kind, tidy = dynamo.variables.UnspecializedNNModuleVariable, "remove_unused_get_attr_nodes"
        self._trace_through, remove_unused = kind.call_function, getattr(dynamo.OutputGraph, tidy)

        def call_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            result = None if self._busy else self._stand_in(variable, tx, args, kwargs)
            return self._trace_through(variable, tx, args, kwargs) if result is None else result

        def finish(output: Any) -> None:
            """The first thing that Dynamo does to its graph once that has an output."""
            if output is self._output:
                shared = (each for each, paths in self._uses.items() if len(paths) > 1)
                share_first_calls(output, (e for e in shared if isinstance(e, RecordedBlock)))
            remove_unused(output)

        with (
            dynamo.replaced(kind, "call_function", call_function),
            dynamo.replaced(dynamo.OutputGraph, tidy, finish),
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
        apart = [each for each in self._uses if isinstance(each, TracedBlock)]
        shared = [g for traced in apart for g in traced.guards if g.path[0] != LOCALS]
        shared = [g for g in shared if g.kind != "same" or g.expected[0] != LOCALS]
        objects = {name: value for traced in apart for name, value in traced.objects.items()}
        return shared + self._guards, objects, [c for each in apart for c in each.traced_code]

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
            self._recorded.clear()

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
            place = _place_of(variable, tx)
            if any(each[: len(place)] == place for each in self._changing):
                raise Refused("a shared trace fixes its floats, and one of them keeps changing")
            if self._calls < self._recorded_from.get(kind, math.inf):
                try:
                    return self._call(variable, tx, kind, path, place, Arguments(args, kwargs))
                except NeedsItsCaller:
                    self._recorded_from[kind] = self._calls
            return self._call_in_place(variable, tx, kind, path, place, (args, kwargs))
        except Refused as refusal:
            self._refuse(kind, path, refusal)
            return None

    def _refuse(self, kind: Any, path: str, refusal: Refused) -> None:
        self._refused_from[kind] = self._calls
        self._notes[Trace("block refused", path, f"traced call by call: {refusal}")] = None

    def _set_apart(self, variants: Sequence[Any], path: str, why: str) -> None:
        if len(variants) >= MAX_VARIANTS:
            raise Refused(why)
        if variants:
            self._notes[Trace("block refused", path, f"traced apart from its likes: {why}")] = None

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

    def _call(
        self, variable: Any, tx: Any, kind: Any, path: str, place: Path, given: Arguments
    ) -> Any:
        traced, match = self._variant(variable.value, kind, path, given)
        check_unchanged(writes_of(tx.output).changed, match.read)
        check_lack(tx, given.tensors, traced.missed)
        values = Values({LOCALS: {"block": variable.value}})
        inputs = [
            given.tensors[each.index]
            if isinstance(each, Argument)
            else build(tx, values[each[0]], moved_source(each[1], "L['block']", variable.source))
            for each in traced.inputs
        ]
        if not all(is_static_tensor(traced_value(each)) for each in inputs):
            raise Refused("the size of a weight or a buffer is dynamic")
        self._uses.setdefault(traced, []).append(path)
        self._guards += traced.guards_at(place)
        with _inside(variable, tx):
            proxies = tuple(each.as_proxy() for each in inputs)
            node = tx.output.create_proxy("call_function", site := Site(traced.block), proxies, {})
            results = dynamo.wrap_fx_proxy(tx, node).items
        site.versions = [
            (fake, version_of(fake)) for fake in map(traced_value, [*inputs, *results])
        ]
        if len(self._uses[traced]) == 2 and self._counts[kind] <= _SHALLOW:
            compile_while_tracing(tx.output.graph, traced.block, self._pipeline, self._scope)
        return given.results(traced.returned, results)

    def _variant(
        self, module: torch.nn.Module, kind: Any, path: str, given: Arguments
    ) -> tuple[TracedBlock, Match]:
        """The trace that is valid for this call of ``module``, made now if there is none."""
        key, variants = repr((given.key(), Modes.now())), self._variants[kind]
        why = _ARGUMENTS_DIFFER
        for traced in (traced for traced_key, traced in variants if traced_key == key):
            match = traced.match(module)
            if match.difference is None:
                return traced, match
            why = f"its {match.difference}"
        self._set_apart(variants, path, why)
        with self._unshared():
            traced = trace_block(module, given)
        variants.append((key, traced))
        match = traced.match(module)
        if match.difference is not None:
            raise Refused(f"it changes each time that it is read: its {match.difference}")
        return traced, match

    def _call_in_place(
        self, variable: Any, tx: Any, kind: Any, path: str, place: Path, call: Any
    ) -> Any:
        """Repeat a recorded call if one fits. Otherwise have this one traced, and record it."""
        variants, why, exchange = self._recorded[kind], _ARGUMENTS_DIFFER, Exchange()
        learnt = exchange.receive_arguments(*call)
        for index, recorded in enumerate(variants):
            if (self._calls, index) in self._strayed:
                why = "an object that it is given answers it differently"
            elif (match := recorded.match(variable.value, place)).difference is not None:
                why = f"its {match.difference}"
            elif recorded.accepts(exchange, learnt):
                check_unchanged(writes_of(tx.output).changed, match.read)
                try:
                    with _inside(variable, tx), self._unshared():
                        result = Repetition(tx, variable, place, recorded, exchange).run(match)
                except Refused as refusal:
                    self._strayed[self._calls, index] = kind
                    if list(self._strayed.values()).count(kind) >= MAX_STRAYS:
                        self._refuse(kind, path, refusal)
                    _start_over()
                self._uses[recorded].append(path)
                self._guards += recorded.guards_at(place)
                return result
        self._set_apart(variants, path, why)
        try:
            with self._unshared():
                recorded = RecordedBlock(tx, variable, place, call, self._trace_through)
        except Refused as refusal:
            # The repeats inside it are to be shared in this call as in the others.
            self._refuse(kind, path, refusal)
            _start_over()
        variants.append(recorded)
        self._uses[recorded] = [path]
        return recorded.result

    @contextlib.contextmanager
    def _unshared(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False


def _place_of(variable: Any, tx: Any) -> Path:
    if (
        dynamo.mode_stack_state.stack
        or tx.symbolic_torch_function_state.mode_stack
        or dynamo.functorch_depth()
        or dynamo.graph_inputs.has_user_objects()
    ):
        raise Refused("it runs under a mode, a stream or a torch.func transform")
    try:
        return Extraction(tx.output).path(variable.source)
    except Foreign:
        raise Refused("no guard can reach it") from None


def _inside(variable: Any, tx: Any) -> Any:
    source, module = variable.get_nn_module_stack_source(), variable.value
    return dynamo.record_module_call(str(id(module)), source, tx, module)


def _start_over() -> NoReturn:
    """Of Dynamo's restarts, this one lets the next attempt meet other instructions."""
    raise dynamo.exc.UnspecializeRestartAnalysis(restart_reason="a block is traced in place")
