"""Keep transformers' ``generate`` to the calls of ``forward`` that were compiled ahead for it.

A request is checked against the declared bounds before its first token. Calls that mean the same
are then given one form, so that few traces serve them all.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from torchquilt.errors import GuardError, QuiltError
from torchquilt.regions.scope import Scope

#: transformers calls the first once for a request, and the second before each ``forward``.
ON_REQUEST, ON_STEP = "_prepare_cache_for_generation", "prepare_inputs_for_generation"
_CACHES = ("dynamic", "static")
#: What ``generate`` hands to the model for a prompt of tokens.
_ARGUMENTS = ("attention_mask", "position_ids", "logits_to_keep")
_ANYWAY = 'or pass on_miss="compile" to tq.load or tq.aot_compile.'


@dataclass(frozen=True, kw_only=True)
class Generate:
    """An example for ``aot_compile``: every ``generate`` request up to these sizes.

    It takes a decoder-only model from transformers.

    Args:
        batch: the most sequences at once: prompts, times beams or sequences returned for each.
        length: the most tokens in a sequence: the padded prompt plus the new tokens.
        cache: ``"dynamic"``, transformers' default, or ``"static"``.
    """

    batch: int
    length: int
    cache: Literal["dynamic", "static"] = "dynamic"

    def __post_init__(self) -> None:
        for name, least in ("batch", 1), ("length", 2):
            value = getattr(self, name)
            if type(value) is bool or not hasattr(value, "__index__") or value < least:
                raise QuiltError(
                    f"tq.Generate takes as {name}= a whole number of at least {least}, "
                    f"not {value!r}."
                )
            vars(self)[name] = operator.index(value)
        if self.cache not in _CACHES:
            raise QuiltError(f'cache={self.cache!r} is not understood. Use "dynamic" or "static".')

    def __repr__(self) -> str:
        cache = f', cache="{self.cache}"' if self.cache != "dynamic" else ""
        return f"tq.Generate(batch={self.batch}, length={self.length}{cache})"


@dataclass
class _Declared:
    bounds: list[Generate] = field(default_factory=list)


def declared(scope: Scope) -> list[Generate]:
    """The bounds that a model's traces cover. Add to the list to declare more."""
    found: _Declared = scope.state.setdefault(_Declared, _Declared())
    return found.bounds


def cache_in(arguments: Mapping[str, Any]) -> Any:
    """The key-value cache among ``arguments``, whose name varies with transformers' release."""
    kind = sys.modules["transformers.cache_utils"].Cache
    return next((each for each in arguments.values() if isinstance(each, kind)), None)


def bounded_members(cls: type, scope: Scope) -> dict[str, Any]:
    """What the class of a compiled model has in place of ``cls``'s, if it has bounds."""
    if not declared(scope):
        return {}

    def on_request(
        self: Any, config: Any, arguments: dict[str, Any], mode: Any, prompts: int, *rest: Any
    ) -> Any:
        tracer = self._quilt_dispatcher.tracer
        bounds = declared(tracer.backend.scope)
        try:
            fitting = _fitting(bounds, config, arguments, mode, prompts) if bounds else None
        except GuardError:
            if tracer.sealed:
                raise
            fitting = None
        if fitting is not None and fitting.cache == "static":
            config.cache_implementation = "static"
        result = getattr(cls, ON_REQUEST)(self, config, arguments, mode, prompts, *rest)
        if fitting is not None and fitting.cache == "static":
            for layer in cache_in(arguments).layers:  # they have no memory yet
                layer.max_cache_len = fitting.length
        return result

    @functools.wraps(getattr(cls, ON_STEP))
    def on_step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _in_one_form(getattr(cls, ON_STEP)(self, *args, **kwargs))

    return {ON_REQUEST: on_request, ON_STEP: on_step}


