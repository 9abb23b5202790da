"""Why a node cannot be captured."""

import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import capture as private
from torchquilt._compat import core
from torchquilt.regions.effects import is_op, is_random, memory_of, viewed_by, written_by
from torchquilt.regions.symbols import SYMBOLIC, depends_on_data

DATA_DEPENDENT = "it uses a size or number that is known only once the graph runs"

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem", "fsdp")
#: Higher-order ops that only launch kernels. The others branch, loop or have effects.
_LAUNCHERS = ("flex_attention", "triton_kernel_wrapper")
#: Ops whose CUDA kernels read a status or a size back to the host, by name without "linalg_".
_SYNCHRONISING = frozenset(
    {
        *("check_errors", "cholesky", "cholesky_ex", "cholesky_inverse", "cholesky_solve", "det"),
        *("eig", "eigh", "eigvals", "eigvalsh", "geqrf", "householder_product", "inv", "inv_ex"),
        *("inverse", "ldl_factor_ex", "ldl_solve", "lstsq", "lu", "lu_factor_ex", "lu_solve"),
        *("matrix_exp", "matrix_rank", "ormqr", "pinv", "qr", "slogdet", "solve", "solve_ex"),
        *("svd", "ctc_loss", "ctc_loss_backward", "histc", "embedding_bag_backward", "isin"),
        "mode",  # torch's sync debug mode does not see its wait
    }
)
_REBINDING = ("set_", "resize_", "resize_as_", "resize_storage_bytes_")
_PLAIN_VALUES = (torch.Tensor, bool, int, float, complex, type(None), *SYMBOLIC)


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The traced tensors that ``node`` holds."""
    return [value for value in _values(node) if isinstance(value, torch.Tensor)]


def _values(node: Node) -> list[Any]:
    value = node.meta.get("val")
    return list(value) if isinstance(value, tuple | list) else [value]


def launches(node: Node) -> bool:
    """Whether ``node`` does work on a device, as a view or arithmetic on sizes does not."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if written_by(node):
        return True
    return viewed_by(node) is None and bool(tensors_of(node))


def why_not(node: Node) -> str | None:
    """The reason why no capture may hold ``node``, wherever it stands; None if one may."""
    if node.op != "call_function":
        return None
    target: Any = node.target
    if isinstance(target, core.HigherOrderOperator):
        if target.name().startswith("auto_functionalized"):
            target = node.args[0]
        elif not target.name().startswith(_LAUNCHERS):
            if "rng_state" in target.name():
                return "checkpointing saves and restores the random state around it"
            return f"{target.name()} is control flow, or has an effect on the host"
    if is_op(target) and (reason := _why_not_op(target, node)):
        return f"{target.overloadpacket.__name__} {reason}"
    if depends_on_data(node):
        return DATA_DEPENDENT
    read = [arg for arg in node.all_input_nodes if arg.op != "get_attr"]
    for value in (value for each in (node, *read) for value in _values(each)):
        if not isinstance(value, _PLAIN_VALUES):
            return f"it works on a {type(value).__name__}, which is no tensor or number"
        if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
            return f"it works on a tensor with the layout {value.layout}"
    if is_op(node.target) and private.is_cudagraph_unsafe(node):
        return f"{target.overloadpacket.__name__} is not safe in a CUDA graph, torch says"
    return None


def _why_not_op(op: Any, node: Node) -> str | None:
    name = op.overloadpacket.__name__
    if op.namespace.removesuffix("_autograd") in _COLLECTIVES:
        return "is a collective, and those stay outside captures"
    if torch.Tag.data_dependent_output in op.tags:
        return "reads a value back to the host, as .item() does"
    if torch.Tag.dynamic_output_shape in op.tags and not _has_known_shape(name, node):
        return "has a result whose shape depends on the data"
    if op.name() == "torchquilt::dropout_masks":
        return "draws at the unpadded size, which changes from call to call"
    if torch.Tag.cudagraph_unsafe in op.tags:
        return "is tagged cudagraph_unsafe"
    if op.namespace == "aten" and name.lstrip("_").removeprefix("linalg_") in _SYNCHRONISING:
        return "waits for the device"
    if name in _REBINDING:
        return "gives a tensor other memory"
    if name == "_print" or op.namespace in ("profiler", "debugprims", "streams"):
        return "has an effect on the host"
    if node.kwargs.get("generator") is not None:
        return "draws from a generator of its own"
    if node.kwargs.get("pin_memory"):
        return "pins host memory"
    return None


