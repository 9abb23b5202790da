"""What one runner keeps for one compiled model: its replayers, its cache and its port reasons."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from torchquilt._compat import capture as private
from torchquilt.errors import QuiltError
from torchquilt.regions.link import join
from torchquilt.regions.port import NAME
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region
from torchquilt.regions.scope import Observer, Scope, log
from torchquilt.runners.cache import Cache, Slot
from torchquilt.runners.capture import Capture
from torchquilt.runners.cuda.seeds import accept_either_seed
from torchquilt.runners.driver import GraphDriver
from torchquilt.runners.policy import cuts, decoding, reasons
from torchquilt.runners.policy.plan import NAMED_STATIC, InputPlan, Planner, is_named
from torchquilt.runners.recorder import Recorder
from torchquilt.runners.replay import RegionReplayer

_MOVING = "it keeps moving to new addresses, so it is copied"
_NOT_LENT = "no capture held it on this call, so it is copied"
#: How many tensors of each weight's size Adam's step has: it, a gradient, two moments and a root.
_IN_A_STEP = 5


class Runner(Protocol):
    """What this module needs of ``CUDAGraphRunner``, which is a layer above."""

    @property
    def share_pool(self) -> bool: ...
    @property
    def max_captures(self) -> int: ...
    @property
    def max_bytes(self) -> int | None: ...
    @property
    def static(self) -> Sequence[str]: ...
    @property
    def copied(self) -> Sequence[str]: ...
    @property
    def outputs(self) -> str: ...
    @property
    def strict(self) -> bool: ...
    @property
    def check(self) -> bool: ...

    def capture(
        self, region: Region, args: Sequence[Any], static_mask: Sequence[bool]
    ) -> Capture | None: ...

    def check_call(self, scope: Scope) -> None: ...


def _cpu() -> GraphDriver:
    from torchquilt.runners.cpu.driver import CpuDriver

    return CpuDriver()


def _cuda() -> GraphDriver:
    from torchquilt.runners.cuda.driver import CudaDriver

    return CudaDriver()


def drivers_of(scope: Scope) -> dict[str, Callable[[], GraphDriver]]:
    """What makes the driver for each type of device. A plugin's replaces ours."""
    drivers: dict[str, Callable[[], GraphDriver]] = {"cpu": _cpu, "cuda": _cuda}
    for observer in scope.observers:
        drivers.update(observer.graph_drivers())
    return drivers


