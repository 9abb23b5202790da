"""A block that was traced once, and the single op that stands for each call of it.

The op exists only between Dynamo and the passes. ``inline.py`` then replaces it by the block's
ATen graph, so it has a shape rule and a gradient, but no kernel.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchquilt._compat import core, dynamo
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.sizes import computed
from torchquilt.regions.program import results_of

_META = torch.device("meta")


class Layout(NamedTuple):
    """What it takes to make a stand-in for a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, t: torch.Tensor) -> Layout:
        """The layout of ``t``."""
        return cls(tuple(t.shape), t.stride(), t.dtype, t.device, t.requires_grad)

    def empty(self) -> torch.Tensor:
        """A tensor like that, which needs no gradient."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Modes(NamedTuple):
    """Grad mode, autocast and the choice of attention kernels, where a block is called."""

    grad: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]
    attention: tuple[SDPBackend, ...]

    @classmethod
    def now(cls) -> Modes:
        """The present modes."""
        autocast = tuple(
            (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
        )
        flags = torch.backends.cuda
        kernels = {
            SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
            SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
            SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
            SDPBackend.MATH: flags.math_sdp_enabled(),
        }
        return cls(torch.is_grad_enabled(), autocast, tuple(k for k, on in kernels.items() if on))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Be in these modes."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for wanted, present in zip(self.autocast, self.now().autocast, strict=True):
                if wanted != present:
                    stack.enter_context(torch.autocast(wanted[0], wanted[2], enabled=wanted[1]))
            if self.attention != self.now().attention:
                stack.enter_context(sdpa_kernel(list(self.attention)))
            yield


@dataclass(eq=False)
class Block:
    """One block's graph, as a function of its arguments and its weights."""

    graph_module: GraphModule
    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    modes: Modes
    #: The symbols in its sizes. The graphs take their values before the tensors.
    sizes: Sequence[torch.SymInt] = ()
    #: False once autograd has shown that one op cannot stand for it.
    opaque: bool = True
    #: The ATen graphs. The forward returns its outputs, then what the backward takes first.
    forward: GraphModule | None = None
    backward: GraphModule | None = None

    def results(self, backward: bool) -> list[Node | None]:
        """The nodes that the forward or the backward returns."""
        graph_module = self.backward if backward else self.forward
        return results_of(graph_module.graph) if graph_module else []

    def made(self, backward: bool) -> list[Node]:
        """Those of the results that the op returns: each tensor once, and none of its inputs."""
        nodes = (node for node in dict.fromkeys(self.results(backward)) if node)
        return [node for node in nodes if node.op != "placeholder" and holds_tensor(node)]

    def taken(self, backward: bool, tensors: Iterable[Any], sizes: Iterable[Any]) -> list[Any]:
        """``tensors`` and ``sizes``, in the order that the forward or the backward takes."""
        graph_module = self.backward if backward else self.forward
        assert graph_module is not None
        given = iter(sizes), iter(tensors)
        return [
            next(given[holds_tensor(n)]) for n in graph_module.graph.find_nodes(op="placeholder")
        ]

    def size(self, value: Any, sizes: Sequence[Any]) -> Any:
        """One of the block's numbers, in a call that has these values for its symbols."""
        if not isinstance(value, torch.SymInt):
            return value
        symbols = (each.node.expr for each in self.sizes)
        return computed(value.node.expr, dict(zip(symbols, sizes, strict=True)))


def holds_tensor(node: Node) -> bool:
    """Whether a node of an ATen graph is a tensor, and not a size."""
    return isinstance(node.meta.get("val"), torch.Tensor)


_sites: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass(eq=False)
class Site:
    """One call of a block: the target of a node in the outer torch-level graph."""

    block: Block
    #: The modules around the call, the block itself last.
    stack: dict[str, Any] = field(default_factory=dict)
    #: The results that the caller takes no gradient through, and that ``block`` so has none for.
    unused: frozenset[int] = frozenset()
    #: Dynamo's fake inputs and results, each with its version at the call.
    versions: Sequence[tuple[torch.Tensor, int]] = ()
    number: int = field(default_factory=lambda: next(_numbers))

    def __post_init__(self) -> None:
        self.__name__ = "repeated_block"
        _sites[self.number] = self

    def __repr__(self) -> str:
        return self.__name__  # torch asks for it each time that it runs the node

    def __call__(self, *given: Any) -> Sequence[torch.Tensor]:
        tensors = given[len(self.block.sizes) :]
        is_real = all(type(t) in (torch.Tensor, torch.nn.Parameter) for t in tensors)
        results: Sequence[torch.Tensor]
        if is_real or not self.block.opaque:
            with torch.fx.traceback.preserve_node_meta():
                results = torch.fx.Interpreter(self.block.graph_module).run(*given)
        else:
            # The block may switch gradients on by itself.
            has_gradient = any(layout.requires_grad for layout in self.block.outputs)
            with torch.set_grad_enabled(has_gradient or torch.is_grad_enabled()):
                results = _Call.apply(self, *given)  # type: ignore[no-untyped-call]
        return results


