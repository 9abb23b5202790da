"""Checking mode: run a region uncaptured beside its replay, and compare."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchquilt.errors import QuiltError
from torchquilt.regions.port import Port
from torchquilt.regions.region import Region
from torchquilt.runners.buffers.layout import alias, storage_id
from torchquilt.runners.capture import as_traced

if TYPE_CHECKING:
    from torchquilt.runners.replay import RegionReplayer


class Expected(NamedTuple):
    """What an uncaptured run has left."""

    results: Sequence[Any]
    args: Sequence[Any]
    random_state: Tensor


def run_on_copies(replayer: RegionReplayer, args: Sequence[Any]) -> Expected:
    """Run the region uncaptured, changing neither ``args`` nor the random state."""
    twins, device = _twins(replayer.region.inputs, args), replayer.plan.device
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type), as_traced():
        return Expected(replayer.__wrapped__(*twins), twins, random_state(device))


def check_against(
    expected: Expected, replayer: RegionReplayer, results: Sequence[Any], args: Sequence[Any]
) -> None:
    """Raise unless a replay has left what the uncaptured run did."""
    region = replayer.region
    for what, got, wanted in _pairs(region, results, expected.results, args, expected.args):
        if difference := _difference(got, wanted):
            raise _mismatch(region, f"{what} {difference}")
    if not torch.equal(random_state(replayer.plan.device), expected.random_state):
        raise _mismatch(region, "it drew other random numbers")


def _mismatch(region: Region, problem: str) -> QuiltError:
    line = f" ({region.source[0]})" if region.source else ""
    return QuiltError(
        f"The replay of {region.name}{line} differs from running it uncaptured: {problem}. "
        "Something in it depends on Python state that a recording freezes. Keep that op out of "
        'captures with can_capture, or the region with region.data["no_capture"].'
    )


def _twins(ports: Sequence[Port], args: Sequence[Any]) -> list[Any]:
    """``args``, with a copy in place of every storage that the region writes to."""
    written = [value for port, value in zip(ports, args, strict=True) if port.mutated]
    copies = {storage_id(value): value.untyped_storage().clone() for value in written}
    return [
        alias(value, copies[storage_id(value)])
        if isinstance(value, Tensor) and storage_id(value) in copies
        else value
        for value in args
    ]


def random_state(device: torch.device) -> Tensor:
    """The state of the default generator of ``device``."""
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _pairs(
    region: Region,
    results: Sequence[Any],
    expected: Sequence[Any],
    args: Sequence[Any],
    twins: Sequence[Any],
) -> Iterator[tuple[str, Any, Any]]:
    for port, got, wanted in zip(region.outputs, results, expected, strict=True):
        if not _is_undefined(port):
            yield f"output {port.name}", got, wanted
    for port, got, wanted in zip(region.inputs, args, twins, strict=True):
        if port.mutated:
            yield f"the mutated input {port.name}", got, wanted


def _is_undefined(port: Port) -> bool:
    """Whether the value may be uninitialised: ``empty``, or attention's unused seed."""
    if port.node is None or "empty" in str(port.node.target):
        return True
    from_attention = any("attention" in str(arg.target) for arg in port.node.all_input_nodes)
    return from_attention and port.dtype in (torch.int64, torch.uint64) and len(port.shape) < 2


def _difference(got: Any, wanted: Any) -> str | None:
    if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
        return None if repr(got) == repr(wanted) else f"is {got!r}, not {wanted!r}"
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return None if torch.equal(got, wanted) else f"differs in {(got != wanted).sum()} elements"
    # Atomic adds and repacked weights change the order of sums, and so the last bits.
    tolerance = torch.finfo(wanted.dtype).eps ** (2 / 3)
    if wanted.element_size() < 4:
        got, wanted = got.float(), wanted.float()
    scale = float(wanted.abs().nan_to_num(0, 0, 0).mean(dtype=torch.float64))
    close = torch.isclose(got, wanted, tolerance, tolerance * scale, equal_nan=True)
    return None if close.all() else f"is off by up to {(got - wanted)[~close].abs().max():.3g}"
