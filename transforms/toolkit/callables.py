"""Replace or wrap what runs a region."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from torchquilt._compat.fields import function_of
from torchquilt.errors import TransformError
from torchquilt.regions.port import Port
from torchquilt.regions.program import Program
from torchquilt.regions.region import Region, RegionCallable
from torchquilt.regions.tidy import PLACE
from torchquilt.transforms.toolkit.inline import NeedsRealTensors, NoMemoryReads, laid_out
from torchquilt.transforms.toolkit.kernel import call_outside
from torchquilt.transforms.toolkit.propagate import faking, kind_text, value_of
from torchquilt.transforms.toolkit.regroup import region_in

#: Takes a region and its callable, and returns the callable to use in its place.
Wrapper = Callable[[Region, RegionCallable], RegionCallable]


def replace_callable(region: Region, function: Callable[..., Any], compiler: str = "") -> None:
    """Run ``region`` by ``function``, and keep other compilers off it.

    ``function`` takes a value per input port, or only the tensors if it has no room for the
    sizes that dynamic shapes add. It returns a value per output port, bare if there is only one.
    Each call's results are checked against the ports, and given their strides.
    """
    region.compiler = compiler or getattr(function, "__name__", type(function).__name__)
    region.callable = _Checked(function, region, _taken(function, region))


def wrap_steps(program: Program, wrapper: Wrapper) -> None:
    """Put ``wrapper(region, inner)`` in place of each callable that really runs.

    Before the runner those are the regions' own. After it they are its captures, which may each
    span several regions.
    """
    for step in program.steps:
        step.callable = wrapper(step, step.callable)


def replace_region(program: Program, region: Region | str, function: Callable[..., Any]) -> Region:
    """Replace the nodes of ``region`` with a call of ``function``, and return the new region.

    ``function`` takes and returns what a callable of the region does. It may be torch code, call
    custom ops with attributes and sizes, or read the tensors' memory. Unlike a callable, the
    call is part of the graph, so it is fingerprinted, shared and saved with it.
    """
    region = region_in(program, region)
    if written := [port.name for port in region.inputs if port.mutated]:
        raise TransformError(
            f"{region.name} writes to {written[0]}, and a call in the graph cannot. "
            "Use tq.replace_callable."
        )
    inputs = [port.node for port in region.inputs if port.node is not None]
    outputs = [port.node for port in region.outputs if port.node is not None]
    taken = _taken(function, region)

    def as_kernel(*args: Any) -> Any:
        like = region.graph_module.forward(*args)
        return call_outside(function, [args[i] for i in taken], like)

    try:
        traced = _traced(lambda *args: function(*(args[i] for i in taken)), inputs, outputs)
    except NeedsRealTensors:
        traced = _traced(as_kernel, inputs, outputs)
    graph, place = program.graph_module.graph, region.nodes[-1].meta
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(region.nodes[0]):
        results: Any = graph.graph_copy(traced.graph, copies)
    made = [node for old, node in copies.items() if old.op != "placeholder"]
    for node in made:
        node.meta.update({key: place[key] for key in PLACE if key in place})
        if node.op == "get_attr":
            constant = getattr(traced, str(node.target))
            node.target = f"_replaced_{node.name}"
            setattr(program.graph_module, node.target, constant)
    for old, new in zip(outputs, results, strict=True):
        old.replace_all_uses_with(new, lambda user: user not in region.nodes)
    for node in reversed(region.nodes):
        graph.erase_node(node)
    program.refresh(stands_for=dict.fromkeys(made, region.nodes[0]))
    return next((each for each in program.regions.values() if set(made) & set(each.nodes)), region)


def _taken(function: Callable[..., Any], region: Region) -> list[int]:
    """The positions of the inputs that ``function`` takes."""
    try:
        inspect.signature(function_of(function)).bind(*region.inputs)
    except TypeError:
        return [i for i, port in enumerate(region.inputs) if port.is_tensor]
    except ValueError:  # a built-in does not say
        pass
    return list(range(len(region.inputs)))


def _traced(
    call: Callable[..., Any], inputs: Sequence[Node], outputs: Sequence[Node]
) -> torch.fx.GraphModule:
    expected = list(map(value_of, outputs))

    def run(*args: Any) -> list[Any]:
        with NoMemoryReads():
            results = _as_list(call(*args))
        if kind_text(results) != kind_text(expected):
            raise TransformError(
                f"the replacement returns {kind_text(results)}, not {kind_text(expected)}."
            )
        return [_strided_as(*pair) for pair in zip(results, expected, strict=True)]

    with faking([*inputs, *outputs]), torch.no_grad():
        traced: torch.fx.GraphModule = make_fx(torch.func.functionalize(run))(*map(_own, inputs))
    traced.graph.eliminate_dead_code()
    return traced


def _own(node: Node) -> Any:
    value = value_of(node)
    return value.detach() if isinstance(value, torch.Tensor) else value


def _strided_as(value: Any, like: Any) -> Any:
    if not isinstance(value, torch.Tensor) or str(value.stride()) == str(like.stride()):
        return value
    return laid_out(value, like.dim_order())


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


class _Checked:
    def __init__(self, function: Callable[..., Any], region: Region, taken: list[int]) -> None:
        self.function, self._region, self._taken = function, region, taken
        self._orders = [
            value.dim_order() if isinstance(value := value_of(port.node), torch.Tensor) else ()
            for port in region.outputs
        ]

    def __call__(self, *args: Any) -> list[Any]:
        ports = self._region.outputs
        returned = self.function(*(args[i] for i in self._taken))
        results = [] if returned is None and not ports else _as_list(returned)
        if len(results) != len(ports):
            raise self._error(f"{len(results)} values, not {len(ports)}")
        return list(map(self._conformed, results, ports, self._orders))

    def _conformed(self, value: Any, port: Port, order: Sequence[int]) -> Any:
        if not port.is_tensor:
            return value
        if not (
            isinstance(value, torch.Tensor)
            and (value.dtype, value.dim()) == (port.dtype, len(port.shape))
            and all(
                isinstance(a, str) or a == b for a, b in zip(port.shape, value.shape, strict=True)
            )
        ):
            expected = f"{port.dtype}{list(port.shape)}"
            raise self._error(f"{kind_text(value)} for '{port.name}', whose shape is {expected}")
        if value.stride() == port.strides:
            return value
        # Code that was compiled for the next region assumes the traced strides.
        strides: Any = port.strides
        if not all(isinstance(stride, int) for stride in strides):
            return laid_out(value, order)
        copy = value.new_empty_strided(value.shape, strides)
        once = tuple(slice(None) if stride else slice(1) for stride in strides)
        copy[once].copy_(value[once])
        return copy

    def _error(self, returned: str) -> TransformError:
        region = self._region
        source = f" ({region.source[-1]})" if region.source else ""
        return TransformError(
            f"The callable that {region.compiler} gave {region.name}{source} returned {returned}."
        )
