"""Check a graph after a pass, and bring its metadata up to date."""

import difflib
from typing import Any

import torch
from torch.fx import Node

from torchquilt._compat import core
from torchquilt.regions.program import Program

_INHERITED = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack")


class InvalidGraph(Exception):
    """What is wrong with a graph, and at which node."""

    def __init__(self, problem: str, node: Node | None = None) -> None:
        super().__init__(problem)
        self.node = node


class Snapshot:
    """A graph as it was before a pass, cheap enough to take before every one."""

    def __init__(self, program: Program) -> None:
        self.calls = _calls(program)
        self.results = [_kind(result, _value_key(program)) for result in program.results]
        self.inputs = len(program.placeholders)

    def diff(self, program: Program) -> str:
        """The change since, as a unified diff."""
        before, after = _lines(self.calls), _lines(_calls(program))
        return "\n".join(difflib.unified_diff(before, after, "before", "after", n=1, lineterm=""))


def verify(program: Program, before: Snapshot) -> bool:
    """Raise ``InvalidGraph`` if the pass broke ``program``. Return whether it edited the graph."""
    defined: set[Node] = set()
    edited: list[Node] = []
    for node in program.graph_module.graph.nodes:
        if not defined.issuperset(node.all_input_nodes):
            missing = next(arg for arg in node.all_input_nodes if arg not in defined)
            raise InvalidGraph(f"'{missing.name}' is used before it is defined", node)
        defined.add(node)
        was = before.calls.get(node)
        if (
            was is None
            or was[0] is not node.target
            or was[1] is not node.args
            or was[2] is not node.kwargs
        ):
            edited.append(node)
    if not edited and len(defined) == len(before.calls):
        return False
    if len(program.placeholders) != before.inputs:
        raise InvalidGraph(f"it takes {len(program.placeholders)} inputs, not {before.inputs}")
    if not program.graph_module.graph.find_nodes(op="output"):
        raise InvalidGraph("it has no output node")
    _inherit_places(edited)
    _propagate(program)
    _check_results(program, before)
    program.graph_module.recompile()
    program.refresh(frozenset(edited))
    return True


def _value_key(program: Program) -> str:
    return "example_value" if program.direction == "traced" else "val"


def _calls(program: Program) -> dict[Node, tuple[Any, Any, Any]]:
    return {
        node: (node.target, node.args, node.kwargs) for node in program.graph_module.graph.nodes
    }


def _lines(calls: dict[Node, tuple[Any, Any, Any]]) -> list[str]:
    return [
        f"{node.name} = {getattr(target, '__name__', target)}"
        f"({', '.join([*map(str, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"
        for node, (target, args, kwargs) in calls.items()
    ]


def _kind(result: Any, key: str) -> str:
    value = result.meta.get(key) if isinstance(result, Node) else result
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)} on {value.device}"
    return type(value).__name__


def _inherit_places(edited: list[Node]) -> None:
    """Give each new node the source line and modules of a neighbour."""
    for node in edited:
        if not any(key in node.meta for key in _INHERITED):
            neighbours = [*reversed(node.all_input_nodes), *node.users]
            donor = next((each for each in neighbours if each.meta.get("stack_trace")), node)
            node.meta.update({key: donor.meta[key] for key in _INHERITED if key in donor.meta})


def _propagate(program: Program) -> None:
    """Run the graph on fake tensors, and record each node's value."""
    key = _value_key(program)
    inputs = [node.meta.get(key) for node in program.placeholders]
    mode = core.detect_fake_mode(inputs) or core.FakeTensorMode()

    class Recording(torch.fx.Interpreter):
        def run_node(self, n: Node) -> Any:
            try:
                n.meta[key] = super().run_node(n)
            except Exception as error:
                raise InvalidGraph(f"'{n.name}' cannot run: {error}", n) from error
            return n.meta[key]

    interpreter = Recording(program.graph_module)
    interpreter.extra_traceback = False
    with mode, core.enable_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
        interpreter.run(*inputs)


def _check_results(program: Program, before: Snapshot) -> None:
    results = program.results
    if len(results) != len(before.results):
        raise InvalidGraph(f"it returns {len(results)} values, not {len(before.results)}")
    for index, (result, was) in enumerate(zip(results, before.results, strict=True)):
        if (now := _kind(result, _value_key(program))) != was:
            node = result if isinstance(result, Node) else None
            raise InvalidGraph(f"output {index} was {was} and is now {now}", node)
