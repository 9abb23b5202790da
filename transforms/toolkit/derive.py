"""Give a pass a node that holds a function of weights."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchquilt.errors import TransformError
from torchquilt.regions.port import NAME, ORIGIN, Origin
from torchquilt.regions.program import Program
from torchquilt.regions.symbols import symbols_of
from torchquilt.transforms.toolkit.derived.derivation import Derivation, Derived, as_it_is_now
from torchquilt.transforms.toolkit.derived.gradients import is_continuous
from torchquilt.transforms.toolkit.derived.store import Store, is_dense
from torchquilt.transforms.toolkit.propagate import faking, value_of

#: The key of the ``Asked`` in a graph module's ``meta``.
ASKED = "quilt_derived"


@dataclass
class Asked:
    """What passes have derived in one graph. Until they are done, each is read as an attribute."""

    #: The positions of the graph's results that needed a gradient beforehand.
    differentiable: list[int]
    by_attribute: dict[str, Derived] = field(default_factory=dict)


def is_weight(node: Any) -> bool:
    """Whether ``tq.derive`` takes ``node``: a dense parameter or buffer, or a derived tensor."""
    if not isinstance(node, Node):
        return False
    if node.op != "placeholder":
        return _derived(node) is not None
    is_held = node.meta.get(ORIGIN) in (Origin.PARAMETER, Origin.BUFFER)
    return is_held and is_dense(value_of(node)) and not symbols_of(value_of(node))


def derive(program: Program, function: Callable[..., Any], *weights: Node) -> Any:
    """A node that holds ``function`` of the tensors of ``weights``; or a node for each of a tuple.

    It is computed once, and again when one of the weights is written to, replaced or moved.
    ``function`` gets the real tensors, changes none of them, and depends on nothing else that
    changes. A gradient goes through it to the weights, or is an error where it cannot.
    """
    _check(program, function, weights)
    module, inputs = program.graph_module, program.placeholders
    if ASKED not in module.meta:
        needs = (getattr(value_of(each), "requires_grad", False) for each in program.results)
        module.meta[ASKED] = Asked([i for i, needed in enumerate(needs) if needed])
    called = getattr(getattr(function, "func", function), "__name__", "")
    names = ", ".join(node.meta.get(NAME, node.name) for node in weights)
    derivation = Derivation(
        as_it_is_now(function),
        tuple(_derived(node) or inputs.index(node) for node in weights),
        f"{called if called.isidentifier() else 'derived'}({names})",
        program.history[-1].transform if program.history else "A pass",
    )
    examples = program.examples or list(map(value_of, inputs))
    kept = Store.of(program.scope).current(derivation, examples)
    trains = any(value_of(inputs[position]).requires_grad for position in derivation.positions)
    nodes = []
    for item, value in enumerate(kept.values):
        value = value.detach().requires_grad_(trains and is_continuous(value))
        nodes.append(node := _add(module, inputs[-1], Derived(derivation, item), value))
        node.meta[NAME] = derivation.name + f"[{item}]" * kept.is_tuple
        with faking(weights):
            node.meta["example_value"] = stand_in(value)
    return tuple(nodes) if kept.is_tuple else nodes[0]


def carry_over(copy: GraphModule, original: GraphModule) -> None:
    """What a pass derived in its own copy of the module must not become a constant."""
    if asked := copy.meta.get(ASKED):
        original.meta.setdefault(ASKED, asked).by_attribute.update(asked.by_attribute)


def stand_in(value: torch.Tensor) -> torch.Tensor:
    """A tensor like ``value``, with fixed sizes. Call it under a fake mode."""
    made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return made.requires_grad_(value.requires_grad)


def _derived(node: Node) -> Derived | None:
    module = node.graph.owning_module
    asked = module.meta.get(ASKED) if module is not None and node.op == "get_attr" else None
    return asked.by_attribute.get(node.target) if asked else None


def _add(module: GraphModule, last_input: Node, derived: Derived, value: torch.Tensor) -> Node:
    by_attribute = module.meta[ASKED].by_attribute
    names = (f"derived_{number}" for number in itertools.count(len(by_attribute)))
    name = next(each for each in names if not hasattr(module, each))
    by_attribute[name] = derived
    module.register_buffer(name, value)
    with module.graph.inserting_after(last_input):
        return module.graph.get_attr(name)


def _check(program: Program, function: Any, weights: tuple[Any, ...]) -> None:
    if not isinstance(program, Program) or not callable(function) or not weights:
        raise TransformError("tq.derive takes the program, a function, and the nodes of weights.")
    if program.direction != "traced":
        raise TransformError("tq.derive works before autograd. Give the pass the stage REWRITE.")
    for node in weights:
        if not is_weight(node) or node.graph is not program.graph_module.graph:
            is_node = isinstance(node, Node)
            told = repr(node.meta.get(NAME, node.name)) if is_node else f"a {type(node).__name__}"
            raise TransformError(
                "tq.derive takes the graph's nodes for dense parameters and buffers, or nodes "
                f"that it made, and got {told}. tq.is_weight(node) tells beforehand."
            )
