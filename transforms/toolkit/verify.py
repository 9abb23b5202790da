"""Check a graph after a pass, and bring its metadata and regions up to date."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core
from torchquilt._compat.fields import (
    call_of,
    dynamo_source_of,
    inputs_of,
    set_dynamo_source,
    set_graph,
)
from torchquilt.regions.port import users_names
from torchquilt.regions.program import Program
from torchquilt.regions.tidy import PLACE
from torchquilt.transforms.toolkit.derive import carry_over, is_weight
from torchquilt.transforms.toolkit.propagate import InvalidGraph, kind_text, propagate, value_of

__all__ = ["InvalidGraph", "Snapshot", "adopt", "check_reachable", "verify"]

#: A node's target, args and kwargs. Every edit through ``torch.fx`` replaces one of the three.
Call = tuple[Any, Any, Any]
_VARIABLE = re.compile(r"(?<![\w.])\w+(?![\w(=])")


class Snapshot:
    """A graph as it was before a pass, cheap enough to take before every one."""

    def __init__(self, program: Program) -> None:
        self.module, self.graph = program.graph_module, program.graph_module.graph
        self.nodes: list[Node] = list(self.graph.nodes)
        self.calls: list[Call] = list(map(call_of, self.nodes))
        self.placeholders = program.placeholders
        self.results = list(map(value_of, program.results))
        self.is_tuple = isinstance(self.graph.output_node().args[0], tuple | list)
        self.compiled = {region for region in program.regions.values() if region.compiler}
        self.joined = [(part, part.callable) for step in program.steps for part in step.parts]

    def diff(self, program: Program) -> str:
        """The change since, as a unified diff in the model's names."""
        before = list(map(_line, self.nodes, self.calls))
        after = graph_lines(program.graph_module.graph.nodes)
        diff = "\n".join(difflib.unified_diff(before, after, "before", "after", n=1, lineterm=""))
        names = users_names(self.placeholders)
        return _VARIABLE.sub(lambda found: names.get(found[0], found[0]), diff)


def graph_lines(nodes: Iterable[Node]) -> list[str]:
    """A line of text for each node."""
    return [_line(node, call_of(node)) for node in nodes]


def adopt(program: Program, result: Program, before: Snapshot) -> None:
    """Move a new graph that a pass made into the program and module that the pass was given.

    Nodes are told by name, and inputs by position, so that cuts and metadata survive.
    """
    module, graph = result.graph_module, result.graph_module.graph
    program.graph_module = before.module
    if module is not before.module:
        carry_over(module, before.module)
        for node in graph.nodes:
            if node.op in ("get_attr", "call_module"):
                top = node.target.partition(".")[0]
                if hasattr(module, top):
                    setattr(before.module, top, getattr(module, top))
    if graph is not before.graph:
        inputs = graph.find_nodes(op="placeholder")
        was = {node.name: node for node in before.nodes}
        pairs = dict(zip(inputs, before.placeholders, strict=False))
        for node in graph.nodes:
            if old := pairs.get(node):
                node.meta = {**node.meta, **old.meta}
                if source := dynamo_source_of(old):
                    set_dynamo_source(node, source)
            elif (old := was.get(node.name)) and old.target == node.target:
                node.meta = {**node.meta, **old.meta}
        before.placeholders = (
            inputs if len(inputs) == len(before.placeholders) else [*pairs.values()]
        )
        graph.owning_module = before.module
        set_graph(before.module, graph)  # not to be compiled before it is checked
    if result is not program and any("callable" in vars(each) for each in result.steps):
        program._regions, program.steps = result._regions, result.steps
        before.nodes = list(graph.nodes)
        before.calls = list(map(call_of, before.nodes))


