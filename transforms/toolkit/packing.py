"""Put the CPU's packed ops in place of float32 convolutions and linear layers, for ``Freeze``."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchquilt.regions.program import Program
from torchquilt.runners.cpu import packed
from torchquilt.runners.cpu.packed_trials import packing_pays
from torchquilt.transforms.toolkit.derive import derive
from torchquilt.transforms.toolkit.find import find_nodes
from torchquilt.transforms.toolkit.layers import find_plain, is_fixed
from torchquilt.transforms.toolkit.propagate import value_of
from torchquilt.transforms.toolkit.purity import is_pure
from torchquilt.transforms.toolkit.spelling import arguments_of

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
#: With fewer channels, Winograd's transforms cost more than they save.
_WINOGRAD_CHANNELS = 32
#: A product of fewer rows takes the time of reading its weights, however they lie.
_ROWS = 17


class _Chain(NamedTuple):
    """A convolution, and then the sum and the ReLU that alone read its result."""

    nodes: list[Node]
    add: Node | None
    has_relu: bool


def pack_linears(program: Program) -> int:
    """Pack the layers that are given many rows, except a head that is tied to an embedding."""
    layers, count = find_plain(program, "linear"), 0
    lookups = find_nodes(program, "embedding")
    tied = {each for lookup in lookups for each in lookup.all_input_nodes}
    for layer in list(filter(_can_pack, layers)):
        given = arguments_of(layer)
        weight, rows = given["weight"], value_of(layer).shape[:-1]
        is_thin = all(type(size) is int for size in rows) and rows.numel() < _ROWS
        suits = value_of(weight).ndim == 2 and not is_thin and weight not in tied
        if suits and packing_pays("linear"):
            weight = derive(program, packed.pack_rows, weight)
            _replace([layer], _add(layer, packed.LINEAR, given["self"], weight, given["bias"]))
            count += 1
    return count


def pack_convolutions(program: Program) -> int:
    """Pack the ungrouped ones. An image keeps its channels last from one of them to the next."""
    adds, relus = (set(find_plain(program, op, f"{op}_")) for op in ("add", "relu"))
    writers = {node for node in program.graph_module.graph.nodes if not is_pure(node)}
    turned: set[Node] = set()
    restored: dict[Node, Node] = {}
    for layer in list(filter(_can_pack, find_plain(program, "conv2d"))):
        given = arguments_of(layer)
        if given["groups"] != 1 or value_of(layer).ndim != 4 or not (steps := _steps(given)):
            continue
        if not packing_pays("conv2d"):
            break
        chain = _chain(layer, adds, relus)
        last = chain.nodes[-1]
        # Each is read where the model read it, since it may be written to afterwards.
        image, residual = _turn(layer, given["self"], _TO_LAST), None
        if chain.add is not None:
            [other] = (each for each in chain.add.all_input_nodes if each not in chain.nodes)
            residual = _turn(chain.add, other, _TO_LAST)
        turned.update(filter(None, [image, residual]))
        _, channels, *window = value_of(given["weight"]).shape
        winograd = window == [3, 3] and max(*steps[:2], *steps[4:]) == 1
        winograd &= channels >= _WINOGRAD_CHANNELS and channels % packed.FILTERS == 0
        weight = derive(program, functools.partial(packed.pack, winograd=winograd), given["weight"])
        arguments = image, weight, given["bias"], residual, steps, chain.has_relu, winograd
        new = _add(last, packed.CONV2D, *arguments, place=layer)
        back = _turn(last, new, _TO_FIRST, _layout(value_of(last)))
        _replace(chain.nodes, back)
        restored[back] = new
    count = len(restored)
    for pool in find_plain(program, "max_pool2d", "avg_pool2d"):
        source: Any = next(iter(pool.args), None)
        result = value_of(pool)
        if source in restored and isinstance(result, torch.Tensor) and _layout(result):
            turned.add(image := _turn(pool, source, _TO_LAST))
            pooled = _add(
                pool, pool.target, _add(pool, "permute", image, *_TO_FIRST), *pool.args[1:]
            )
            pooled.kwargs = pool.kwargs
            new = _turn(pool, pooled, _TO_LAST)
            restored[back := _turn(pool, new, _TO_FIRST, _layout(result))] = new
            _replace([pool], back)
    _skip_round_trips(program, turned, restored, writers)
    return count


def _can_pack(layer: Node) -> bool:
    given, result = arguments_of(layer), value_of(layer)
    held = [given.get("weight"), *filter(None, [given.get("bias")])]
    if not all(map(is_fixed, held)) or given.get("out") is not None or result.requires_grad:
        return False
    weight, *bias = map(value_of, held)
    values = [weight, *bias, value_of(given["self"]), result]
    return (
        all(type(each) is type(weight) and each.layout is torch.strided for each in values)
        and all(each.is_cpu and each.dtype is torch.float32 for each in values)
        and all(each.shape == weight.shape[:1] for each in bias)
        and weight.numel() > 0
        and len(weight) % packed.FILTERS == 0
        and _layout(result) is not None
    )


def _layout(value: torch.Tensor) -> torch.memory_format | None:
    layouts = torch.contiguous_format, torch.channels_last
    return next((each for each in layouts if value.is_contiguous(memory_format=each)), None)


def _steps(given: dict[str, Any]) -> list[int] | None:
    """The stride, the padding and the dilation, each for y and x, if they are fixed numbers."""

    def pair(value: Any) -> list[Any]:
        values = list(value) if isinstance(value, tuple | list) else [value]
        return [values[0], values[-1]]

    stride, padding, dilation = (pair(given[key]) for key in ("stride", "padding", "dilation"))
    if padding[0] == "valid":
        padding = [0, 0]
    elif padding[0] == "same" and all(type(each) is int for each in dilation):
        window = value_of(given["weight"]).shape[2:]
        reach = [step * (taps - 1) for step, taps in zip(dilation, window, strict=True)]
        padding = [None if each % 2 else each // 2 for each in reach]
    steps = [*stride, *padding, *dilation]
    return steps if all(type(each) is int for each in steps) else None


def _chain(layer: Node, adds: set[Node], relus: set[Node]) -> _Chain:
    def only_reader(node: Node, among: set[Node]) -> Node | None:
        user = next(iter(node.users), None)
        if len(node.users) != 1 or user is None or user not in among:
            return None
        is_plain = _is_alike(value_of(user), value_of(layer)) and _layout(value_of(user))
        return user if is_plain and arguments_of(user).get("out") is None else None

    nodes = [layer]
    if add := only_reader(layer, adds):
        given, operands = arguments_of(add), list(map(value_of, add.all_input_nodes))
        writes_other = not is_pure(add) and given.get("self") is not layer
        is_sum = len(operands) == 2 and all(_is_alike(each, value_of(layer)) for each in operands)
        add = add if is_sum and given.get("alpha") == 1 and not writes_other else None
    nodes += filter(None, [add])
    relu = only_reader(nodes[-1], relus)
    return _Chain([*nodes, *filter(None, [relu])], add, relu is not None)


def _is_alike(value: Any, image: torch.Tensor) -> bool:
    """Sizes are compared as text, so that no guard is put on a dynamic one."""
    if type(value) is not type(image) or value.requires_grad or value.layout is not image.layout:
        return False
    kinds = [(each.dtype, each.device, str(each.shape)) for each in (value, image)]
    return kinds[0] == kinds[1]


def _skip_round_trips(
    program: Program, turned: set[Node], restored: dict[Node, Node], writers: set[Node]
) -> None:
    """Where nothing was written since an image had its channels last, take that one."""
    graph, known = program.graph_module.graph, dict[Node, Node]()
    for node in list(graph.nodes):
        if node in restored:
            known[node] = restored[node]
        elif node in turned:
            view, image = _sources(node)
            if known.setdefault(image, node) is not node:
                node.replace_all_uses_with(known[image])
                graph.erase_node(node)
                graph.erase_node(view)
        elif node in writers:
            known.clear()
    for node in (node for node in restored if not node.users):
        view, _ = _sources(node)
        graph.erase_node(node)
        graph.erase_node(view)


def _sources(turn: Node) -> Iterator[Node]:
    """The permuted view that ``_turn`` copied, and the image that it is of."""
    yield (view := turn.all_input_nodes[0])
    yield view.all_input_nodes[0]


def _turn(before: Node, image: Node, order: tuple[int, ...], layout: Any = None) -> Node:
    view = _add(before, "permute", image, *order)
    return _add(before, "clone", view, memory_format=layout or torch.contiguous_format)


def _add(before: Node, target: Any, *args: Any, place: Node | None = None, **kwargs: Any) -> Node:
    """A new call, with the line and the modules of ``place`` or else of ``before``."""
    with before.graph.inserting_before(before):
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = before.graph.create_node(kind, target, args, kwargs)
    meta = (place or before).meta
    node.meta.update({key: meta[key] for key in ("nn_module_stack", "stack_trace") if key in meta})
    return node


def _replace(nodes: list[Node], new: Node) -> None:
    new.meta["example_value"] = value_of(nodes[-1])
    nodes[-1].replace_all_uses_with(new)
    for node in reversed(nodes):
        node.graph.erase_node(node)
