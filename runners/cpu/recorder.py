"""Run a callable once, note its steps, and undo what it did to its inputs and to generators."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from torchquilt._compat import core, cpu
from torchquilt._compat.fields import is_zero_tensor, schema_of
from torchquilt.errors import QuiltError
from torchquilt.regions.link import Joined
from torchquilt.regions.region import AtenCallable, Region
from torchquilt.runners.cpu.draws import privately
from torchquilt.runners.cpu.kernel import Kernel, Listener, listener
from torchquilt.runners.cpu.trace import Buffer, Step, View, flatten, region_starts, replace
from torchquilt.runners.cpu.unlaunched import Unlaunched

aten = torch.ops.aten

#: The ops of these namespaces are tagged if they draw random numbers.
_KNOWN = ("aten", "mkl", "mkldnn", "onednn", "torchquilt")
_ALLOCATORS = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty")
#: These update running statistics although their schemas do not say so.
_SILENT_WRITERS = ("native_batch_norm", "batch_norm_update_stats")


def trace(
    function: Callable[..., Sequence[Any]], args: Sequence[Any]
) -> tuple[list[Step], list[Any]]:
    """The steps of ``function(*args)``, and its results with views for tensors."""
    try:
        return _trace(function, args, unlaunched := Unlaunched(is_allowed=True))
    except Exception:
        if not unlaunched.has_skipped:
            raise
    # The made-up values may be what failed.
    return _trace(function, args, Unlaunched(is_allowed=False))


def _trace(
    function: Callable[..., Sequence[Any]], args: Sequence[Any], unlaunched: Unlaunched
) -> tuple[list[Step], list[Any]]:
    recorder = Recorder(unlaunched)
    aliases = replace(args, torch.Tensor, lambda tensor: recorder.view(tensor).tensor())
    try:
        with _heard_by(recorder), recorder:
            results = recorder.call(function, None, *aliases)
    finally:
        recorder.undo()
    return recorder.steps, replace(results, torch.Tensor, recorder.view)


class Recorder(cpu.TorchDispatchMode):
    """Notes each operator and kernel as it runs. A view is no step: it is resolved at each use.

    It keeps no intermediate alive, so recording needs no more memory than a plain run does, plus
    a copy of each input that is written.
    """

    supports_higher_order_operators = True

    def __init__(self, unlaunched: Unlaunched) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._unlaunched = unlaunched
        self.steps: list[Step] = []
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self._contents: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._generator = torch.Generator()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports Dynamo, which a loaded model has no use for.
        return False

    def view(self, tensor: torch.Tensor) -> View:
        """Where ``tensor`` lies. Memory that no step has made is an input or a constant."""
        _require_plain(tensor)
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(storage)
        if buffer is None:
            buffer = self._buffers[storage] = Buffer(storage.nbytes(), storage)
        elif buffer.bytes != storage.nbytes():
            raise QuiltError("a tensor's memory is resized, and a recording's buffers are fixed")
        shape = tuple(tensor.shape)
        return View(buffer, tensor.dtype, shape, tensor.stride(), int(tensor.storage_offset()))

    def allocated(self, tensor: torch.Tensor) -> None:
        _require_plain(tensor)
        storage = tensor.untyped_storage()
        self._buffers[storage] = Buffer(storage.nbytes())

    def launching(self, kernel: Kernel, args: Sequence[Any]) -> bool:
        views = [self.view(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        written = [view for view, writes in zip(views, kernel.writes, strict=True) if writes]
        self.steps.append(step := Step(kernel, views, written=written))
        if self._unlaunched.skips(step):
            return False
        self._save_contents(written)
        return True

    def call(
        self, function: Callable[..., Any], mutated: Sequence[bool] | None, *args: Any
    ) -> Sequence[Any]:
        """Run a region's callable. ``mutated`` marks the arguments that it may write, if known."""
        results: Sequence[Any]
        if isinstance(function, Joined):
            parts = [
                partial(self._call_region, region, part)
                for region, part in zip(function.regions, function.callables, strict=True)
            ]
            results = function.relink(parts)(list(args))
        elif type(function) is AtenCallable or getattr(function, "transparent", False):
            results = function(*args)
        else:
            written = args if mutated is None else list(itertools.compress(args, mutated))
            with core.disable_current_modes():
                results = self._run_opaque(function, args, {}, written)
        return results

    def _call_region(self, region: Region, function: Callable[..., Any], *args: Any) -> Any:
        self.steps.append(Step(region_starts, [region.name]))
        return self.call(function, [port.mutated for port in region.inputs], *args)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, core.OpOverload):
            return self._run_opaque(op, args, kwargs, [*args, *kwargs.values()])
        if op is aten.lift_fresh.default:
            op = aten.lift_fresh_copy.default
        elif op.is_view and op.namespace == "aten":
            result = op(*args, **kwargs)
            _require_plain(args[0])
            if all(core.is_alias_of(view, args[0]) for view in flatten(result)):
                return result
        step = Step(op, *replace([args, kwargs], torch.Tensor, self.view))
        _require_fixed_shapes(step)
        if names := _written_names(op):
            named = step.named()
            step.written = [view for name in names for view in flatten(named[name]) if view]
        function = op
        if op.namespace == "aten" and torch.Tag.nondeterministic_seeded in op.tags:
            function = privately(op, self._generator)
        if function is None or op.namespace not in _KNOWN:
            function = partial(_rewinding, op)
        if op.namespace not in _KNOWN:
            self._unlaunched.before_foreign_code()
        elif self._unlaunched.has_skipped:
            given = [x for x in flatten([args, list(kwargs.values())]) if torch.is_tensor(x)]
            self._unlaunched.before_operator(op, list(map(self.view, given)), given)
        with _heard_by(None):
            result = self._run(step, function, args, kwargs)
        self._unlaunched.after_operator(step)
        if _has_effect(step):
            self.steps.append(step)
        return result

    def undo(self) -> None:
        """Put back every input that a step has changed."""
        for storage, contents in self._contents.items():
            if storage.nbytes() != contents.nbytes():
                storage.resize_(contents.nbytes())
            storage.copy_(contents)

    def _run_opaque(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        written: Sequence[Any],
    ) -> Any:
        self._unlaunched.before_foreign_code()
        step = Step(function, *replace([args, kwargs], torch.Tensor, self.view))
        step.written = [self.view(t) for t in flatten(written) if isinstance(t, torch.Tensor)]
        with _heard_by(None):
            result = self._run(step, partial(_rewinding, function), args, kwargs)
        self.steps.append(step)
        return result

    def _run(
        self,
        step: Step,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        self._save_contents(step.written)
        given = {view.buffer for view in step.views()}
        result = function(*args, **kwargs)
        leaves, new = flatten(result), set()
        for tensor in (leaf for leaf in leaves if isinstance(leaf, torch.Tensor)):
            _require_plain(tensor)
            known = self._buffers.get(tensor.untyped_storage())
            if known not in given and known not in new:
                self.allocated(tensor)
                new.add(self._buffers[tensor.untyped_storage()])
        step.results = replace(leaves, torch.Tensor, self.view)
        step.made = [view for view in step.results if type(view) is View and view.buffer in new]
        return result

    def _save_contents(self, views: Sequence[View]) -> None:
        for storage in (view.buffer.storage for view in views):
            if storage is not None and storage not in self._contents:
                with core.disable_current_modes():
                    self._contents[storage] = storage.clone()


def _rewinding(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call what may draw random numbers in its own way, and put the generators back."""
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
    with core.disable_current_modes():
        states = [(each, each.get_state()) for each in (torch.default_generator, *given)]
    try:
        return function(*args, **kwargs)
    finally:
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def _heard_by(recorder: Listener | None) -> Iterator[None]:
    token = listener.set(recorder)
    try:
        yield
    finally:
        listener.reset(token)


@lru_cache(maxsize=2048)
def _written_names(op: Any) -> tuple[str, ...]:
    if op.overloadpacket.__name__ in _SILENT_WRITERS:
        return ("running_mean", "running_var", *_declared_writes(op))
    return _declared_writes(op)


def _declared_writes(op: Any) -> tuple[str, ...]:
    return tuple(a.name for a in schema_of(op).arguments if a.alias_info and a.alias_info.is_write)


def _has_effect(step: Step) -> bool:
    """Whether an operator did more than allocate, or describe memory in a new way."""
    op: Any = step.function
    if op.namespace != "aten":
        return True
    if torch.Tag.inplace_view in op.tags or op.overloadpacket.__name__ in _ALLOCATORS:
        return False
    return bool(step.made or step.written) or not any(type(r) is View for r in step.results)


def _require_plain(tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        kind = f"a {type(tensor).__name__}"
    elif not tensor.is_cpu:
        kind = f"a tensor on {tensor.device}"
    elif tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "a sparse, nested, quantized or packed tensor"
    elif tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor):
        kind = "a lazily conjugated, negated or zeroed tensor"
    else:
        return
    raise QuiltError(f"the CPU driver records plain CPU tensors, and met {kind}")


def _require_fixed_shapes(step: Step) -> None:
    op: Any = step.function
    if op is aten.index.Tensor:
        varies = any(view and view.dtype in (torch.bool, torch.uint8) for view in step.args[1])
    else:
        varies = torch.Tag.dynamic_output_shape in op.tags and not step.kwargs.get("output_size")
    if varies or torch.Tag.data_dependent_output in op.tags:
        raise QuiltError(f"{op} turns a tensor's values into a size or a Python number")
