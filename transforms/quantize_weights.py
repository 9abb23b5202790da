"""The pass that multiplies by 8-bit or 4-bit copies of the linear layers' weights."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.functional import pad

from torchquilt.errors import QuiltError, QuiltWarning
from torchquilt.regions.program import Program
from torchquilt.runners.cpu import packed
from torchquilt.transforms.toolkit.derive import derive, is_weight
from torchquilt.transforms.toolkit.find import find_nodes
from torchquilt.transforms.toolkit.layers import find_plain
from torchquilt.transforms.toolkit.matching import PatternTransform
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.rounding import INT8_INPUTS, to_4_bits, to_8_bits
from torchquilt.transforms.toolkit.spelling import arguments_of
from torchquilt.transforms.toolkit.transform import Stage

aten = torch.ops.aten
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_GROUP_SIZES = (32, 64, 128, 256)
#: A layer with this many outputs for each input is taken for a head over a vocabulary.
_HEAD = 8


class _Layer(NamedTuple):
    """``node`` is ``x`` times ``weight``, summed over its dimension ``inputs``, plus ``bias``."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    inputs: int


@dataclass(frozen=True, init=False, repr=False)
class QuantizeWeights(PatternTransform):
    """Rounds the weights of linear layers to 8 bits, or to 4 bits in groups of ``group_size``.

    Choose ``modules`` as for ``SplitByModule``; with no choice, every layer. It changes the
    numbers, and is for inference: a layer whose result needs a gradient is left, with a warning.
    """

    stage = Stage.REWRITE
    modules: tuple[str | type[nn.Module], ...]
    bits: int
    group_size: int

    def __init__(
        self, *modules: str | type[nn.Module], bits: int = 8, group_size: int = 64
    ) -> None:
        if len(modules) == 1 and isinstance(first := modules[0], list | tuple):
            modules = tuple(first)
        for each in modules:
            if not (issubclass(each, nn.Module) if isinstance(each, type) else type(each) is str):
                raise QuiltError(
                    "QuantizeWeights takes module classes, their names, or paths such as "
                    f"'layers.*.mlp', and got an instance of {type(each).__name__}."
                )
        if type(bits) is not int or bits not in (8, 4):
            raise QuiltError(f"QuantizeWeights takes bits=8 or bits=4, not {bits!r}.")
        if type(group_size) is not int or group_size not in _GROUP_SIZES:
            raise QuiltError(
                f"QuantizeWeights takes a group_size of 32, 64, 128 or 256, not {group_size!r}."
            )
        vars(self).update(modules=modules, bits=bits, group_size=group_size)

    def apply(self, program: Program) -> Program:
        ops = "linear", "addmm", "embedding", packed.LINEAR
        chosen = find_plain(program, *ops, module=self.modules)
        lookups = set(find_nodes(program, "embedding")).intersection(chosen)
        layers = list(
            filter(None, (_layer(program, node) for node in chosen if node not in lookups))
        )
        trained = [layer for layer in layers if value_of(layer.node).requires_grad]
        rounded = [layer for layer in layers if layer not in trained]
        # Last first, so that the nodes which a layer reads are still there.
        for layer in reversed(rounded):
            self._multiply(program, layer)
        for layer in rounded:
            for tied in [user for user in layer.weight.users if user in lookups]:
                _look_up(program, tied, layer)
        if trained:
            warnings.warn(
                f"{self.as_code()} left {len(trained)} of {len(layers)} layers of {program.name} "
                "unrounded, since their results need a gradient. For inference, call the model "
                "under torch.no_grad().",
                QuiltWarning,
                stacklevel=1,
            )
        cause = (
            "It takes linear layers whose weight is a dense parameter or buffer, in float32, "
            "bfloat16 or float16, on the CPU or CUDA."
        )
        self.report(program, len(layers), cause)
        return program

    def _multiply(self, program: Program, layer: _Layer) -> None:
        result, shape = value_of(layer.node), value_of(layer.weight).shape
        inputs, outputs = shape[layer.inputs], shape[1 - layer.inputs]
        if (
            result.is_cuda
            and self.bits == 4
            and torch.cuda.get_device_capability(result.device) < (8, 0)
        ):
            raise QuiltError("torch's 4-bit kernel needs an Ampere or later GPU. Use bits=8.")
        dtype, *made = _rounded(program, layer, self.bits, self.group_size)
        given, bias, rows, scales, *columns = _proxies(layer.x, layer.bias, *made)
        with layer.node.graph.inserting_before(layer.node):
            x = given.to(result.dtype).reshape(-1, inputs)
            scaled = x.to(dtype) * columns[0] if columns else x.to(dtype)
            if missing := -inputs % (INT8_INPUTS if self.bits == 8 else self.group_size):
                scaled = pad(scaled, (0, missing))
            # torch's kernels count on the alignment of fresh memory.
            scaled = scaled.clone(memory_format=torch.contiguous_format)
            if self.bits == 8:
                y = aten._weight_int8pack_mm.default(scaled, rows, scales)
            else:
                op = (
                    aten._weight_int4pack_mm if result.is_cuda else aten._weight_int4pack_mm_for_cpu
                )
                y = op.default(scaled, rows, self.group_size, scales)[:, :outputs]
            if columns:
                y = y + (x * columns[1]).sum(1, keepdim=True)
            y = y.view(*(given.size(dim) for dim in range(result.ndim - 1)), outputs)
            if bias is not None:
                y = y + bias
            _replace(layer.node, y)


