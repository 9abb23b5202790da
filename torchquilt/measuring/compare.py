"""Several stacks of passes on one model, beside eager."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchquilt._compat import views
from torchquilt.ahead import Example, entered
from torchquilt.artifact.model import module_in
from torchquilt.compiled import Compiled, compile
from torchquilt.errors import QuiltError
from torchquilt.measuring import stand_ins
from torchquilt.measuring.call import Call, repeatable
from torchquilt.measuring.observation import Observer, differences
from torchquilt.plugins import registry
from torchquilt.regions.scope import Scope
from torchquilt.runners.model_captures import ModelCaptures
from torchquilt.transforms.toolkit.derived.store import Store
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.views.comparison import EAGER, Comparison, ComparisonRow

#: The stacks take turns this often, for about this many seconds or calls at a time.
_TURNS, _SECONDS, _MOST_CALLS = 5, 0.05, 20


def compare(
    model: Callable[..., Any], example: Example, stacks: Mapping[str, registry.Transforms]
) -> Comparison:
    """Compile ``model`` with each stack of passes, and measure each beside eager.

    If the example runs with gradients enabled, a call includes its backward. Neither the model,
    the passes, the arguments nor the random state is changed.

    Args:
        model: a module or a function.
        example: the call to measure.
        stacks: a list of passes by name. None stands for the default stack.
    """
    model = model.original if isinstance(model, Compiled) else model
    pipelines = _pipelines(stacks)
    if not isinstance(example, Example):
        raise QuiltError(
            f"tq.compare takes a tq.Example, not a {type(example).__name__}: "
            "tq.Example((x,), contexts=[torch.no_grad()])."
        )
    functions: dict[str, Callable[..., Any]] = {EAGER: model}
    functions.update((name, compile(model, each, dump_dir="")) for name, each in pipelines.items())
    with (
        entered(example, module_in(model)),
        repeatable(model, example.args, example.kwargs) as (call, state),
    ):
        _load_the_tracer()
        observer, first, errors = Observer(call, state), {}, {}
        for name, function in functions.items():
            with _blamed(name):
                state.restore()
                start = time.perf_counter()
                call.timed(function)
                first[name] = time.perf_counter() - start
                if isinstance(function, Compiled):
                    stand_ins.warm_up(function, functools.partial(call.timed, function))
        seconds = _times(call, functions)
        sizes = {name: _memory(call, function) for name, function in functions.items()}
        expected = observer.observe(model)
        for name, function in functions.items():
            found = observer.observe(function)
            errors[name] = max(each.error for each in differences(found, expected))
        tolerance = observer.tolerance(expected)
    rows = []
    for name in functions:
        low, middle, high = statistics.quantiles(seconds[name], n=4)
        rows.append(
            ComparisonRow(
                stack=name,
                first_seconds=first[name],
                seconds=middle,
                low_seconds=low,
                high_seconds=high,
                bytes=sizes[name],
                error=errors[name],
            )
        )
    return Comparison(rows, tolerance)


def _pipelines(stacks: Any) -> dict[str, Pipeline]:
    if not (isinstance(stacks, Mapping) and stacks and all(isinstance(n, str) for n in stacks)):
        raise QuiltError(
            "tq.compare takes a dict of names and lists of passes, such as "
            '{"captured": [tq.CUDAGraphRunner()], "default": None}.'
        )
    if EAGER in stacks:
        raise QuiltError(f"tq.compare adds the row {EAGER!r} itself. Give that stack another name.")
    pipelines = {}
    for name, passes in stacks.items():
        with _blamed(name):
            pipelines[name] = stand_ins.copies_of(registry.pipeline_of(passes))
    return pipelines


@contextlib.contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This happened in the row {name!r} of tq.compare.")
        raise


@functools.cache
def _load_the_tracer() -> None:
    """Otherwise the first stack would be charged for the seconds that torch's imports take."""
    compile(lambda x: x + 1, [], dump_dir="")(torch.ones(1, device="cpu"))


def _times(call: Call, functions: Mapping[str, Callable[..., Any]]) -> dict[str, list[float]]:
    """The stacks take turns, so that a change in the machine's load reaches them all."""
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _, (name, function) in itertools.product(range(_TURNS), functions.items()):
        settling = sum(call.timed(function).values())
        count = max(1, min(_MOST_CALLS, int(_SECONDS / settling)))
        seconds[name] += [sum(call.timed(function).values()) for _ in range(count)]
    return seconds


def _memory(call: Call, function: Callable[..., Any]) -> int:
    """The most that a call allocates at once, and what is kept between calls."""
    with views.allocations(on_gpu=call.timeline.device.type == "cuda") as changes:
        call.run(function)
    call.undo()
    peak = max(itertools.accumulate(changes, initial=0))
    return peak + (_kept(function._scope) if isinstance(function, Compiled) else 0)


def _kept(scope: Scope) -> int:
    """The memory of a compiled model's captures and derived tensors."""
    model, store = scope.state.get(ModelCaptures), scope.state.get(Store)
    captures = [slot.capture for slot in model.cache.slots] if model else []
    return sum(each.bytes for each in [*captures, *filter(None, [store])])
