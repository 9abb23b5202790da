"""Find the ops that wait for the device by watching a warm-up, and record around them."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchquilt._compat import capture as private
from torchquilt._compat import cpu
from torchquilt.runners.buffers.layout import Layout, frozen, storage_id
from torchquilt.runners.cuda.graphs import Graphs
from torchquilt.runners.driver import RECORDING, Uncapturable

#: torch's sync debug mode reports a wait with this warning, and in no other way.
_WAITED = "called a synchronizing CUDA operation"
_REMEMBERED = 4096


class _Mode(cpu.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports Dynamo, which a loaded model has no use for.
        return False

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return self._handle(op, args, kwargs or {})


class _WithWarnings(torch.autograd.Function):
    """torch holds its C++ warnings back until a call such as this one's ``apply`` returns."""

    @staticmethod
    def forward(ctx: Any, work: Callable[[], None]) -> None:
        work()


_with_warnings: Callable[[Callable[[], None]], None] = _WithWarnings.apply


class Waits:
    """The calls of ops that one model's warm-ups have seen waiting, with what they returned."""

    def __init__(self) -> None:
        #: Each result as its layout, or the position of the argument that it is. None where a
        #: result cannot be given a fixed place.
        self._results: dict[Hashable, tuple[list[Layout | int | None], Any] | None] = {}
        self._ops: set[Any] = set()

    def watch(self, work: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Run ``work``, and note each op in it that waits."""
        with _counting_waits() as waits:

            def run(op: Any, args: Any, kwargs: Any) -> Any:
                waits.clear()
                results: list[Any] = []
                _with_warnings(lambda: results.append(op(*args, **kwargs)))
                [result] = results
                if waits:
                    self._note(op, private.tree_leaves((args, kwargs)), result)
                return result

            with _Mode(run):
                return work()

    def _note(self, op: Any, given: Sequence[Any], result: Any) -> None:
        leaves, structure = private.tree_flatten(result)
        positions = {id(value): i for i, value in enumerate(given) if isinstance(value, Tensor)}
        storages = {storage_id(given[i]) for i in positions.values()}
        new = [leaf for leaf in leaves if leaf is not None and id(leaf) not in positions]
        fixed = all(type(t) is Tensor and t.is_cuda for t in new)
        fixed = fixed and len(storages.union(map(storage_id, new))) == len(storages) + len(new)
        self._ops.add(op)
        self._results[_call(op, given)] = None
        if fixed:
            places = [t if t is None else positions.get(id(t), Layout.of(t)) for t in leaves]
            self._results[_call(op, given)] = places, structure
        if len(self._results) > _REMEMBERED:
            del self._results[next(iter(self._results))]

    def record(
        self, work: Callable[[], Sequence[Any]], graphs: Graphs, device: torch.device
    ) -> tuple[Sequence[Any], list[Any]]:
        """Capture ``work``, split at each op that waits. Returns its results, and those ops."""
        found: list[Any] = []

        def record_op(op: Any, args: Any, kwargs: Any) -> Any:
            given, structure = private.tree_flatten((args, kwargs))
            if op not in self._ops or (call := _call(op, given)) not in self._results:
                return op(*args, **kwargs)
            if (known := self._results[call]) is None:
                raise Uncapturable(f"{op} waits for the device, and gives the host its result")
            found.append(op)
            results = [_place(each, given, device) for each in known[0]]
            new = {i: results[i] for i, each in enumerate(known[0]) if isinstance(each, Layout)}
            bare_args, bare_kwargs = private.tree_unflatten(_addresses(given), structure)
            targets = dict(zip(new, frozen(list(new.values())), strict=True))
            graphs.split(partial(_run_into, op, bare_args, bare_kwargs, targets))
            return private.tree_unflatten(results, known[1])

        def split_work() -> Sequence[Any]:
            with _Mode(record_op):
                return work()

        return graphs.capture(split_work if self._ops else work), found


def _call(op: Any, given: Sequence[Any]) -> Hashable:
    return op, *((Layout.of(v), v.device) if isinstance(v, Tensor) else repr(v) for v in given)


def _place(result: Layout | int | None, given: Sequence[Any], device: torch.device) -> Any:
    if isinstance(result, Layout):
        return torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device=device)
    return None if result is None else given[result]


def _addresses(values: Sequence[Any]) -> list[Any]:
    """``values``, keeping no memory of the device alive."""
    tensors = {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and v.is_cuda}
    bare = dict(zip(tensors, frozen(list(tensors.values())), strict=True))
    return [bare.get(i, value) for i, value in enumerate(values)]


def _run_into(op: Any, args: Any, kwargs: Any, targets: Mapping[int, Tensor]) -> None:
    with private.DisableAutocast():
        results = private.tree_leaves(op(*args, **kwargs))
    for i, target in targets.items():
        if results[i].shape != target.shape:
            raise RuntimeError(
                f"{op} returned the shape {list(results[i].shape)} after {list(target.shape)}, "
                "for inputs of the same shapes. Give it the tag torch.Tag.dynamic_output_shape."
            )
        target.copy_(results[i])


@contextlib.contextmanager
def _counting_waits() -> Iterator[list[None]]:
    """Yields a list that grows by one at each wait of this thread."""
    waits: list[None] = []
    thread = threading.get_ident()
    with RECORDING, warnings.catch_warnings():
        mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

        def hear(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            is_wait = str(message).startswith(_WAITED)
            if is_wait and threading.get_ident() == thread:
                waits.append(None)
            if mode or not is_wait:
                show(message, *args, **kwargs)

        warnings.filterwarnings("always", _WAITED)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = hear
        try:
            torch.cuda.set_sync_debug_mode(mode or "warn")
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
