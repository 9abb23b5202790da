"""Leave ``.grad`` at None for a weight that feeds only outputs which the loss does not use.

AOTAutograd fills in zeros for an unused output's gradient, so such a weight would get a zero
gradient where eager gives it none, and an optimizer would then decay it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from torchquilt.regions.program import results_of


@dataclass
class UnusedOutputs:
    """Which of a graph's outputs each of its gradients depends on."""

    #: By position among the tensor inputs. Empty until the backward is compiled.
    needs: dict[int, list[int]] = field(default_factory=dict)

    def learn(self, forward: Graph, backward: Graph) -> None:
        """Read the dependencies from the ATen graphs."""
        returned = list(forward.output_node().meta.get("desc") or ())
        reach: dict[Node, frozenset[int]] = {}
        for node in backward.nodes:
            reach[node] = frozenset().union(*map(reach.__getitem__, node.all_input_nodes))
            if node.op == "placeholder" and node.name.startswith("tangents"):
                output = getattr(node.meta.get("desc"), "output", None)
                if output not in returned:
                    return  # a tensor subclass, whose parts are not autograd's outputs
                reach[node] = frozenset([returned.index(output)])
        inputs, gradients = forward.find_nodes(op="placeholder"), results_of(backward)
        if len(inputs) == len(gradients):
            pairs = zip(inputs, gradients, strict=True)
            tensors = [g for node, g in pairs if isinstance(node.meta.get("val"), torch.Tensor)]
            every = frozenset().union(*reach.values())
            self.needs = {
                i: sorted(reach[g])
                for i, g in enumerate(tensors)
                if g and reach[g] and reach[g] < every
            }

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """``compiled``, with its backward corrected."""

        def run(*inputs: Any) -> Any:
            outputs = compiled(*inputs)
            for output in outputs:
                node = getattr(output, "grad_fn", None)
                if type(node).__name__ == "CompiledFunctionBackward" and not _among(output, inputs):
                    node.register_hook(self._correct)  # type: ignore[union-attr]
                    break
            return outputs

        return run

    def _correct(self, gradients: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...] | None:
        unused = {i for i, needs in self.needs.items() if all(given[j] is None for j in needs)}
        return (
            tuple(None if i in unused else g for i, g in enumerate(gradients)) if unused else None
        )


def _among(output: Any, inputs: Sequence[Any]) -> bool:
    return id(output) in map(id, inputs)
