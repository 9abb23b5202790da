"""Trace ``forward`` until its guards accept every call that ``generate`` makes within bounds.

Nothing is assumed of which sizes a trace will serve. The call for each size is put to the guards,
and one that they refuse is traced.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchquilt._compat import dynamo
from torchquilt.compiled import Compiled, wrap
from torchquilt.errors import QuiltError
from torchquilt.front.bounds import ON_REQUEST, ON_STEP, Generate, cache_in, declared
from torchquilt.front.dispatch import OUTERMOST, Dispatcher
from torchquilt.views.progress import tracked

#: The layers of a cache whose state follows from the sizes.
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer")
#: With more pairs of batch and length than this, the lengths and batches are sampled.
_MAX_PAIRS = 4096
#: Compilers tune their loops to the sizes that they see, so the first trace has a usual length.
_USUAL_LENGTH = 48
_INSTEAD = "Run it through tq.compile(model) on typical requests, and save that."


class Step(NamedTuple):
    """One call of ``forward``: for a prompt, or for the last token of ``length``."""

    is_prompt: bool
    batch: int
    length: int
    is_padded: bool

    def __str__(self) -> str:
        return f"{'a prompt' if self.is_prompt else 'a token'} at {self.batch} × {self.length}"


def check_model(model: Any, bounds: Generate) -> None:
    """Refuse, before anything is compiled, a model that ``bounds`` cannot be declared for."""
    name = getattr(model, "__qualname__", type(model).__name__)
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    if not (isinstance(model, mixin) and hasattr(model, ON_REQUEST)):
        raise QuiltError(
            f"tq.Generate takes a transformers model that has generate(), and {name} is not one. "
            "For a decoding loop of your own, give a tq.Example for the prompt and for a token."
        )
    if model.config.is_encoder_decoder:
        raise QuiltError(
            f"tq.Generate takes a decoder-only model, and {name} is an encoder-decoder. {_INSTEAD}"
        )


def cover(dispatcher: Dispatcher, bounds: Generate) -> None:
    """Compile all that ``bounds`` declare."""
    tracer = dispatcher.tracer
    before, tracer.dynamic = tracer.dynamic, False  # only what is marked here is dynamic
    all_bounds = declared(tracer.backend.scope)
    others, all_bounds[:] = all_bounds.copy(), [bounds]
    with torch.inference_mode(False), torch.no_grad(), _no_attribute_added(tracer.model):
        compiled = wrap(dispatcher)
        calls = Calls(compiled, bounds)
        for step in tracked(calls.steps(), f"compiling {bounds}", "shape"):
            if not dispatcher.signatures.accepts((), calls.arguments(step)):
                _trace(dispatcher, calls, step)
        # The calls above were made up. A real request shows that they are the right ones.
        tracer.sealed = True
        _request(compiled, bounds.batch, min(2, bounds.length - 1), bounds)
        _request(compiled, 1, 1, bounds)
    tracer.sealed, tracer.dynamic = False, before
    all_bounds[:0] = others


class Calls:
    """Makes the arguments of ``forward`` for any step, from those of one short request."""

    def __init__(self, compiled: Compiled, bounds: Generate) -> None:
        self.bounds, self._prepare = bounds, getattr(compiled, ON_STEP)
        self._seen = _steps_of_a_request(compiled, bounds)
        cache, name = cache_in(self._seen[0]), type(compiled).__name__
        if cache is None:
            raise QuiltError(f"{name} keeps no key-value cache, as tq.Generate needs. {_INSTEAD}")
        if unknown := {type(layer).__name__ for layer in cache.layers}.difference(_LAYERS):
            way = 'Use cache="dynamic".' if bounds.cache == "static" else _INSTEAD
            raise QuiltError(f"{bounds} does not cover the {min(unknown)} in {name}'s cache. {way}")
        self._windows = {layer.sliding_window for layer in cache.layers if layer.is_sliding}

    def steps(self) -> list[Step]:
        """The steps within the bounds, the most general first."""
        batch, longest = self.bounds.batch, self.bounds.length - 1  # the last token is not fed in
        batches, lengths = list(range(1, batch + 1)), list(range(1, longest + 1))
        if batch * longest > _MAX_PAIRS:
            batches, lengths = _sampled(batch, set()), _sampled(longest, self._windows)
        # A trace at a size of 1, or with two sizes that happen to be equal, serves fewer others.
        lengths.sort(key=lambda n: (n < 3 or n - batch in (0, 1), abs(n - _USUAL_LENGTH)))
        # A growing cache is always given a mask. With a static one, no padding may mean none.
        paddings = (True, False) if self.bounds.cache == "static" else (False,)
        return [
            Step(is_prompt, rows, length, is_padded)
            for is_prompt in (True, False)
            for rows in reversed(batches)
            for length in lengths
            for is_padded in paddings
            if is_prompt or length > 1
        ]

    def arguments(self, step: Step) -> dict[str, Any]:
        """What ``generate`` would pass to ``forward``. The cache's values are not set."""
        given = dict(self._seen[not step.is_prompt])
        cache = cache_in(given)
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                given[name] = value.new_ones((*value.shape[:-2], step.batch, step.length))
            elif value is cache:
                given[name] = resized = copy.copy(cache)
                resized.layers = [_resized(layer, step) for layer in cache.layers]
        given["next_sequence_length"] = step.length if step.is_prompt else 1
        given["attention_mask"] = None
        if step.is_padded:
            given["attention_mask"] = mask = torch.ones_like(given["input_ids"])
            mask[0, 0] = 0
        return {**self._prepare(given.pop("input_ids"), **given), "return_dict": True}