def verify(program: Program, before: Snapshot) -> bool:
    """Raise ``InvalidGraph`` if the pass broke ``program``. Return whether it edited the graph."""
    nodes: list[Node] = list(program.graph_module.graph.nodes)
    _check_callables(program)
    was = dict(zip(before.nodes, before.calls, strict=True))
    edited = [
        node
        for node, now in zip(nodes, map(call_of, nodes), strict=True)
        if (call := was.get(node)) is None
        or call[1] is not now[1]
        or call[2] is not now[2]
        or call[0] is not now[0]
    ]
    if not edited and nodes == before.nodes:
        return False
    _check_structure(program, nodes, before)
    if not edited and _in_regions(program, nodes):
        return False
    new = [node for node in edited if node not in was]
    _check_attributes(program, new)
    stands_for = _stand_ins(new, before, set(nodes))
    _inherit_places(new, stands_for)
    changed = propagate(
        program.graph_module,
        _really_edited(edited, before),
        traced=program.direction == "traced",
    )
    _check_results(program, before)
    program.graph_module.recompile()
    # A region that this very pass took was made for the graph as the pass left it.
    taken = {r for r in program.regions.values() if r.compiler} - before.compiled
    stale = {*edited, *changed}.difference(*(region.nodes for region in taken))
    program.refresh(frozenset(stale), stands_for)
    for region in sorted(before.compiled - set(program.regions.values()), key=lambda r: r.name):
        if program.history:
            note = f"edited {region.name}, which lost what {region.compiler} had compiled for it"
            program.history[-1].notes.append(note)
    return True


def _really_edited(edited: Sequence[Node], before: Snapshot) -> set[Node]:
    """Leave out the nodes of a copied graph that are as they were, and have their values."""
    if edited and edited[0].graph is before.graph:
        return set(edited)
    lines = set(map(_line, before.nodes, before.calls))
    targets = {node.name: call[0] for node, call in zip(before.nodes, before.calls, strict=True)}
    return {
        node
        for node in edited
        if _line(node, call_of(node)) not in lines or targets[node.name] != node.target
    }


def _line(node: Node, call: Call) -> str:
    target, args, kwargs = call
    if node.op == "placeholder":
        return f"{node.name} = input"
    if node.op == "output":
        return f"return {args[0] if args else None}"
    given = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    if node.op == "call_method" and given:
        return f"{node.name} = {given[0]}.{target}({', '.join(given[1:])})"
    return f"{node.name} = {getattr(target, '__name__', target)}({', '.join(given)})"


def _in_regions(program: Program, nodes: Sequence[Node]) -> bool:
    body = [node for node in nodes if node.op not in ("placeholder", "output")]
    held = [node for region in program.regions.values() for node in region.nodes]
    return program.direction != "traced" and body == held


def _check_callables(program: Program) -> None:
    for region in program.regions.values():
        if not callable(given := vars(region).get("callable", print)):
            raise InvalidGraph(f"the callable of {region.name} is {given!r}", region.nodes[0])


def check_reachable(program: Program, before: Snapshot) -> None:
    """Refuse a new callable for a region that only runs as a part of something else."""
    joined = {part for step in program.steps for part in step.parts} - set(program.steps)
    for region, was in before.joined:
        if region.callable is not was and region in joined:
            raise InvalidGraph(
                f"it replaced the callable of {region.name}, which is inside a wrapped capture "
                "and would never be called. List the pass earlier, or use tq.wrap_steps",
                region.nodes[0],
            )


def _check_structure(program: Program, nodes: Sequence[Node], before: Snapshot) -> None:
    defined: set[Node] = set()
    for node in nodes:
        if not defined.issuperset(inputs_of(node)):
            missing = next(arg for arg in node.all_input_nodes if arg not in defined)
            how = "before it is defined" if missing in nodes else "but is not in the graph"
            at = node if node.meta.get("stack_trace") else missing
            raise InvalidGraph(f"'{missing.name}' is used {how}, by '{node.name}'", at)
        defined.add(node)
    outputs = program.graph_module.graph.find_nodes(op="output")
    if len(outputs) != 1:
        raise InvalidGraph(f"it has {len(outputs) or 'no'} output nodes")
    if nodes[-1] is not outputs[0]:
        raise InvalidGraph(
            f"'{nodes[-1].name}' stands after the output. Make new nodes inside "
            "`with graph.inserting_before(node)`",
            nodes[-1],
        )
    inputs = program.placeholders
    if len(inputs) != len(before.placeholders):
        raise InvalidGraph(f"it takes {len(inputs)} inputs, not {len(before.placeholders)}")
    if inputs != before.placeholders:
        raise InvalidGraph("its inputs were replaced or put in another order")


