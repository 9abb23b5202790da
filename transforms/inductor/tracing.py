"""The inputs and the surroundings in which Inductor sees one region."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core, inductor
from torchquilt.regions.effects import draws, packet_of, viewed_by
from torchquilt.regions.region import Region

aten = torch.ops.aten
_CASTS = (aten._to_copy, aten.copy, torch.ops.prims.convert_element_type)
_LIBRARY_CALLS = (aten.mm, aten.bmm, aten.addmm, aten.convolution)


def settings_for(region: Region, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's configuration: what keeps eager's results, and then the user's ``options``."""
    settings: dict[str, Any] = {"fallback_random": True, "triton.cudagraphs": False}
    if any(map(draws, region.nodes)):
        settings |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    if any(map(_rounds, region.nodes)):
        settings["emulate_precision_casts"] = True
    return settings | dict(options)


def _rounds(node: Node) -> bool:
    """Whether ``node`` is a cast to a narrower float, which fusing it with a reader would skip."""
    if packet_of(node) not in _CASTS:
        return False
    given, result = node.all_input_nodes[-1].meta["val"].dtype, node.meta["val"].dtype
    exact = given == result or (given.is_floating_point and given.itemsize < result.itemsize)
    narrow = result.is_floating_point and (result.itemsize < 4 or given is torch.float64)
    return narrow and not exact and _is_fused(node)


def _is_fused(node: Node) -> bool:
    return any(
        _is_fused(user) if viewed_by(user) else packet_of(user) not in (None, *_LIBRARY_CALLS)
        for user in node.users
    )


@contextlib.contextmanager
def alone(region: Region, settings: Mapping[str, Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Shut out the trace that is going on. Yields a fake mode, and the region's inputs in it.

    A dynamic region stays in its graph's mode, so that the guards which Inductor adds hold.
    """
    traced = [port.node.meta["val"] for port in region.inputs if port.node is not None]
    if region.is_dynamic:
        with inductor.tracing(None), core.disable_current_modes():
            mode = core.detect_fake_mode([*traced, *(n.meta.get("val") for n in region.nodes)])
    else:
        mode = core.FakeTensorMode(shape_env=inductor.ShapeEnv(), allow_non_fake_inputs=True)
    with (
        core.disable_current_modes(),
        inductor.tracing(inductor.TracingContext(mode)),
        inductor.config.patch(dict(settings)),
        inductor.DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        core.enable_python_dispatcher(),
    ):
        with mode:
            inputs = [_like(value) for value in traced]
        yield mode, inputs


def _like(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        # Once two sizes are known to be equal, one symbol stands for both. Inductor would bind
        # this input to the symbol that it first had, and then use the other.
        size = value.node
        return size.shape_env.create_symintnode(size.expr, hint=size.hint)
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
