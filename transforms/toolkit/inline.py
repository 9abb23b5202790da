"""Write the torch calls that a function makes into a torch-level graph."""

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from torchquilt._compat import core, passes
from torchquilt.errors import TransformError
from torchquilt.regions.symbols import SYMBOLIC
from torchquilt.transforms.toolkit.naming import code_of
from torchquilt.transforms.toolkit.propagate import value_of

_READS_MEMORY = ("data_ptr", "numpy", "tolist", "__array__", "__dlpack__", "__dlpack_device__")
_CONSTANTS = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class NeedsRealTensors(Exception):
    """The function reads a tensor's memory, so it is not torch code."""


class NoMemoryReads(TorchFunctionMode):
    """Raises ``NeedsRealTensors`` before outside code can get a fake tensor's address."""

    def __torch_function__(
        self, func: Any, classes: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _READS_MEMORY:
            raise NeedsRealTensors(func.__name__)
        return func(*args, **(kwargs or {}))


class OneCall:
    """A node's target that calls any callable. Autograd traces through it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        name = getattr(function, "__name__", "")
        self.__name__ = name if name.isidentifier() else "replacement"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return code_of(self._function)


def inline(
    graph: Graph,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    spread: bool = False,
) -> Any:
    """Add ``function(*args, **kwargs)`` where ``graph`` is inserting, and return its result.

    Call it under ``faking``. The function runs on fake tensors, so it may branch on shapes. Its
    calls become nodes, which later passes can match. If nodes cannot say what it does (it has a
    backward of its own, changes a mode, or computes with symbolic sizes) it stays one node.
    With ``spread``, a tuple of tensors comes back as a tuple of nodes.
    """
    recorder = _Recorder(graph)
    fake_args, fake_kwargs = torch.fx.map_arg((tuple(args), dict(kwargs)), recorder.know)
    try:
        with NoMemoryReads(), recorder:
            value = function(*fake_args, **fake_kwargs)
    except Exception:
        recorder.erase()
        raise
    spread = spread and isinstance(value, tuple | list)
    values = tuple(value) if spread else (value,)
    results = recorder.nodes_for(values) if all(map(torch.is_tensor, values)) else None
    if not recorder.faithful or results is None:
        recorder.erase()
        call = recorder.add("call_function", OneCall(function), tuple(args), dict(kwargs), value)
        results = recorder.items(call, value) if spread else (call,)
    return results if spread else results[0]


def laid_out(value: Any, order: Sequence[int]) -> Any:
    """``value`` with its dimensions in memory in ``order``, outermost first."""
    back = [order.index(dim) for dim in range(len(order))]
    return value.permute(tuple(order)).contiguous().permute(back)


class _Recorder(TorchFunctionMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.faithful = True
        self._graph, self._modes = graph, _modes()
        self._made: list[Node] = []
        self._holders: dict[int, tuple[Node, Any]] = {}

    def know(self, node: Node) -> Any:
        value = value_of(node)
        held = self._holders.get(id(value))
        if isinstance(value, torch.Tensor) and held and held[0] is not node:
            # x and x.contiguous() may be one traced object, and still two nodes.
            value = value.view_as(value)
        self._holders[id(value)] = node, value
        return value

    def nodes_for(self, tree: Any) -> Any:
        def holder(value: Any) -> Any:
            if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
                self.faithful &= isinstance(value, _CONSTANTS)
            elif id(value) in self._holders:
                return self._holders[id(value)][0]
            else:
                self.faithful = False
            return value

        return torch.fx.node.map_aggregate(tree, holder)

    def erase(self) -> None:
        while self._made:
            self._graph.erase_node(self._made.pop())

    def __torch_function__(
        self, func: Any, classes: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        for leaf in core.pytree.tree_leaves((args, kwargs)):
            if type(leaf) in (torch.Tensor, torch.nn.Parameter):
                raise TransformError(
                    "the replacement uses a tensor from outside the graph. Make it inside the "
                    "replacement, take it as a parameter of the pattern, or use a tq.Kernel."
                )
        value = func(*args, **kwargs)
        leaves = core.pytree.tree_leaves(value)
        if value is not None and not any(map(torch.is_tensor, leaves)):
            return value
        self.faithful &= value is not None and name != "__get__" and _modes() == self._modes
        node_args, node_kwargs = self.nodes_for((tuple(args), kwargs))
        if self.faithful:
            is_method = getattr(torch.Tensor, name, None) is func
            kind, target = ("call_method", name) if is_method else ("call_function", func)
            self.items(self.add(kind, target, node_args, node_kwargs, value), value)
        return value

    def items(self, node: Node, value: Any) -> tuple[Node, ...]:
        items = enumerate(value if isinstance(value, tuple | list) else ())
        get = operator.getitem
        return tuple(self.add("call_function", get, (node, i), {}, item) for i, item in items)

    def add(self, kind: str, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        node = self._graph.create_node(kind, target, args, kwargs)
        node.meta["example_value"] = value
        self._holders[id(value)] = node, value
        self._made.append(node)
        return node


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), passes.is_any_autocast_enabled()
