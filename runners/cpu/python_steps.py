"""Bind a step that Python must call to its fixed buffers."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from torchquilt._compat import core
from torchquilt._compat.fields import schema_of
from torchquilt.errors import QuiltError
from torchquilt.runners.cpu.trace import Step, View, flatten, replace

aten = torch.ops.aten

#: Besides pointwise operators, those whose ``out=`` form is known to respect its buffer's layout.
_WRITE_THROUGH = frozenset(
    "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data addmm amax "  # noqa: SIM905
    "amin argmax baddbmm bmm cat cumsum gather gelu gelu_backward index index_select mean mm "
    "silu_backward sum".split()
)
_COPIES = (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)


def bind(step: Step, arena: torch.UntypedStorage) -> Callable[[], object]:
    """A function of no arguments that does ``step``."""
    function: Any = step.function
    args, kwargs, results = replace(
        [step.args, step.kwargs, step.results], View, lambda view: view.tensor(arena)
    )
    if isinstance(function, core.OpOverload):
        if not step.made and all(r is None or type(r) is View for r in step.results):
            return partial(function, *args, **kwargs)
        if len(results) == 1 and step.made and step.made[0].is_whole:
            if function in _COPIES:
                return partial(results[0].copy_, args[0])
            if found := _out_variant(function, results[0].is_contiguous()):
                return partial(found[0], *args, **kwargs, **{found[1]: results[0]})
    made = {view.buffer for view in step.made}
    stores: list[Callable[[Any], bool]] = []
    for result, fixed in zip(step.results, results, strict=True):
        if type(result) is not View:
            stores.append(partial(_is_same_value, fixed))
        elif result.buffer not in made:
            stores.append(partial(_is_same_memory, fixed))
        elif result.is_whole:
            stores.append(partial(_store, fixed))
        else:
            block = View(result.buffer, torch.uint8, (result.buffer.bytes,), (1,), 0)
            stores.append(partial(_store_block, fixed, result.offset, block.tensor(arena)))
    return partial(_call_and_store, partial(function, *args, **kwargs), stores)


@lru_cache(maxsize=2048)
def _out_variant(op: Any, contiguous: bool) -> tuple[Any, str] | None:
    """The overload of ``op`` that writes into a given tensor, and that argument's name."""
    listed = contiguous and op.overloadpacket.__name__ in _WRITE_THROUGH
    if op.namespace != "aten" or not (listed or torch.Tag.pointwise in op.tags):
        return None
    wanted = [(argument.name, str(argument.type)) for argument in schema_of(op).arguments]
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        arguments = schema_of(other).arguments
        # A generated overload only calls the plain one and copies.
        if torch.Tag.generated in other.tags or not (arguments and arguments[-1].is_out):
            continue
        if [(argument.name, str(argument.type)) for argument in arguments[:-1]] == wanted:
            return other, arguments[-1].name
    return None


def _call_and_store(call: "partial[Any]", stores: Sequence[Callable[[Any], bool]]) -> None:
    results = flatten(call())
    if len(results) != len(stores) or not all(s(r) for s, r in zip(stores, results, strict=True)):
        raise QuiltError(
            f"{call.func} returned other sizes, types, numbers or aliases than when it was "
            "recorded, so it cannot be replayed. Keep it out of captures by overriding the "
            "runner's can_capture."
        )


def _is_same_value(fixed: Any, result: Any) -> bool:
    return type(result) is type(fixed) and bool(result == fixed)


def _is_alike(fixed: torch.Tensor, result: Any) -> bool:
    is_tensor = isinstance(result, torch.Tensor)
    return is_tensor and result.shape == fixed.shape and result.dtype == fixed.dtype


def _is_same_memory(fixed: torch.Tensor, result: Any) -> bool:
    return _is_alike(fixed, result) and result.data_ptr() == fixed.data_ptr()


def _store(fixed: torch.Tensor, result: Any) -> bool:
    if alike := _is_alike(fixed, result):
        fixed.copy_(result)
    return alike


def _store_block(fixed: torch.Tensor, offset: int, block: torch.Tensor, result: Any) -> bool:
    """Store a result with the memory around it, which a later ``as_strided`` may read."""
    if _is_alike(fixed, result):
        storage = result.untyped_storage()
        layout = (result.stride(), result.storage_offset(), storage.nbytes())
        if layout == (fixed.stride(), offset, len(block)):
            block.copy_(block.new_empty(0).set_(storage))
            return True
    return _store(fixed, result)
