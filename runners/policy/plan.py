"""Decide, before any call, how each value enters and leaves a capture."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.fx import Node

from torchquilt.regions.effects import memory_of
from torchquilt.regions.port import NAME, ORIGIN, Origin, Port, holder_of
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.runners.policy.cuts import VERDICT
from torchquilt.runners.policy.decoding import DECODES


class InputMode(enum.Enum):
    """How an input reaches a capture."""

    #: Frozen into the recording, so each value has a capture of its own.
    NUMBER = enum.auto()
    #: Copied into a buffer on every call.
    COPIED = enum.auto()
    #: The user's memory, used in place for as long as it stays where it is.
    RESIDENT = enum.auto()
    #: Used in place whenever it is memory that another capture lends or holds.
    LINKED = enum.auto()


class OutputMode(enum.Enum):
    """How an output leaves a capture."""

    #: It is the caller's for good: a result or a gradient. It is copied, unless the device can
    #: lend it and the caller has so far dropped each one before its memory was needed again.
    RESULT = enum.auto()
    #: For a later region or the backward, without a copy. Nothing overwrites it while it is held.
    LEND = enum.auto()
    #: Without a copy, and the next replay overwrites it.
    VIEW = enum.auto()


class InputPlan(NamedTuple):
    """How an input reaches a capture, and the reason for it."""

    mode: InputMode
    reason: str

    @property
    def static(self) -> bool:
        """Whether the input is expected to be used in place."""
        return self.mode in (InputMode.RESIDENT, InputMode.LINKED) and self != ALSO_A_RESULT


@dataclass(frozen=True)
class Plan:
    """How each of a region's inputs enters a capture, and how each output leaves it."""

    device: torch.device
    inputs: tuple[InputPlan, ...]
    outputs: tuple[OutputMode, ...]
    #: That of its program.
    direction: str

    @property
    def is_backward(self) -> bool:
        """Whether the region is part of a backward."""
        return self.direction == "bwd"

    def positions(self, mode: InputMode) -> list[int]:
        """The positions of the inputs that come in this way."""
        return [i for i, each in enumerate(self.inputs) if each.mode is mode]

    def without_views(self) -> Plan:
        """This plan, with each view lent instead."""
        modes = (OutputMode.LEND if mode is OutputMode.VIEW else mode for mode in self.outputs)
        return replace(self, outputs=tuple(modes))


ALSO_A_RESULT = InputPlan(InputMode.LINKED, "also a result, so the caller owns it")
NAMED_STATIC = InputPlan(InputMode.RESIDENT, "named in static=")
_SAVED = InputPlan(InputMode.LINKED, "saved by the forward's capture")
_COUNTER = InputPlan(InputMode.COPIED, "a counter, which each text brings at a new address")
_FROM_PLAIN = InputPlan(InputMode.COPIED, "made anew on each call by a region that runs plain")


def is_named(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern is ``name``, or a container or module that holds it. ``*`` is any text."""
    return any(
        re.match(re.escape(pattern).replace(r"\*", ".*") + r"($|[.\[])", name)
        for pattern in patterns
    )


class Planner:
    """Plans the regions of one program. It reads no traced values, which a loaded one lacks."""

    def __init__(
        self,
        program: Program,
        static: Sequence[str],
        copied: Sequence[str],
        views: bool,
        saved: Mapping[str, InputPlan],
    ) -> None:
        self._static, self._copied, self._saved = static, copied, saved
        # Autograd keeps a gradient as .grad and adds to it later, so it is never a view.
        self._views = views and program.direction != "bwd"
        self._direction = program.direction
        results, split = program.results, len(program.results) - program.saved_outputs
        self._kept = [node for node in results[split:] if isinstance(node, Node)]
        self._kept_memory = set(map(memory_of, self._kept))
        self._returned = {memory_of(node) for node in results[:split] if isinstance(node, Node)}
        regions = program.regions.values()
        self._decodes = any(region.data.get(DECODES) for region in regions)
        self._home = {node: region for region in regions for node in region.nodes}
        ports = (port for region in regions for port in region.inputs)
        self._written = {memory_of(port.node) for port in ports if port.mutated and port.node}
        self._state = {holder_of(node) for node in self._written} - {None}

    def plan(self, region: Region, device: torch.device) -> Plan:
        """The plan for capturing ``region`` on ``device``."""
        inputs = tuple(self._input(port, device) for port in region.inputs)
        return Plan(device, inputs, tuple(map(self._output, region.outputs)), self._direction)

    def for_backward(self) -> dict[str, InputPlan]:
        """How each value that this forward saves will reach the backward, by its wire."""
        plans = {node.name: self._by_memory(memory_of(node)) for node in self._kept}
        return {wire: _SAVED if plan.static else plan for wire, plan in plans.items()}

    def _input(self, port: Port, device: torch.device) -> InputPlan:
        if not port.is_tensor or (port.device != device and not port.shape):
            return InputPlan(InputMode.NUMBER, "a number: each value has a capture of its own")
        assert port.node is not None
        if chosen := self._by_name(port.name):
            return chosen
        # For a GPU the prompt's graph moves it there, and so it gets a home with the cache.
        is_counter = self._decodes and port.origin == Origin.ARGUMENT and not port.shape
        if is_counter and device.type == "cpu":
            return _COUNTER
        return self._by_memory(memory_of(port.node))

    def _by_name(self, name: str) -> InputPlan | None:
        """The user's choice. Of two names that both match, the longer is the more exact."""
        static, copied = (
            max((len(pattern) for pattern in patterns if is_named(name, [pattern])), default=0)
            for patterns in (self._static, self._copied)
        )
        if copied > static:
            return InputPlan(InputMode.COPIED, "named in copied=")
        return NAMED_STATIC if static else None

    def _by_memory(self, node: Node) -> InputPlan:
        if maker := self._home.get(node):
            if not maker.data[VERDICT]["captured"]:
                return _FROM_PLAIN
            if node in self._returned:
                return ALSO_A_RESULT
            return InputPlan(InputMode.LINKED, f"an output of the capture of {maker.name}")
        if chosen := self._by_name(node.meta.get(NAME, node.name)):
            return chosen
        match node.meta.get(ORIGIN, Origin.ARGUMENT):
            case Origin.PARAMETER | Origin.BUFFER as origin:
                return InputPlan(InputMode.RESIDENT, f"a {origin}")
            case Origin.SAVED:
                return self._saved.get(node.name, _SAVED)
            case Origin.GRADIENT:
                return InputPlan(
                    InputMode.COPIED, "a gradient, which autograd makes anew on each call"
                )
        if node in self._written:
            return InputPlan(InputMode.RESIDENT, "an argument that the graph updates in place")
        if holder_of(node) in self._state:
            return InputPlan(
                InputMode.RESIDENT, f"part of {holder_of(node)}, which the graph updates"
            )
        return InputPlan(InputMode.COPIED, "an argument, which may be another tensor on each call")

    def _output(self, port: Port) -> OutputMode:
        assert port.node is not None
        memory = memory_of(port.node)
        if memory not in self._returned:
            return OutputMode.LEND
        return (
            OutputMode.VIEW
            if self._views and memory not in self._kept_memory
            else OutputMode.RESULT
        )