def _check_attributes(program: Program, new: Sequence[Node]) -> None:
    modes = {getattr(value_of(node), "fake_mode", None) for node in program.placeholders}
    for node in new:
        if node.op == "get_attr" and not is_weight(node):
            held: Any = program.graph_module
            for name in str(node.target).split("."):
                held = getattr(held, name, None)
            if isinstance(held, core.FakeTensor) and held.fake_mode in modes:
                raise InvalidGraph(
                    f"'{node.target}' was computed from traced values, which hold no numbers. "
                    "For a function of weights, use tq.derive in the stage REWRITE",
                    node,
                )


def _stand_ins(new: Sequence[Node], before: Snapshot, present: set[Node]) -> dict[Node, Node]:
    """For each new node that leads to where an erased one was used, that erased node."""
    old_args = {node: call[1:] for node, call in zip(before.nodes, before.calls, strict=True)}
    found: dict[Node, Node] = {}
    for node in reversed(new):
        for user in node.users if node.op != "get_attr" else ():
            # An edit keeps an argument's place, so the two lists pair up.
            had, has = _leaves(old_args.get(user, ())), _leaves((user.args, user.kwargs))
            gone = [a for a, b in zip(had, has, strict=False) if b is node and a not in present]
            if gone or user in found:
                found[node] = gone[0] if gone else found[user]
                break
    return found


def _leaves(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    torch.fx.map_arg(arguments, nodes.append)
    return nodes


def _inherit_places(new: Sequence[Node], stands_for: dict[Node, Node]) -> None:
    """Give each new node the source line and modules of the node it stands for, or a neighbour."""
    for node in [*new, *reversed(new)]:
        if node.meta.get("stack_trace") or node.op in ("placeholder", "output"):
            continue
        near = [stands_for.get(node, node), *reversed(node.all_input_nodes), *node.users]
        donors = (each for each in near if each.op != "placeholder")
        if donor := next((each for each in donors if each.meta.get("stack_trace")), None):
            node.meta.update({key: donor.meta[key] for key in PLACE if key in donor.meta})


def _check_results(program: Program, before: Snapshot) -> None:
    results = program.results
    returned = program.graph_module.graph.output_node().args[0]
    if before.is_tuple and not isinstance(returned, tuple | list):
        raise InvalidGraph("it returns one bare value, not a tuple", _node(returned))
    if len(results) != len(before.results):
        raise InvalidGraph(f"it returns {len(results)} values, not {len(before.results)}")
    for index, (result, was) in enumerate(zip(results, before.results, strict=True)):
        now = value_of(result)
        if now is was or (now is None and isinstance(result, Node)):
            continue
        if kind_text(now) != kind_text(was):
            raise InvalidGraph(
                f"the shape or type of output {index} was {kind_text(was)} and is now "
                f"{kind_text(now)}",
                _node(result),
            )
        is_saved = index >= len(results) - program.saved_outputs
        if is_saved and isinstance(was, torch.Tensor) and _layout(was) != _layout(now):
            raise InvalidGraph(
                f"output {index}, which the backward reads, had strides {was.stride()} and now "
                f"has {now.stride()}",
                _node(result),
            )


def _layout(value: torch.Tensor) -> list[str]:
    pairs = zip(value.shape, value.stride(), strict=True)
    return [str(stride) for size, stride in pairs if str(size) != "1"]


def _node(value: Any) -> Node | None:
    return value if isinstance(value, Node) else None
