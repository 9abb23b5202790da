"""Where the time of a compiled model's call goes."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch

from torchquilt._compat import views
from torchquilt.compiled import Compiled
from torchquilt.measuring import stand_ins
from torchquilt.measuring.call import BACKWARD, FORWARD, Call, repeatable
from torchquilt.measuring.timeline import Timeline
from torchquilt.regions.link import Joined
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.regions.scope import Scope
from torchquilt.runners.capture import Capture, as_traced
from torchquilt.runners.frozen import attributes_kept
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.views.gather import gather
from torchquilt.views.profile import Profile, ProfileRow

_COPIES = "copies"
#: Plain and timed calls take turns this often, for about this many seconds or calls at a time.
_TURNS, _SECONDS, _MOST_CALLS = 3, 0.1, 50
#: About 10 ms in which a GPU is busy while the host queues a region's kernels behind that.
_CYCLES = 20_000_000


def profile(fast: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Time each region of ``fast(*args, **kwargs)`` in its steady state.

    With gradients enabled the backward is timed too. If ``fast`` has yet to trace or capture
    this call, a copy of it is warmed up and timed. Neither ``fast``, the model, the arguments
    nor the random state is changed.

    Args:
        fast: a compiled model, or a method of one such as ``fast.generate``.
    """
    compiled = stand_ins.compiled_in(fast, "tq.profile")
    with repeatable((compiled.original, fast), args, kwargs) as (call, _):
        if _is_steady(compiled, call, fast):
            return _measure(compiled, call, fast)
        with stand_ins.in_place_of(compiled, stand_ins.copy_of(compiled)):
            stand_ins.warm_up(compiled, partial(call.timed, fast))
            return _measure(compiled, call, fast)


def _is_steady(compiled: Compiled, call: Call, function: Callable[..., Any]) -> bool:
    """Whether ``compiled`` has all the graphs and captures that it will use for this call."""
    scope = compiled._scope
    if not scope.programs or stand_ins.would_overwrite(compiled):
        return False
    if torch.is_grad_enabled() and stand_ins.awaits_backward(scope):
        return False
    with stand_ins.frozen(compiled) as missed:
        call.timed(function)
    return not missed


def _measure(compiled: Compiled, call: Call, function: Callable[..., Any]) -> Profile:
    scope, once = compiled._scope, partial(call.timed, function)
    plain: list[float] = []
    timed: list[dict[str, float]] = []
    with stand_ins.frozen(compiled):
        survey = _Survey(scope, call.timeline.device)
        for _ in range(2):  # The first may be the first that runs these regions uncaptured.
            with survey.watching():
                once()
        copied = _copied_bytes(scope, once)
        count = max(2, min(_MOST_CALLS, int(_SECONDS / sum(once().values()))))
        for _ in range(_TURNS):
            plain += [sum(once().values()) for _ in range(count)]
            with _instrumented(scope, call.timeline):
                timed += [once() for _ in range(count)]
    # Another process takes its turn in whichever row is running, so the lower quartile counts.
    seconds = {row: sorted(t.get(row, 0.0) for t in timed)[len(timed) // 4] for row in timed[-1]}
    for step in survey.joined:
        _share_out(step, seconds, survey.seconds)
    sizes = {**survey.bytes, _COPIES: copied}
    rows = [row for row in [*sizes, FORWARD, BACKWARD] if row in seconds]
    # Reading the clock takes time too, so the timed calls give only the shares.
    whole, total = statistics.median(plain), sum(map(seconds.__getitem__, rows))
    shares = {row: seconds[row] / total for row in rows}
    records = [
        ProfileRow(region=row, seconds=share * whole, share=share, bytes=sizes.get(row, 0))
        for row, share in shares.items()
    ]
    return Profile(records, whole, gather(scope, compiled.pipeline))


def _share_out(step: Region, seconds: dict[str, float], surveyed: dict[str, float]) -> None:
    """Give the regions of a run the time that was measured for the run as a whole."""
    names = [part.name for part in step.parts]
    weights = seconds if all(name in seconds for name in names) else surveyed
    each = seconds.pop(step.name, 0.0) / sum(weights[name] for name in names)
    seconds.update({name: seconds.get(name, 0.0) + each * weights[name] for name in names})


def _captures(scope: Scope) -> list[Capture]:
    model = scope.state.get(ModelCaptures)
    return [slot.capture for slot in model.cache.slots] if model else []


def _copied_bytes(scope: Scope, call: Callable[[], object]) -> int:
    before = {capture: capture.replays for capture in _captures(scope)}
    call()
    return sum((each.replays - count) * each.copied_bytes for each, count in before.items())


@contextlib.contextmanager
def _instrumented(scope: Scope, timeline: Timeline) -> Iterator[None]:
    """Stand a timed version in front of each method on the path of a replay."""
    model = scope.state.get(ModelCaptures)
    methods: list[tuple[Any, str, str]] = [
        (each, "_replay", BACKWARD if each.plan.is_backward else FORWARD)
        for each in (model.replayers.values() if model else ())
    ]
    for capture in _captures(scope):
        methods += [(capture.inputs, "copy_in", _COPIES), (capture.inputs, "copy_back", _COPIES)]
        methods += [(capture.outputs, "hand_out", _COPIES)]
    recordings = {capture.recording: capture.region.name for capture in _captures(scope)}
    with attributes_kept([scope, *(each for each, _, _ in methods)]):
        scope.watcher = lambda step, function, args: timeline.timed(step.name, function)(*args)
        for holder, name, row in methods:
            vars(holder)[name] = timeline.timed(row, getattr(holder, name))
        for recording, name in recordings.items():
            parts = recording.parts() or [(name, recording.replay)]
            vars(recording)["replay"] = timeline.timed(name, partial(_in_turn, parts, timeline))
        try:
            yield
        finally:
            for recording in recordings:
                del vars(recording)["replay"]


def _in_turn(parts: Sequence[tuple[str, Callable[[], object]]], timeline: Timeline) -> None:
    for name, run in parts:
        timeline.give(name)
        run()


class _Survey:
    """Runs the regions one by one, to see the size of each one's tensors and its time alone.

    One CUDA graph covers several regions, and its time is shared out as they take it alone.
    """

    def __init__(self, scope: Scope, device: torch.device) -> None:
        self._scope, self._timeline = scope, Timeline(device)
        self.bytes: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self.joined: set[Region] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.bytes.clear()
        with attributes_kept([self._scope]):
            self._scope.watcher = self._step
            yield
        self.seconds = self._timeline.take()

    def _step(self, step: Region, function: RegionCallable, args: Sequence[Any]) -> Any:
        if not step.parts:
            return self._sized(step, function, *args)
        self.joined.add(step)
        run = cast(Joined, self._scope.state[ModelCaptures].replayers[step.name].__wrapped__)
        parts = [
            partial(self._alone, *each) for each in zip(run.regions, run.callables, strict=True)
        ]
        with as_traced():
            return run.relink(parts)(list(args))

    def _alone(self, region: Region, function: RegionCallable, *args: Any) -> Any:
        if self._timeline.device.type == "cuda":
            with torch.cuda.device(self._timeline.device):
                views.cuda_sleep(_CYCLES)
        return self._sized(region, self._timeline.timed(region.name, function), *args)

    def _sized(self, region: Region, function: RegionCallable, *args: Any) -> Any:
        results = function(*args)
        tensors = (each for each in (*args, *results) if isinstance(each, torch.Tensor))
        self.bytes[region.name] += sum(each.numel() * each.element_size() for each in tensors)
        return results
