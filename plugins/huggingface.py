"""The built-in plugin for transformers: which sizes differ between the calls of ``generate``.

It imports nothing of transformers, and does nothing in a process that has not.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchquilt.plugins.hookspecs import hookimpl

#: The dimensions along the batch and the sequence, in the arguments of its decoders.
_DIMS = {
    "input_ids": (0, -1),
    "inputs_embeds": (0, -2),
    "position_ids": (-2, -1),
    "token_type_ids": (0, -1),
    "attention_mask": (0, -2, -1),
    "encoder_outputs": (0, -2),
}
#: The lengths that the layers of a cache keep as Python numbers.
_COUNTS = ("max_cache_len", "cumulative_length", "cumulative_length_int")


@hookimpl
def dynamic_sizes(arguments: Mapping[str, Any]) -> list[tuple[torch.Tensor, int] | str]:
    """In a call with one of transformers' caches: the batch size and the lengths."""
    caches = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    given = [each for each in arguments.values() if isinstance(each, caches)]
    return list(_sizes(arguments, given)) if given else []


def _sizes(
    arguments: Mapping[str, Any], given: list[Any]
) -> Iterator[tuple[torch.Tensor, int] | str]:
    for name, value in arguments.items():
        dims = _DIMS.get(name.removeprefix("decoder_"), ())
        yield from ((tensor, dim) for tensor in _tensors(value) for dim in dims)
    for layer in (layer for cache in given for layer in _layers(cache)):
        state = vars(layer)
        stored = _tensors([state.get("keys"), state.get("values")])
        yield from ((tensor, dim) for tensor in stored for dim in (0, -2))
        yield from (name for name in _COUNTS if type(state.get(name)) is int and state[name] > 0)


def _tensors(value: Any) -> list[torch.Tensor]:
    """A mask may come as one for each kind of layer, and an encoder's output as a record."""
    inside = value.values() if isinstance(value, Mapping) else value
    members = inside if isinstance(value, Mapping | list | tuple) else [value]
    return [member for member in members if isinstance(member, torch.Tensor)]


def _layers(cache: Any) -> list[Any]:
    """An encoder-decoder's cache holds two."""
    state = vars(cache)
    parts = (state.get(f"{kind}_attention_cache") for kind in ("self", "cross"))
    return [layer for each in (cache, *parts) for layer in getattr(each, "layers", ())]