def _steps_of_a_request(compiled: Compiled, bounds: Generate) -> list[dict[str, Any]]:
    """The arguments that ``generate`` prepares a prompt's call from, and then a token's."""
    cls, seen = type(compiled), []
    prepare = getattr(cls, ON_STEP)

    @functools.wraps(prepare)
    def noting(self: Any, /, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        seen.append(copy.deepcopy({"input_ids": input_ids, **kwargs}))
        return prepare(self, input_ids, **kwargs)

    tracer = compiled._dispatcher.tracer
    setattr(cls, ON_STEP, noting)  # the class is this object's alone
    compiled.forward, tracer.sealed = compiled.original.forward, True
    try:
        _request(compiled, 1, 1, bounds)
    finally:
        setattr(cls, ON_STEP, prepare)
        compiled.forward, tracer.sealed = None, False
    return seen


def _request(compiled: Any, batch: int, prompt: int, bounds: Generate) -> None:
    """Generate a few tokens, whatever the model's own settings say of sampling and stopping."""
    tokens = torch.ones(batch, prompt, dtype=torch.long, device=compiled.device)
    config = copy.deepcopy(compiled.generation_config)
    config.max_length = config.min_length = min(prompt + 3, bounds.length)
    config.max_new_tokens = config.min_new_tokens = config.stop_strings = config.max_time = None
    config.num_beams = config.num_return_sequences = 1
    config.cache_implementation, config.pad_token_id = bounds.cache, 0
    compiled.generate(tokens, attention_mask=torch.ones_like(tokens), generation_config=config)


def _resized(layer: Any, step: Step) -> Any:
    """A layer of the cache as it is before ``step``."""
    layer, past = copy.copy(layer), step.length - 1
    if not layer.is_initialized:
        return layer
    if layer.is_compileable:
        layer.batch_size, held = step.batch, layer.max_cache_len
        layer.cumulative_length = torch.full_like(layer.cumulative_length, past)
    elif layer.is_sliding:
        layer.cumulative_length, held = past, min(past, layer.sliding_window - 1)
    else:
        held = past
    layer.keys, layer.values = (
        each.new_empty(step.batch, each.shape[1], held, each.shape[3])
        for each in (layer.keys, layer.values)
    )
    return layer


def _sampled(most: int, thresholds: set[int]) -> list[int]:
    """The small sizes, those around each threshold and power of two, and a ladder between."""
    centres = {most, *thresholds, *(2**power for power in range(most.bit_length()))}
    around = {centre + step for centre in centres for step in (-1, 0, 1)}
    ladder = {round(1.2**power) for power in range(4 * most.bit_length())}
    return sorted(size for size in {*range(18), *around, *ladder} if 1 <= size <= most)


def _trace(dispatcher: Dispatcher, calls: Calls, step: Step) -> None:
    arguments = calls.arguments(step)
    # What differs in a larger call is dynamic. Traced at a size of 1, it is better left static.
    larger = step._replace(batch=step.batch + 1, length=step.length + 1)
    for tensor, other in zip(_tensors(arguments), _tensors(calls.arguments(larger)), strict=False):
        for dim, (size, other_size) in enumerate(zip(tensor.shape, other.shape, strict=True)):
            if 1 < size != other_size:
                dynamo.maybe_mark_dynamic(tensor, dim)
    counters = "" if step.is_prompt else r".*\.cumulative_length"
    config: Any = torch.compiler.config
    with config.patch(dynamic_sources=counters), dynamo.sizes_from_one():
        frame = dispatcher.frame_for((), arguments)
    if frame is None or frame.broken:
        skipped = dispatcher.tracer.skipped.get(OUTERMOST)
        too_many = ("it takes too many traces", None)
        reason, line = frame.broken if frame and frame.broken else (skipped or too_many)[:2]
        raise QuiltError(
            f"{calls.bounds} needs a forward that is one graph, and that of "
            f"{type(dispatcher.tracer.model).__name__} for {step} is not: {reason}"
            f"{f' ({line})' if line else ''}. {_INSTEAD}"
        )
    # Dynamo breaks the graph where code asks about this mode, so no whole graph depends on it.
    frame.guards.ambient.expected.pop("inference mode", None)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in the arguments of ``forward``, the cache's included."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        for each in value.values():
            yield from _tensors(each)
    else:
        for layer in getattr(value, "layers", ()):
            yield from _tensors({"keys": layer.keys, "values": layer.values})


@contextlib.contextmanager
def _no_attribute_added(model: Any) -> Iterator[None]:
    """``generate`` notes the size of its last static cache on the model."""
    before = set(vars(model))
    try:
        yield
    finally:
        if "_previous_max_cache_length" not in before:
            vars(model).pop("_previous_max_cache_length", None)
