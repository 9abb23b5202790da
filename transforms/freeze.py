"""The pass that does once, for inference, the work that depends only on weights."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchquilt.regions.program import Program
from torchquilt.transforms.merge_linears import merge_linears
from torchquilt.transforms.toolkit.derive import derive
from torchquilt.transforms.toolkit.layers import find_plain, is_fixed
from torchquilt.transforms.toolkit.matching import PatternTransform
from torchquilt.transforms.toolkit.packing import pack_convolutions, pack_linears
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.spelling import arguments_of
from torchquilt.transforms.toolkit.transform import Stage

_OF_NORM = ("running_mean", "running_var", "weight", "bias")
_FOLDED_FROM = {"weight": ("own_weight", "running_var", "weight"), "bias": ("own_bias", *_OF_NORM)}


@dataclass(frozen=True, repr=False)
class Freeze(PatternTransform):
    """Folds batch norms, merges projections, and packs the weights of a CPU's float32 layers.

    Each is done once, and again when a weight changes. It is for inference: a layer whose result
    needs a gradient is left as it is.
    """

    stage = Stage.REWRITE

    def apply(self, program: Program) -> Program:
        norms = find_plain(program, "batch_norm")
        layers = set(find_plain(program, "conv1d", "conv2d", "conv3d", "linear"))
        matches = sum(_fold(program, norm, layers) for norm in norms)
        matches += merge_linears(program, only_once=True)
        matches += pack_convolutions(program) + pack_linears(program)
        cause = (
            "It changes convolutions, batch norms and linear layers where no gradient is needed. "
            "Call model.eval(), and run it under torch.no_grad()."
        )
        self.report(program, matches, cause)
        return program


def folded(*tensors: Tensor, names: tuple[str, ...], eps: float, dtype: torch.dtype) -> Tensor:
    """The weight of a layer and its norm together; given no ``own_weight``, their bias.

    Saved models name this.
    """
    wide = torch.promote_types(dtype, torch.float32)
    given: dict[str, Any] = {name: t.to(wide) for name, t in zip(names, tensors, strict=True)}
    scale = given.get("weight", 1) / (given["running_var"] + eps).sqrt()
    if (weight := given.get("own_weight")) is None:
        bias = (given.get("own_bias", 0) - given["running_mean"]) * scale + given.get("bias", 0)
        return torch.as_tensor(bias, dtype=dtype)
    # The weight's strides decide those of a convolution's result.
    scaled = torch.empty_like(weight, dtype=dtype)
    return scaled.copy_(weight * scale.view(-1, *[1] * (weight.ndim - 1)))


def _fold(program: Program, norm: Node, layers: set[Node]) -> bool:
    """Fold a norm with fixed statistics into the layer that only it reads."""
    of_norm = arguments_of(norm)
    layer: Any = of_norm.get("self")
    if layer not in layers or len(layer.users) > 1 or of_norm.get("train") is not False:
        return False
    own, result, before = arguments_of(layer), value_of(norm), value_of(layer)
    found = {"own_weight": own.get("weight"), "own_bias": own.get("bias")}
    found |= {name: of_norm[name] for name in _OF_NORM}
    held: dict[str, Any] = {name: node for name, node in found.items() if node is not None}
    if not {"own_weight", *_OF_NORM[:2]} <= held.keys() or not all(map(is_fixed, held.values())):
        return False
    weight, *vectors = map(value_of, held.values())
    # Otherwise the norm's channels are not the layer's outputs.
    fits = result.ndim == weight.ndim and all(each.shape == weight.shape[:1] for each in vectors)
    is_alike = (result.dtype, str(result.stride())) == (before.dtype, str(before.stride()))
    is_plain = own.get("out") is None and not isinstance(of_norm["eps"], Node)
    if not (fits and is_alike and is_plain) or result.requires_grad or before.requires_grad:
        return False
    for key, wanted in _FOLDED_FROM.items():
        names = tuple(name for name in wanted if name in held)
        function = functools.partial(folded, names=names, eps=of_norm["eps"], dtype=weight.dtype)
        own[key] = derive(program, function, *(held[name] for name in names))
    layer.args, layer.kwargs = tuple(own.values()), {}
    norm.replace_all_uses_with(layer)
    norm.graph.erase_node(norm)
    return True