class ModelCaptures(Observer):
    """One model that uses a runner. It lives in the model's scope, so two models share nothing."""

    def __init__(self, runner: Runner, scope: Scope, numbers: Iterator[int]) -> None:
        self.runner, self.scope, self.next_number = runner, scope, numbers.__next__
        self.cache = Cache(runner.max_captures, runner.max_bytes, drivers_of(scope), scope.history)
        #: The replayer of every capturable region and of every joined run, by name.
        self.replayers: dict[str, RegionReplayer] = {}
        #: The names of all inputs seen so far, and whether the user's were checked against them.
        self.names: set[str] = set()
        self.names_checked = False
        #: Whether a forward has run while a backward's gradients were still in use.
        self.gradients_outlive_forward = False
        #: Whether a replay's saved activations have been shown to a user's saved-tensor hook.
        self.saved_may_be_kept = False
        #: The replayers that take part in decoding a token, with how many their step has.
        self.decoders: dict[RegionReplayer, int] = {}
        #: Those that make a new cache: its positions among their results, and its whole count.
        self.cache_makers: dict[RegionReplayer, tuple[list[int], int]] = {}
        self._backwards: list[RegionReplayer] = []
        self._steps: set[RegionReplayer] = set()
        self._saved: dict[str, dict[str, InputPlan]] = {}
        scope.strict |= runner.strict
        scope.observers.append(self)
        scope.on_close(self.close)

    def wrap(self, program: Program) -> None:
        """Give each capturable region its replayer, and join the runs."""
        regions, graph = list(program.regions.values()), program.name.partition(".")[0]
        runs = cuts.runs(regions)
        runner, saved = self.runner, self._saved.get(graph, {})
        planner = Planner(program, runner.static, runner.copied, runner.outputs == "view", saved)
        if program.direction == "fwd":
            self._saved[graph] = planner.for_backward()
        self.names.update(node.meta.get(NAME, node.name) for node in program.placeholders)
        for port in (port for region in regions for port in region.inputs):
            self.names.add(port.name)
            port.static, port.reason = True, "the region runs plain, so nothing is copied"
        if program.direction == "bwd":
            for region in regions:
                accept_either_seed(region)
        steps: dict[Region, Region] = {}
        for run in runs:
            device = torch.device(next(filter(None, (r.data[cuts.VERDICT]["device"] for r in run))))
            # Checking mode keeps regions apart, so that it can name the first that differs.
            joined = [join(run)] if len(run) > 1 and not runner.check else []
            for region in (*run, *joined):
                region.callable = replayer = RegionReplayer(
                    self, region, planner.plan(region, device)
                )
                self.replayers[region.name] = replayer
            for step in joined or run:
                self._use(step)
                steps.update(dict.fromkeys(step.parts, step))
        program.steps = list(dict.fromkeys(steps.get(region, region) for region in regions))
        self._note_decoding(program)

    def _note_decoding(self, program: Program) -> None:
        regions = program.regions.values()
        ours = [self.replayers[step.name] for step in program.steps if step.name in self.replayers]
        if any(region.data.get(decoding.DECODES) for region in regions):
            self.decoders.update(dict.fromkeys(ours, len(ours)))
        new = {wire for region in regions for wire in region.data.get(decoding.NEW_CACHE, ())}
        for replayer in ours:
            if found := [i for i, port in enumerate(replayer.region.outputs) if port.wire in new]:
                self.cache_makers[replayer] = found, len(new)

    def _use(self, step: Region) -> None:
        """Make ``step`` the one whose calls the ports describe."""
        replayer = self.replayers[step.name]
        self._steps.add(replayer)
        self._backwards += [replayer] if replayer.plan.is_backward else []
        for port in (port for part in step.parts for port in part.inputs):
            port.static, port.reason = port.is_tensor, f"stays inside the capture of {step.name}"
        self._describe(replayer, [(entry.static, entry.reason) for entry in replayer.plan.inputs])

    def after_transform(self, transform: Any, program: Program) -> None:
        """Part a run again if a later pass has wrapped one of its regions, or it would not run."""
        steps: list[Region] = []
        for step in program.steps:
            replayers = [self.replayers.get(region.name) for region in step.parts]
            ours = step.name in self.replayers and step.callable is self.replayers[step.name]
            if ours and replayers != [region.callable for region in step.parts]:
                steps += step.parts
                for part in step.parts:
                    self._use(part)
            else:
                steps.append(step)
        program.steps = steps

    def show(self, replayer: RegionReplayer, slot: Slot) -> None:
        """Make the ports say what the capture that now runs does."""
        mask = slot.capture.static_mask
        if replayer not in self._steps or mask == tuple(
            port.static for port in replayer.region.inputs
        ):
            return
        unplanned = {
            **dict.fromkeys(slot.moving, _MOVING),
            **dict.fromkeys(slot.not_lent, _NOT_LENT),
        }
        why = [
            entry.reason if entry.static == mask[i] else unplanned.get(i, "chosen by capture()")
            for i, entry in enumerate(replayer.plan.inputs)
        ]
        self._describe(replayer, zip(mask, why, strict=True))
        for i in slot.moving:
            if replayer.plan.inputs[i] == NAMED_STATIC:
                name = replayer.region.inputs[i].name
                self.scope.fall_back(replayer.region.name, f"{name} is in static=, but {_MOVING}")

    def _describe(self, replayer: RegionReplayer, states: Iterable[tuple[bool, str]]) -> None:
        region = replayer.region
        by_wire = dict(zip((port.wire for port in region.inputs), states, strict=True))
        for port in (port for each in (region, *region.parts) for port in each.inputs):
            port.static, port.reason = by_wire.get(port.wire, (port.static, port.reason))

    def review_loans(self, caller: RegionReplayer, blocked: Sequence[Slot]) -> None:
        """At a call that no capture serves, learn from the results that are still in use.

        The caller may keep one for good, so a pool in which one is in the way is given up.
        """
        caller.recorder.lending.look()
        if not (caller.plan.is_backward or self.gradients_outlive_forward):
            gradients = sum(each.recorder.lending.held_bytes() for each in self._backwards)
            self.gradients_outlive_forward = gradients > 0
            # If they accumulate, the optimizer has yet to take its first step.
            self.cache.foreseen_bytes = max(self.cache.foreseen_bytes, _IN_A_STEP * gradients)
        for slot in (slot for slot in blocked if slot in self.cache.slots):
            pool = slot.capture.pool
            kept = [loan for loan in pool.loans.still_out(slot.capture.spared) if loan.is_result]
            were_apart = self.gradients_outlive_forward
            for loan in kept:
                lender = self.replayers[loan.region]
                if lender.plan.is_backward and not (caller.plan.is_backward or were_apart):
                    self.gradients_outlive_forward = True
                else:
                    lender.recorder.lending.note_surprise(loan)
                why = reasons.GRADIENTS_KEPT if lender.plan.is_backward else reasons.KEPT
                lender.recorder.dropped_because = caller.recorder.dropped_because = why
                self.cache.drop(why, *lender.recorder.slots())
            if kept:
                self.cache.retire(pool, reasons.IN_THE_WAY)

    def backward_is_last_reader(self) -> bool:
        """Whether nothing will read saved activations after the backward that is running."""
        return not (self.saved_may_be_kept or private.keeps_graph())

    def is_whole_backward(self, replayer: RegionReplayer) -> bool:
        """Whether ``replayer`` is the only step of a backward."""
        program = self.scope.programs.get(replayer.region.name.rpartition(".")[0])
        return replayer.plan.is_backward and bool(program and program.steps == [replayer.region])

    def why_full(self) -> str:
        """The reason of a fallback for want of ``max_captures``."""
        return reasons.full(self.cache.max_captures, len(self._steps))

    def announce(self, capture: Capture) -> None:
        """Count a new capture, and tell the observers."""
        self.scope.stats.captures += 1
        self.scope.history.note("capture", capture.region.name, capture.key.beside(capture.reason))
        log.info("captured %s: %s", capture.key, capture.reason)
        for observer in self.scope.observers:
            observer.on_capture(capture)

    def check_names_once(self) -> None:
        """``torch.compile`` does not say when a call ends; by the first capture, one has."""
        if not self.names_checked:
            self.runner.check_call(self.scope)

    def clear(self) -> None:
        """Drop every capture, and what was learnt about shapes and addresses."""
        with self.cache.lock:
            if self.cache.busy:
                raise QuiltError("clear() cannot run inside a replay. Call it between calls.")
            self.cache.clear()
            self.gradients_outlive_forward = False
            for replayer in self.replayers.values():
                replayer.recorder = Recorder(replayer)

    def close(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """The model is gone. A backward that is still due runs plain."""
        if exiting():  # modules, this one's globals included, may be gone already
            return
        with self.cache.lock:
            self.cache.closed = True
            if not self.cache.busy:
                self.cache.clear()


def refuse_unknown(option: str, patterns: Iterable[str], names: set[str]) -> None:
    """Raise for the first of ``patterns`` that names no input."""
    for pattern in patterns:
        if not any(is_named(name, [pattern]) for name in names):
            holders = {name[: end.start()] for name in names for end in re.finditer(r"[.\[]", name)}
            nearest = difflib.get_close_matches(pattern, sorted(names | holders), 1, cutoff=0)
            hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
            raise QuiltError(
                f"{option} names {pattern!r}, which is not an input of any graph. {hint}"
                "Each region lists its inputs in region.inputs."
            )
