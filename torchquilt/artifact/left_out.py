"""Save what was derived in place of the weights that only ``tq.derive`` reads, and load it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchquilt.artifact.model import named_tensors
from torchquilt.artifact.weights import Tensors, is_plain
from torchquilt.errors import ArtifactError
from torchquilt.front.lowering.lowering import Lowering
from torchquilt.front.tracer import Tracer
from torchquilt.regions.port import NAME
from torchquilt.transforms.toolkit.derived.absent import is_left_out, memory_of
from torchquilt.transforms.toolkit.derived.store import Kept, Store


class LeftOut(NamedTuple):
    """The weights that a file does without, and what it holds in their place."""

    weights: dict[str, Tensor]
    #: By graph, the names of the weights that it follows, by their positions among its inputs.
    inputs: dict[str, dict[int, str]]
    #: By graph, for each derived input. None: it is made again after loading.
    derived: dict[str, list[Kept | None]]

    def data(self, tensors: Tensors) -> dict[str, Any]:
        """As JSON. The derived tensors go into ``tensors``."""

        def entry(kept: Kept | None) -> Any:
            return kept and {"values": list(map(tensors.key, kept.values)), "tuple": kept.is_tuple}

        graphs = {
            name: {"inputs": list(self.inputs[name].items()), "derived": list(map(entry, each))}
            for name, each in self.derived.items()
        }
        return {"graphs": graphs, "instructions": _instructions()}


def choose(tracer: Tracer) -> LeftOut:
    """Every weight that some graph derives from, and that none reads or gives a gradient."""
    held, lowerings = named_tensors(tracer.model), tracer.backend.lowerings
    inputs = {name: _followed(lowering) for name, lowering in lowerings.items()}
    read = {name for lowering in lowerings.values() for name in _read(lowering)}
    followed: set[str] = set()
    for graph, lowering in lowerings.items():
        for derivation in lowering.owned.kinds:
            names = {inputs[graph][position] for position in derivation.positions}
            is_stored = names <= held.keys() and "fwd" not in lowering.unwrapped
            (followed if is_stored else read).update(names)
    needed = {memory_of(held[name]) for name in read & held.keys() if is_plain(held[name])}
    unread = {id(held[name]) for name in followed if memory_of(held[name]) not in needed}
    weights = {name: each for name, each in held.items() if id(each) in unread}
    store, derived = Store.of(tracer.backend.scope), dict[str, list[Kept | None]]()
    for graph, lowering in lowerings.items():
        given = {position: held[name] for position, name in inputs[graph].items() if name in held}
        derived[graph] = [
            store.current(derivation, given)
            if any(inputs[graph][position] in weights for position in derivation.positions)
            else None
            for derivation, _ in lowering.owned.derived
        ]
    return LeftOut(weights, inputs, derived)


def refuse_to_store(model: Any, absent: Collection[str]) -> None:
    """Raise if a weight that is to be stored was left out of the file that ``model`` came from."""
    held = named_tensors(model)
    if names := [name for name in held if is_left_out(held[name]) and name not in absent]:
        raise ArtifactError(
            f"The model was loaded without {names[0]}, so it cannot be saved with it. Pass "
            "derived_only=True."
        )


def foreign(data: Mapping[str, Any]) -> str | None:
    """Why the stored tensors are of no use here: torch packs for the instruction set in use."""
    if data["instructions"] == _instructions():
        return None
    return f"its weights were packed for {data['instructions']}, and torch uses {_instructions()}"


def restore(data: Mapping[str, Any], tensors: Mapping[str, Tensor], tracer: Tracer) -> None:
    """Give a loaded model's graphs the derived tensors that its file holds."""
    held, store = named_tensors(tracer.model), Store.of(tracer.backend.scope)
    for name, lowering in tracer.backend.lowerings.items():
        graph = data["graphs"][name]
        given = {position: held[weight] for position, weight in graph["inputs"] if weight in held}
        for (derivation, _), entry in zip(lowering.owned.derived, graph["derived"], strict=True):
            if entry:
                values = tuple(tensors[key] for key in entry["values"])
                store.adopt(derivation, given, Kept(values, entry["tuple"], is_read=True))
        if lowering.aliasing:
            nodes = enumerate(lowering.traced.placeholders)
            weights = ((position, held.get(node.meta.get(NAME, ""))) for position, node in nodes)
            lowering.aliasing.ignore({i for i, each in weights if is_left_out(each)})


def _followed(lowering: Lowering) -> dict[int, str]:
    nodes = lowering.traced.placeholders
    positions = (position for each in lowering.owned.kinds for position in each.positions)
    return {position: nodes[position].meta.get(NAME, "") for position in positions}


def _read(lowering: Lowering) -> set[str]:
    traced = lowering.traced
    programs = (traced.scope.programs[f"{traced.name}.{each}"] for each in lowering.unwrapped)
    return {
        node.meta.get(NAME, "") for each in programs for node in each.placeholders if node.users
    }


def _instructions() -> str:
    return str(torch.backends.cpu.get_cpu_capability())