def site_of(node: Node) -> Site:
    """The call that one of the op's nodes stands for."""
    number: Any = node.args[1]
    return _sites[number]


@cache
def op() -> Any:
    """The op, defined on first use: importing torchquilt registers nothing with torch."""
    name = "torchquilt::repeated_block"
    schema = "(Tensor[] inputs, int site, bool backward, SymInt[] sizes) -> Tensor[]"
    torch.library.define(name, schema, tags=torch.Tag.nondeterministic_seeded)
    torch.library.register_fake(name, _stand_ins)
    return torch.ops.torchquilt.repeated_block.default


def _stand_ins(inputs: Any, site: int, backward: bool, sizes: Any) -> list[torch.Tensor]:
    block = _sites[site].block
    layouts = [Layout.of(node.meta["val"]) for node in block.made(backward)]
    return _empty(layouts, core.detect_fake_mode(inputs))


def _empty(layouts: Iterable[Layout], mode: Any) -> list[torch.Tensor]:
    """Fresh fake tensors, made without a dispatch for each."""
    with core.disable_current_modes():
        return [
            core.FakeTensor(mode, each._replace(device=_META).empty(), each.device)
            for each in layouts
        ]


def _run(site: Site, tensors: Sequence[Any], sizes: Sequence[Any], backward: bool) -> list[Any]:
    """The results of the block's forward or backward graph, by way of the op."""
    block = site.block
    graph_module = block.backward if backward else block.forward
    assert graph_module is not None
    taken = block.taken(backward, tensors, sizes)
    values = dict(zip(graph_module.graph.find_nodes(op="placeholder"), taken, strict=True))
    # Each call has a number of its own, so the cache of fake ops would only cost its key.
    with dynamo.replaced(core.detect_fake_mode(), "cache_enabled", False):
        made = op()(tensors, site.number, backward, sizes)
    values.update(zip(block.made(backward), made, strict=True))
    return [
        node and (values[node] if node in values else block.size(node.meta["val"], sizes))
        for node in block.results(backward)
    ]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: Site, *given: Any) -> tuple[torch.Tensor, ...]:
        layouts, count = site.block.outputs, len(site.block.sizes)
        if site.block.forward is None:
            results = _empty(layouts, core.detect_fake_mode(given))
        else:
            results = _run(site, given[count:], given[:count], backward=False)
        outputs, saved = results[: len(layouts)], results[len(layouts) :]
        ctx.site, ctx.sizes = site, given[:count]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each for each in saved if isinstance(each, torch.Tensor)))
        ctx.saved_sizes = [each for each in saved if not isinstance(each, torch.Tensor)]
        plain = (i for i, layout in enumerate(layouts) if not layout.requires_grad)
        ctx.mark_non_differentiable(*(outputs[i] for i in plain if i not in site.unused))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        block, saved = ctx.site.block, ctx.saved_tensors
        if all(tangent is None for tangent in given):
            return (None,) * (1 + len(block.sizes) + len(block.inputs))
        if [g is not None for g in given] != [layout.requires_grad for layout in block.outputs]:
            raise Refused("it is not clear beforehand which results of a block get a gradient")
        wanted = block.backward.graph.find_nodes(op="placeholder")
        wanted = [node.meta["val"] for node in wanted if holds_tensor(node)][len(saved) :]
        tangents = [
            _laid_out(tangent, like, lambda value: block.size(value, ctx.sizes))
            for like, tangent in zip(wanted, (t for t in given if t is not None), strict=True)
        ]
        return None, *_run(ctx.site, [*saved, *tangents], ctx.saved_sizes, backward=True)


def _laid_out(tangent: torch.Tensor, like: torch.Tensor, size: Callable[[Any], Any]) -> Any:
    if str(tangent.stride()) == str(like.stride()):  # to compare dynamic ones would guard them
        return tangent
    strides = list(map(size, like.stride()))
    return torch.empty_strided(tangent.shape, strides, dtype=like.dtype, device=like.device).copy_(
        tangent
    )