def _layer(program: Program, node: Node) -> _Layer | None:
    given = arguments_of(node)
    if node.target is packed.LINEAR:  # Freeze came first
        rows = derive(program, packed.unpack_rows, given["weight"])
        layer = _Layer(node, given["x"], rows, given["bias"], 1)
    elif "weight" in given:
        layer = _Layer(node, given["self"], given["weight"], given["bias"], 1)
    elif given.get("alpha") == given.get("beta") == 1:  # addmm, as GPT-2's Conv1D calls it
        layer = _Layer(node, given["mat1"], given["mat2"], given["self"], 0)
    else:
        return None
    if not is_weight(layer.weight) or given.get("out") is not None:
        return None
    weight, result = value_of(layer.weight), value_of(node)
    is_plain = type(result) is type(weight) and value_of(layer.x).layout is torch.strided
    has_kernel = result.dtype in _DTYPES and (result.is_cpu or result.is_cuda)
    return layer if is_plain and has_kernel and weight.ndim == 2 and weight.numel() else None


def _rounded(program: Program, layer: _Layer, bits: int, group: int = 0) -> tuple[Any, ...]:
    """The dtype that the kernel works in, and then what ``to_8_bits`` or ``to_4_bits`` gives."""
    result, shape = value_of(layer.node), value_of(layer.weight).shape
    # Each CUDA kernel has one dtype, whatever it is given.
    dtype = result.dtype if result.is_cpu else torch.float32 if bits == 8 else torch.bfloat16
    function = to_8_bits if bits == 8 else functools.partial(to_4_bits, group=group)
    is_head = shape[1 - layer.inputs] >= _HEAD * shape[layer.inputs]
    rounding = functools.partial(function, inputs=layer.inputs, dtype=dtype, levels=is_head)
    return dtype, *derive(program, rounding, layer.weight)


def _look_up(program: Program, lookup: Node, head: _Layer) -> None:
    """Have an embedding that is tied to ``head`` read 8-bit rows, so that none reads the floats."""
    given, result = arguments_of(lookup), value_of(lookup)
    if head.inputs != 1 or given["max_norm"] is not None or result.requires_grad:
        return
    tokens, rows, scales, *columns = _proxies(given["self"], *_rounded(program, head, 8)[1:])
    with lookup.graph.inserting_before(lookup):
        found = torch.embedding(rows, tokens)[..., : result.shape[-1]].float()
        found = found * torch.embedding(scales.unsqueeze(1), tokens)
        if columns:
            found = found * columns[0] + columns[1]
        _replace(lookup, found)


def _proxies(first: Node, *others: Node | None) -> list[Any]:
    """Stand-ins for tensors, on which each op adds a node."""
    tracer = GraphAppendingTracer(first.graph)
    return [node and Proxy(node, tracer) for node in (first, *others)]


def _replace(old: Node, new: Any) -> None:
    dense = new.to(value_of(old).dtype).clone(memory_format=torch.contiguous_format)
    old.replace_all_uses_with(dense.node)
    old.graph.erase_node(old)
