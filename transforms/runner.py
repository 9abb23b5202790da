"""The pass that captures regions and replays them."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import torch
from torch.fx import Node

from torchquilt.errors import QuiltError
from torchquilt.regions.display import Table
from torchquilt.regions.port import Port
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.regions.scope import Scope
from torchquilt.runners.capture import Capture, CaptureKey
from torchquilt.runners.model_captures import ModelCaptures, drivers_of, refuse_unknown
from torchquilt.runners.policy import cuts
from torchquilt.runners.policy.verdicts import why_not
from torchquilt.runners.replay import RegionReplayer
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True, kw_only=True, repr=False)
class CUDAGraphRunner(Transform):
    """Captures each run of capturable regions once per kind of input, and replays it.

    The first call with new shapes runs plain, the second captures, and the rest replay: as a CUDA
    graph on a GPU, and as a recorded list of kernels on the CPU.

    ``regions``, ``callables`` and ``static_masks`` show what it captures, by region name.
    ``cache`` holds the captures, and ``clear()`` frees them. Subclasses may override
    ``can_capture``, ``static_buffer`` and ``capture``.

    Args:
        share_pool: whether a model's captures share their memory.
        max_captures: the most captures that a model keeps. The least recently used goes first.
        max_bytes: the most memory that a model's captures hold on one device. By default, a
            quarter of main memory, or most of what the program leaves free on a GPU.
        static: inputs to use in place. A name also covers what it holds, and ``*`` is any text.
        copied: inputs to copy into a buffer on every call.
        outputs: ``"view"`` returns the capture's own memory, which its next replay overwrites.
        strict: make every fallback an error.
        check: run each region uncaptured beside its replay, and raise if they differ.
    """

    stage = Stage.WRAP

    share_pool: bool = True
    max_captures: int = 128
    static: Sequence[str] = ()
    copied: Sequence[str] = ()
    outputs: Literal["copy", "view"] = "copy"
    strict: bool = False
    check: bool = False
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        for option in ("static", "copied"):
            object.__setattr__(self, option, _names(option, getattr(self, option)))
        if both := sorted(set(self.static) & set(self.copied)):
            raise QuiltError(f"{both[0]!r} is in both static= and copied=. Keep it in one.")
        if self.outputs not in ("copy", "view"):
            raise QuiltError(f'outputs= must be "copy" or "view", not {self.outputs!r}.')
        if type(self.max_captures) is not int or self.max_captures < 1:
            raise QuiltError(
                f"max_captures= must be a whole number of at least 1, not {self.max_captures!r}. "
                "To capture nothing, leave the runner out."
            )
        if self.max_bytes is not None and (type(self.max_bytes) is not int or self.max_bytes < 1):
            raise QuiltError(
                f"max_bytes= must be a whole number of bytes, such as 2 * 2**30, not "
                f"{self.max_bytes!r}. None takes the default for the device."
            )

    def can_capture(self, node: Node) -> bool:
        """Whether a capture may hold this ATen node. The graph is cut around the others."""
        return why_not(node) is None

    def static_buffer(self, port: Port, tensor: torch.Tensor) -> torch.Tensor:
        """The buffer that a copied input goes into, with its shape, strides, dtype and device."""
        return tensor.new_empty_strided(tensor.shape, tensor.stride())

    def capture(
        self, region: Region, args: Sequence[Any], static_mask: Sequence[bool]
    ) -> Capture | None:
        """Record ``region`` for ``args``, without running it. None makes such calls run plain."""
        # Unless a subclass has buffers of its own, they are shared with the other captures.
        is_ours = getattr(self.static_buffer, "__func__", None) is CUDAGraphRunner.static_buffer
        allocate = None if is_ours else self.static_buffer
        for model in self._models():
            if (replayer := model.replayers.get(region.name)) and replayer.region is region:
                with model.cache.lock:
                    return replayer.recorder.build(tuple(args), static_mask, allocate)
        raise QuiltError(f"{region.name} is not a region of this runner. See runner.regions.")

    @property
    def regions(self) -> Mapping[str, Region]:
        """The capturable regions, by name."""
        return self._table("runner.regions", lambda replayer: replayer.region)

    @property
    def callables(self) -> Mapping[str, RegionCallable]:
        """For each capturable region, what captures and replays it when given its inputs."""
        return self._table("runner.callables", lambda replayer: replayer)

    @property
    def static_masks(self) -> Mapping[str, tuple[bool, ...]]:
        """For each capturable region, whether each input is used in place or copied in."""
        return self._table(
            "runner.static_masks",
            lambda replayer: tuple(bool(p.static) for p in replayer.region.inputs),
        )

    @property
    def cache(self) -> Mapping[CaptureKey, Capture]:
        """The captures that are alive, oldest first."""

        def read() -> dict[CaptureKey, Capture]:
            slots = (slot for model in self._models() for slot in list(model.cache.slots))
            return {slot.capture.key: slot.capture for slot in slots}

        return Table("runner.cache", read)

    def clear(self) -> None:
        """Drop all captures and free their memory. Later calls warm up and capture again."""
        for model in self._models():
            model.clear()

    def cut(self, program: Program) -> None:
        """Cut around what cannot be captured, and give each region its verdict."""
        observers = program.scope.observers

        def veto(node: Node) -> str | None:
            if not self.can_capture(node):
                return why_not(node) or f"{self.name}.can_capture refused {node.target}"
            return next(filter(None, (each.capture_veto(node) for each in observers)), None)

        cuts.cut(program, veto, drivers_of(program.scope))

    def apply(self, program: Program) -> Program:
        """Make the capturable regions of ``program`` replay."""
        if any(cuts.VERDICT not in region.data for region in program.regions.values()):
            self.cut(program)
        state = program.scope.state
        if ModelCaptures not in state:
            state[ModelCaptures] = ModelCaptures(self, program.scope, self._numbers)
            self._known[:] = map(weakref.ref, [*self._models(), state[ModelCaptures]])
        twice = any(isinstance(step.callable, RegionReplayer) for step in program.steps)
        if twice or state[ModelCaptures].runner is not self:
            raise QuiltError("The list of transforms has two runners. Keep one of them.")
        state[ModelCaptures].wrap(program)
        return program

    def check_call(self, scope: Scope) -> None:
        """After a call that traced: refuse a name in ``static`` or ``copied`` that no input has."""
        if model := scope.state.get(ModelCaptures):
            model.names_checked = True
            names = {name for each in self._models() for name in each.names}
            names.update(scope.parameters)
            refuse_unknown("static=", self.static, names)
            refuse_unknown("copied=", self.copied, names)

    def options(self) -> dict[str, Any]:
        """The keyword arguments that build an equal runner, as values that JSON can hold."""
        parameters = inspect.signature(type(self)).parameters.values()
        names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
        if len(names) < len(parameters):  # a subclass that passes the rest on to us
            names += [field.name for field in fields(CUDAGraphRunner)]
        found = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return {k: list(v) if k in ("static", "copied") else v for k, v in found.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_known", "_numbers")}

    @cached_property
    def _known(self) -> list[weakref.ref[ModelCaptures]]:
        return []

    @cached_property
    def _numbers(self) -> itertools.count[int]:
        return itertools.count()

    def _models(self) -> list[ModelCaptures]:
        """The models that use this runner and are still alive, oldest first."""
        models = (reference() for reference in list(self._known))
        return [model for model in models if model and not model.cache.closed]

    def _table(self, title: str, read: Callable[[RegionReplayer], Any]) -> Table[str, Any]:
        """Where two models have a region of one name, the later model's is shown."""

        def rows() -> dict[str, Any]:
            replayers = (
                replayer for each in self._models() for replayer in list(each.replayers.values())
            )
            return {
                replayer.region.name: read(replayer)
                for replayer in replayers
                if not replayer.region.parts
            }

        return Table(title, rows)


def _names(option: str, given: Any) -> tuple[str, ...]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if isinstance(given, torch.Tensor) or not all(isinstance(n, str) and n for n in names):
        raise QuiltError(f'{option}= takes the names of inputs, such as {option}=["x"].')
    return tuple(sorted(names) if isinstance(given, set | frozenset) else names)