def _has_known_shape(name: str, node: Node) -> bool:
    if name == "repeat_interleave":
        return node.kwargs.get("output_size") is not None
    indices = [tensor for index in node.all_input_nodes[1:] for tensor in tensors_of(index)]
    masked = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    return name == "index" and not masked and not depends_on_data(node)


def devices_of(node: Node) -> set[torch.device]:
    """The devices that ``node`` works on."""
    if node.op != "call_function":
        return set()
    made = [tensor for each in written_by(node) or [node] for tensor in tensors_of(each)]
    if node.target is operator.getitem or not made:
        return {tensor.device for tensor in made}
    read = [tensor for each in node.all_input_nodes for tensor in tensors_of(each)]
    if _takes_host_numbers(node.target):
        read = _without_host_numbers(read)
    # Of an op's several results, a 0-d one may be a seed that it keeps on the host.
    return {tensor.device for tensor in (*read, *(_without_host_numbers(made) or made))}


def _without_host_numbers(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu]


def _takes_host_numbers(target: Any) -> bool:
    """Whether a 0-d CPU tensor is a kernel's argument. Other ops may copy it to the device."""
    if not is_op(target):
        return False
    name = target.overloadpacket.__name__
    if torch.Tag.pointwise in target.tags:
        return name not in ("where", "copy", "copy_")
    return name.startswith(("_foreach", "_fused", "fill", "masked_fill")) or "attention" in name


class Verdicts:
    """The reasons for one graph's nodes, with what depends on the rest of the graph."""

    def __init__(
        self, nodes: Iterable[Node], veto: Callable[[Node], str | None], drivers: Container[str]
    ) -> None:
        #: The nodes that run plain.
        self.reasons: dict[Node, str] = {}
        #: The device of each other node that has one.
        self.devices: dict[Node, torch.device] = {}
        found = {node: devices_of(node) for node in nodes if node.op == "call_function"}
        accelerated = any(device.type != "cpu" for each in found.values() for device in each)
        self._constants: set[Node] = set()
        for node, devices in found.items():
            if accelerated and devices == {torch.device("cpu")} and self._is_constant(node):
                self._constants.add(node)
                devices = set()
            reasons = self._in_context(node, devices, accelerated, drivers)
            if reason := veto(node) or next(reasons, None):
                self.reasons[node] = self._cause(node) if reason == DATA_DEPENDENT else reason
            elif devices:
                [self.devices[node]] = devices

    def _is_constant(self, node: Node) -> bool:
        """Whether ``node`` is host arithmetic that may run once, while the capture is made."""
        if node.target is operator.getitem:
            return node.all_input_nodes[0] not in self.reasons
        fixed = all(a.op == "get_attr" or a in self._constants for a in node.all_input_nodes)
        scalar = all(tensor.dim() == 0 for tensor in tensors_of(node))
        target: Any = node.target
        pure = is_op(target) and target.namespace in ("aten", "prims") and not is_random(node)
        return fixed and scalar and pure

    def _in_context(
        self, node: Node, devices: set[torch.device], accelerated: bool, drivers: Container[str]
    ) -> Iterator[str]:
        # An op that records no value, as those for checkpointing do not, may return a tuple.
        if node.target is operator.getitem and node.all_input_nodes[0] in self.reasons:
            yield self.reasons[node.all_input_nodes[0]]
        if len(devices) > 1:
            yield f"it moves data between {' and '.join(sorted(map(str, devices)))}"
        for device in devices:
            if device.type not in drivers:
                yield f"no driver captures on {device.type}"
            if accelerated and device.type == "cpu":
                yield "it runs on the cpu, while the rest of the graph does not"
        if is_op(node.target) and str(node.target).startswith("aten.as_strided"):
            base = memory_of(node.all_input_nodes[0])
            if base.op == "placeholder" or base in self.reasons:
                yield "as_strided may read an input's storage outside the input itself"

    def _cause(self, node: Node) -> str:
        """The reason of the op that brought the unknown value, so that the two stay together."""
        causes = (arg for arg in node.all_input_nodes if depends_on_data(arg))
        return next((self.reasons[arg] for arg in causes if arg in self.reasons), DATA_DEPENDENT)
