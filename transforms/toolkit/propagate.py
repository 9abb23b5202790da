"""Work out the shapes and dtypes that an edit changed, by running nodes on fake tensors."""

import functools
import re
from collections.abc import Generator, Iterator, Sequence, Set
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchquilt._compat import autograd, core, passes
from torchquilt.regions.canonical import value_text
from torchquilt.regions.symbols import symbols_of

#: These change a traced value's shape in place, so what was recorded before them is wrong.
_RESHAPE_IN_PLACE = re.compile(
    r"(as_strided|resize|resize_as|set|(un)?squeeze|swapaxes|swapdims|t|transpose)_"
)
_UNBACKED = re.compile(r"\b(u|zuf)\d+\b")
_UNKNOWN = object()


class InvalidGraph(Exception):
    """What is wrong with a graph, and at which node."""

    def __init__(self, problem: str, node: Node | None = None) -> None:
        super().__init__(problem)
        self.node = node


def value_of(node: Any) -> Any:
    """The fake tensor or symbolic number that a node holds, before or after autograd.

    Read shapes and dtypes from it. Anything but a node is its own value.
    """
    if not isinstance(node, Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def kind_text(value: Any) -> str:
    """The dtype, shape and device of a value. A size that depends on data reads ``?``."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(kind_text, value))})"
    if not isinstance(value, torch.Tensor):
        return type(value).__name__.removeprefix("Sym").lower()
    sizes = ", ".join("?" if _UNBACKED.search(str(size)) else str(size) for size in value.shape)
    return f"{value.dtype}[{sizes}] on {value.device}"


@contextmanager
def faking(nodes: Sequence[Node]) -> Iterator[Any]:
    """Run torch calls on the fake tensors of ``nodes``, leaving no mark on the trace."""
    values = (leaf for node in nodes for leaf in core.pytree.tree_leaves(value_of(node)))
    mode = next((value.fake_mode for value in values if isinstance(value, core.FakeTensor)), None)
    mode = mode or core.detect_fake_mode() or core.FakeTensorMode()
    with ExitStack() as stack:
        # The tracer has moved on to another fake mode, which control flow would find and use.
        stack.enter_context(autograd.tracing(autograd.TracingContext(mode)))
        for context in (core.disable_current_modes(), mode, core.enable_python_dispatcher()):
            stack.enter_context(context)
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield mode


def with_modes(nodes: Sequence[Node]) -> Generator[Node, None, None]:
    """Yield each torch-level node while the grad and autocast modes that it runs in are on.

    Close the iterator to leave them.
    """
    enters = {
        passes.enter_autocast: torch.autocast,
        passes.enter_inference_mode: torch.inference_mode,
    }
    entered: dict[Any, ExitStack] = {}
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        for node in nodes:
            args: Any = node.args
            target: Any = node.target
            if target is passes.set_grad_enabled:
                target(*args)
            elif target in enters:
                entered[node] = stack.enter_context(ExitStack())
                entered[node].enter_context(enters[target](*args))
            elif target in (passes.exit_autocast, passes.exit_inference_mode):
                entered.pop(args[0], ExitStack()).close()
            else:
                yield node


def propagate(module: GraphModule, edited: Set[Node], *, traced: bool) -> set[Node]:
    """Record the values of ``edited`` nodes and of those that they change. Returns them all."""
    nodes = list(module.graph.nodes)
    key = "example_value" if traced else "val"
    replay_all = traced and any(_RESHAPE_IN_PLACE.fullmatch(_bare(node)) for node in nodes)
    modes = passes.enter_autocast, passes.enter_inference_mode, passes.set_grad_enabled
    replay_all |= any(node.target in modes for node in edited)  # they reach nodes that are no users
    stale, ran = set(edited), set()
    with ExitStack() as stack:
        mode = stack.enter_context(faking(nodes))
        if not traced:
            stack.enter_context(torch.no_grad())
            stack.enter_context(passes.DisableAutocast())
        for node in stack.enter_context(closing(with_modes(nodes))):
            if node.op in ("placeholder", "output"):
                continue
            if node not in stale and not (replay_all and _is_plain(node, key)):
                continue
            ran.add(node)
            old = node.meta.get(key, _UNKNOWN)
            new = _run(module, node, mode, key)
            if new is _UNKNOWN or (has_unbacked(old) and kind_text(old) == kind_text(new)):
                continue  # the symbols that the rest of the graph knows stay
            node.meta[key] = new
            node.meta.pop("tensor_meta", None)
            if old is _UNKNOWN or _state(old) != _state(new):
                stale.update(node.users)
    return ran


def _bare(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def has_unbacked(value: Any) -> bool:
    """Whether a size in ``value`` depends on data."""
    return any(_UNBACKED.fullmatch(str(symbol)) for symbol in symbols_of(value))


def _is_plain(node: Node, key: str) -> bool:
    """Whether running ``node`` again can do no harm."""
    value = node.meta.get(key)
    return (
        isinstance(value, torch.Tensor | tuple | list)
        and not isinstance(node.target, core.HigherOrderOperator)
        and not type(node.target).__module__.startswith("torchquilt.")
        and not has_unbacked(value)
    )


def _state(value: Any) -> Any:
    leaves = core.pytree.tree_leaves(value)
    return value_text(value), [getattr(leaf, "requires_grad", None) for leaf in leaves]


def _run(module: GraphModule, node: Node, mode: Any, key: str) -> Any:
    def attribute(target: Any) -> Any:
        found = functools.reduce(getattr, target.split("."), module)
        return fake(found) if isinstance(found, torch.Tensor) else found

    def fake(tensor: torch.Tensor) -> Any:
        is_fake = isinstance(tensor, core.FakeTensor)
        return tensor if is_fake else mode.from_tensor(tensor, static_shapes=True)

    def given(arg: Node) -> Any:
        if arg.op == "get_attr" and not isinstance(arg.meta.get(key), torch.Tensor):
            return attribute(arg.target)
        value = arg.meta.get(key, _UNKNOWN)
        if arg.op == "placeholder" and _RESHAPE_IN_PLACE.fullmatch(_bare(node)):
            return value.detach()
        return value

    target: Any = node.target
    try:
        if node.op == "get_attr":
            found = attribute(target)
            return found if isinstance(found, torch.Tensor) else _UNKNOWN
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), given)
        for leaf in core.pytree.tree_leaves((args, kwargs)):
            # Inside vmap or grad, values mean nothing once their level has ended.
            wrapped = isinstance(leaf, torch.Tensor) and passes.is_functorch_wrapped(leaf)
            if leaf is _UNKNOWN or wrapped:
                return _UNKNOWN
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        if node.op == "call_module":
            called = attribute(target)
            state = {k: fake(v) for k, v in [*called.named_parameters(), *called.named_buffers()]}
            return torch.func.functional_call(called, state, tuple(args), dict(kwargs))
        return target(*args, **kwargs)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InvalidGraph(
            f"'{node.name}' cannot run: {type(error).__name__}: {reason}", node
        ) from error