def _fitting(
    bounds: Sequence[Generate], config: Any, arguments: Mapping[str, Any], mode: Any, prompts: int
) -> Generate:
    """The bounds that a request is within, or a ``GuardError`` that names the one it is past."""
    if option := _uncovered_option(config, arguments, mode):
        raise GuardError(
            f"tq.Generate does not cover {option}, so it was not compiled. Leave it out, {_ANYWAY}"
        )
    kinds = {each.cache for each in bounds}
    cache = config.cache_implementation or ("dynamic" if "dynamic" in kinds else "static")
    if cache not in kinds:
        more = f'add tq.Generate(..., cache="{cache}") to the examples, ' * (cache in _CACHES)
        raise GuardError(
            f"cache_implementation={cache!r} was not compiled; {' and '.join(map(repr, bounds))} "
            f"was. Leave it out, {more}{_ANYWAY}"
        )
    copies = max(config.num_beams or 1, config.num_return_sequences or 1)
    batch, length = prompts * copies, config.max_length
    same_cache = sorted((b for b in bounds if b.cache == cache), key=lambda b: b.length)
    complaints = []
    for each in same_cache:
        if batch <= each.batch and length <= each.length:
            return each
        if batch > each.batch:
            name = "num_beams" if config.num_beams == copies else "num_return_sequences"
            how = f" (a batch of {prompts}, times {name}={copies})" * (copies > 1)
            complaints.append(f"{batch} sequences{how} are over batch={each.batch} of {each}")
        if length > each.length:
            new = config.max_new_tokens
            how = f"a prompt of {length - new} and max_new_tokens={new}" if new else "max_length"
            complaints.append(f"{length} tokens ({how}) are over length={each.length} of {each}")
    enough = Generate(batch=batch, length=max(length, 2), cache=cache)
    raise GuardError(
        f"This request is outside what was compiled: {'; '.join(complaints)}. Ask for less, "
        f"compile with at least {enough}, {_ANYWAY}"
    )


def _uncovered_option(config: Any, arguments: Mapping[str, Any], mode: Any) -> str | None:
    """What makes a request call ``forward`` otherwise than for a prompt and then for each token."""
    if cache_in(arguments) is not None:
        return "a cache that is passed in"
    if config.use_cache is False:
        return "use_cache=False"
    if mode == "assisted_generation" or getattr(config, "is_assistant", False):
        return "assisted generation"
    if getattr(config, "prefill_chunk_size", None) is not None:
        return "prefill_chunk_size"
    if getattr(config, "guidance_scale", None) not in (None, 1):
        return "guidance_scale"
    others = (name for name, value in arguments.items() if value is not None)
    return next((name for name in others if name not in _ARGUMENTS), None)


def _in_one_form(inputs: dict[str, Any]) -> dict[str, Any]:
    """The same call of ``forward`` with sorted keywords, dense tensors, and a mask if it may."""
    cache, tokens = cache_in(inputs), inputs.get("input_ids")
    if cache is None or tokens is None:
        return inputs
    inputs = {name: _dense(value) for name, value in inputs.items() if value is not None}
    inputs["input_ids"] = inputs["input_ids"].long()
    if not cache.is_compileable:
        past, mask = cache.get_seq_length(), inputs.get("attention_mask")
        if mask is None:
            size = (tokens.shape[0], past + tokens.shape[1])
            inputs["attention_mask"] = torch.ones(size, dtype=torch.long, device=tokens.device)
        elif isinstance(mask, torch.Tensor) and mask.ndim == 2:
            inputs["attention_mask"] = mask.long()
        # A window is a slice of a longer tensor, and a dimension of size 1 may have any stride.
        for layer in cache.layers:
            if (past == 1 or getattr(layer, "is_sliding", False)) and hasattr(layer, "keys"):
                layer.keys, layer.values = _dense(layer.keys), _dense(layer.values)
    return dict(sorted(inputs.items()))


def _dense(value: Any) -> Any:
    """A tensor with the strides of a new one, which ``contiguous()`` does not promise."""
    if type(value) is dict:
        return {name: _dense(each) for name, each in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    strides = tuple(math.prod(value.shape[dim + 1 :]) for dim in range(value.ndim))
    is_dense = value.stride() == strides and not value.storage_offset()
    return value if is_dense else value.clone(memory_format=torch.contiguous_format)
