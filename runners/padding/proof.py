"""Show on a user's own batch that padding changes nothing: run the graph in eager both ways."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from torchquilt.regions.port import NAME
from torchquilt.regions.program import Program
from torchquilt.regions.source import source_of
from torchquilt.runners.padding.plan import WRITTEN

#: The name and the position of the probability, for each function that drops elements.
_DROPOUTS: Mapping[Any, tuple[str, int]] = {
    **dict.fromkeys(
        [functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d],
        ("p", 1),
    ),
    **dict.fromkeys([functional.alpha_dropout, functional.feature_alpha_dropout], ("p", 1)),
    torch.dropout: ("p", 1),
    functional.scaled_dot_product_attention: ("dropout_p", 4),
    functional.multi_head_attention_forward: ("dropout_p", 10),
}
#: What the order of sums may change, as a share of the largest element: in float32 or wider,
#: and where any value has fewer bits.
_ROUNDING, _HALF_ROUNDING = 1e-4, 2e-2


def obstacle(traced: Program) -> str | None:
    """Why the graph cannot be run on trial."""
    if WRITTEN not in traced.graph_module.meta:
        return "it was loaded or copied, and has only its compiled code"
    for module in traced.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            home = f"{getattr(node.target, '__module__', '')} {node.target}"
            if node.op == "call_function" and ("c10d" in home or "distributed" in home):
                return "it has a collective, which the other ranks would not join"
    return None


def difference(traced: Program, padded: Callable[..., Any], args: Sequence[Any]) -> str | None:
    """The first thing that ``padded(graph, *args)`` leaves otherwise than ``graph(*args)``.

    Dropout is off in both runs. The arguments and the random state stay as they are.
    """
    tensors = [each for each in args if isinstance(each, Tensor)]
    is_half = any(each.dtype in (torch.float16, torch.bfloat16) for each in tensors)
    is_half |= any(torch.is_autocast_enabled(each.device.type) for each in tensors)
    wanted = _trial(traced, lambda run, *given: run(*given), args)
    got = _trial(traced, padded, args)
    is_half |= any(
        getattr(node.meta.get("example_value"), "dtype", None) in (torch.float16, torch.bfloat16)
        for node in traced.graph_module.graph.nodes
    )
    # A gradient that is zero but for rounding is judged beside the others.
    slopes = [_largest(v) for what, v in wanted.items() if what.startswith("the gradient of")]
    for what, value in wanted.items():
        floor = max(slopes) / 100 if what.startswith("the gradient of") else 0.0
        if gap := _gap(got[what], value, _HALF_ROUNDING if is_half else _ROUNDING, floor):
            return f"{what} {gap}"
    return None


def _trial(traced: Program, call: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
    """The results, the written inputs and the gradients, by their descriptions."""
    written = traced.graph_module.meta[WRITTEN]
    names = [node.meta.get(NAME, node.name) for node in traced.placeholders]
    has_backward = f"{traced.name}.fwd" in traced.scope.programs
    leaves = [each.detach() if isinstance(each, Tensor) else each for each in args]
    for i, twin in zip(written, copy.deepcopy([leaves[i] for i in written]), strict=True):
        leaves[i] = twin
    wants = [i for i, each in enumerate(args) if getattr(each, "requires_grad", False)]
    given = list(leaves)
    for i in wants:
        leaves[i].requires_grad_()
        given[i] = leaves[i].clone() if i in written and not args[i].is_leaf else leaves[i]
    with _undisturbed(args):
        results = call(functools.partial(_run_without_dropout, traced.graph_module), *given)
    found = {}
    for i, (node, value) in enumerate(zip(traced.results, results, strict=True)):
        source = source_of(node) if isinstance(node, torch.fx.Node) else None
        found[f"result {i}{f' ({source})' if source else ''}"] = value
    # An optimizer's step magnifies the rounding of gradients near zero.
    found.update((names[i], given[i]) for i in written if i not in wants)
    outputs = [each for each in results if getattr(each, "requires_grad", False)]
    if has_backward and outputs:
        weights = list(map(_weights_for, outputs))
        with _undisturbed(args):
            inputs = [leaves[i] for i in wants]
            slopes = torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
        found.update((f"the gradient of {names[i]}", g) for i, g in zip(wants, slopes, strict=True))
    return {
        what: v.detach().to_dense() if isinstance(v, Tensor) else v for what, v in found.items()
    }


def _weights_for(output: Tensor) -> Tensor:
    """Uneven, since the plain sum of a normalised output has no slope; and equal in both runs."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return weights.div_(max(1, output.numel()) ** 0.5).to(output)


@contextlib.contextmanager
def _undisturbed(args: Sequence[Any]) -> Iterator[None]:
    devices = {each.device for each in args if isinstance(each, Tensor) and not each.is_cpu}
    kind = next((device.type for device in devices), "cpu")
    has_gradients = torch.is_grad_enabled()
    with torch.random.fork_rng(devices, device_type=kind), torch.set_grad_enabled(has_gradients):
        yield


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            name, position = _DROPOUTS[func]
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = {**kwargs, name: 0.0}
        return func(*args, **kwargs)


def _run_without_dropout(graph_module: GraphModule, *args: Any) -> Any:
    with _NoDropout():
        return _Checkpointing(graph_module).run(*args)


class _Checkpointing(Interpreter):
    """A checkpoint's body runs again in the backward, and must drop nothing there either."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return checkpoint(_run_without_dropout, *args, use_reentrant=False)
        return super().call_function(target, args, kwargs)


def _largest(value: Tensor) -> float:
    """The largest magnitude that is a number, and no mask's stand-in for infinity."""
    sizes = value.abs().nan_to_num_(0, 0, 0)
    sizes.masked_fill_(sizes > torch.finfo(sizes.dtype).max / 2, 0)
    return float(sizes.max()) if value.numel() else 0.0


def _gap(got: Any, wanted: Any, share: float, floor: float) -> str | None:
    if not isinstance(wanted, Tensor):
        return None if got == wanted else f"is {got}, not {wanted}"
    if got.shape != wanted.shape:
        return f"has the shape {list(got.shape)}, not {list(wanted.shape)}"
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return None if torch.equal(got, wanted) else f"differs in {(got != wanted).sum()} elements"
    # In pieces, since a language model's logits may be its largest tensor.
    pieces = [each.reshape(-1).split(2**20) for each in (got, wanted)]
    allowed = share * max(floor, *map(_largest, pieces[1]))
    for one, other in zip(*pieces, strict=True):
        if (far := ~torch.isclose(one, other, 0, allowed, equal_nan=True)).any():
            return f"is off by {(one - other)[far].abs().max():.3g}"
    return None
