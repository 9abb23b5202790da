"""Read what the runner has decided and captured."""

from collections.abc import Sequence
from typing import NamedTuple

from torchquilt.regions.port import Port
from torchquilt.regions.region import Region
from torchquilt.regions.source import SourceLine
from torchquilt.runners.capture import Capture
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.runners.policy import growth
from torchquilt.runners.policy.cuts import VERDICT
from torchquilt.runners.policy.plan import OutputMode
from torchquilt.runners.policy.reasons import FIRST, NO_LAUNCH
from torchquilt.runners.replay import RegionReplayer
from torchquilt.views.schema import CaptureData, PortData, State, StepData

_MAX_WRAPPERS = 16


class Standing(NamedTuple):
    """Whether a region replays, and if not, why."""

    state: State
    reason: str = ""
    blocked: bool = False
    source: SourceLine | None = None


class Replays:
    """The captures of one model, as they are at this moment."""

    def __init__(self, model: ModelCaptures | None) -> None:
        self._model = model
        self.captures: list[Capture] = []
        #: By step, what its latest replay copied in and out.
        self._copied: dict[str, tuple[int, int]] = {}
        #: By region, why its latest call that should have replayed did not.
        self._refused: dict[str, str] = {}
        if model is not None:
            with model.cache.lock:
                for replayer in list(model.replayers.values()):
                    if replayer.refusal:
                        self._refused.update(
                            dict.fromkeys(_names(replayer.region), replayer.refusal)
                        )
                self.captures = [slot.capture for slot in model.cache.slots]
                for slot in sorted(model.cache.slots, key=lambda slot: slot.used):
                    capture, out = slot.capture, slot.capture.outputs.copied_bytes
                    self._copied[capture.region.name] = capture.copied_bytes - out, out
        self._replayed = {name for capture in self.captures for name in _names(capture.region)}

    @classmethod
    def around(cls, *regions: Region) -> "Replays":
        """Those of the model that ``regions`` belong to."""
        for region in reversed(regions):
            found = vars(region).get("callable")  # asking for region.callable would build one
            for _ in range(_MAX_WRAPPERS):
                if isinstance(found, RegionReplayer):
                    return cls(found.model)
                found = getattr(found, "__wrapped__", None)
        return cls(None)

    def of(self, region: Region) -> list[Capture]:
        """The captures that replay ``region``, alone or in a run."""
        return [capture for capture in self.captures if region.name in _names(capture.region)]

    def standing(self, region: Region) -> Standing:
        """How ``region`` runs."""
        verdict = (region.parts or [region])[0].data.get(VERDICT)
        if not isinstance(verdict, dict):
            return Standing("plain")
        if region.name in self._replayed:
            return Standing("captured")
        if verdict["captured"]:
            refusal = self._refused.get(region.name)
            return Standing("plain", refusal) if refusal else Standing("pending")
        line = next((line for line in region.source if str(line) == verdict["source"]), None)
        reason = str(verdict["reason"])
        return Standing("plain", reason, reason not in (NO_LAUNCH, growth.REASON), line)

    def step_data(self, step: Region) -> StepData:
        """A run of regions: what its capture copies, or before it has one, what it will."""
        replayer = self._model.replayers.get(step.name) if self._model else None
        exits = zip(step.outputs, replayer.plan.outputs, strict=True) if replayer else ()
        copied = [port for port in step.inputs if port.static is False]
        planned = (
            _total(copied) + _total([port for port in copied if port.mutated]),
            _total([port for port, way in exits if way is OutputMode.RESULT]),
        )
        copied_in, copied_out = self._copied.get(step.name, planned)
        return StepData(
            name=step.name,
            regions=[region.name for region in step.parts or [step]],
            inputs=list(map(port_data, step.inputs)),
            copied_in=copied_in,
            copied_out=copied_out,
        )


def capture_data(capture: Capture) -> CaptureData:
    """``capture`` as data. A region's first capture needs no reason."""
    reasons = [] if capture.reason == FIRST else [capture.reason]
    reasons += [f"{op} waits for the device, and runs between graphs" for op in capture.waiting_ops]
    return CaptureData(
        step=capture.region.name,
        key=capture.key.inputs,
        reason="; ".join(reasons),
        replays=capture.replays,
        bytes=capture.bytes,
    )


def port_data(port: Port) -> PortData:
    """``port`` as data."""
    return PortData(
        name=port.name,
        origin=str(port.origin),
        shape=list(port.shape),
        dtype=str(port.dtype).removeprefix("torch.") if port.dtype else None,
        device=str(port.device) if port.device else None,
        bytes=port.bytes,
        mutated=port.mutated,
        static=port.static if port.is_tensor else None,
        reason=port.reason,
    )


def _names(step: Region) -> list[str]:
    return [step.name, *(part.name for part in step.parts)]


def _total(ports: Sequence[Port]) -> int:
    return sum(port.bytes or 0 for port in ports)
