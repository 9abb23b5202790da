"""Finish a graph that a training step has joined, and run it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torchquilt._compat import autograd, optim
from torchquilt.front.lowering.lowering import HOLDS_STEP
from torchquilt.front.steps.gradients import CannotJoin, history
from torchquilt.front.steps.optimizers import Stepper


class Joined:
    """The backwards and the optimizer steps in the graph that Dynamo is making in ``output``."""

    def __init__(self, output: Any) -> None:
        self.output = output
        self.backwards = 0
        #: The nodes of autograd's graph, on fake tensors, that the backwards have run.
        self.spent: set[Any] = set()
        #: The inputs that get a new ``.grad``.
        self.replaced: set[Node] = set()
        #: Each step, and the node that updates each of its cohorts.
        self.steps: list[tuple[Stepper, list[Node]]] = []

    def compiled(
        self, graph_module: GraphModule, inputs: list[Any], compile_graph: Callable[..., Any]
    ) -> Callable[..., Any]:
        """The callable for Dynamo's bytecode. The optimizers' state joins its inputs."""
        if not self.backwards and not self.steps:
            return compile_graph(graph_module, inputs)  # type: ignore[no-any-return]
        graph, followed = graph_module.graph, self.output.side_effects.id_to_variable
        pairs = enumerate(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        stale = [i for i, (n, x) in pairs if n in self.replaced and id(x.grad) not in followed]
        optim.take_graph_from(self.output)
        self._detach_results(graph)
        state = self._add_state(graph)
        optim.name_by_other_sources(graph, self.output)
        graph_module.meta[HOLDS_STEP] = True
        graph_module.recompile()
        compiled = compile_graph(graph_module, [*inputs, *state])
        steppers = [stepper for stepper, _ in self.steps]
        return _stepping(compiled, stale, steppers)

    def _detach_results(self, graph: Graph) -> None:
        """Eager cannot backpropagate through a loss again either."""
        output = graph.output_node()
        spent = {node for node in self.spent if not hasattr(node, "variable")}
        for node in output.all_input_nodes:
            value = node.meta.get("example_value")
            if node.op != "placeholder" and isinstance(value, torch.Tensor) and value.requires_grad:
                if spent.isdisjoint(history([value])):
                    raise CannotJoin("the graph also gives a result that awaits its own backward")
                with graph.inserting_before(output):
                    detached = graph.call_method("detach", (node,))
                detached.meta = node.meta | {"example_value": value.detach()}
                output.replace_input_with(node, detached)

    def _add_state(self, graph: Graph) -> list[torch.Tensor]:
        added: list[torch.Tensor] = []
        first = next(node for node in graph.nodes if node.op != "placeholder")
        for stepper, nodes in self.steps:
            for cohort, node in zip(stepper.cohorts, nodes, strict=True):
                with autograd.TracingContext.get().fake_mode:
                    values = cohort.stand_ins(stepper.optimizer)
                names = ["optimizer_numbers", *cohort.rule.state * len(cohort.weights)]
                with graph.inserting_before(first):
                    given = list(map(optim.new_input, [graph] * len(names), names, values))
                node.args = (*node.args, given)
                added += values
        return added


def _stepping(
    compiled: Callable[..., Any], stale: Sequence[int], steppers: Sequence[Stepper]
) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        # zero_grad() has dropped these. Doing so now lets the new ones take their memory.
        for position in stale:
            inputs[position].grad = None
        results = compiled(*inputs, *(each for one in steppers for each in one.inputs()))
        for stepper in steppers:
            stepper.count_step()
        return results

    return run
