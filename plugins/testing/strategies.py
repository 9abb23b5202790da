"""Hypothesis strategies for random programs, random cuts and random stacks of passes."""

import random
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st

from torchquilt.regions.partition import partition
from torchquilt.regions.program import Program
from torchquilt.transforms.toolkit.pipeline import Pipeline
from torchquilt.transforms.toolkit.transform import Stage, Transform

# Each statement makes a 4 × 4 tensor `{r}` of moderate size from earlier ones, `{a}` and `{b}`.
_STATEMENTS = {
    "arithmetic": (
        "{r} = {a} + {b}",
        "{r} = torch.tanh({a} * {b})",
        "{r} = F.gelu({a})",
        "{r} = F.silu({a}) * {b}.sigmoid()",
        "{r} = ({a} @ {b}).sin()",
        "{r} = {a}.softmax(-1) + {a}.softmax(-1)",
        "{r} = {a} * torch.arange(4).cos() + torch.tensor([1.0, 0.5, 0.0, -1.0])",
        "{r} = F.linear({a}, w).tanh() - F.linear({a}, y).sigmoid()",
    ),
    "views": (
        "{r} = {a}.t()",
        "{r} = {a}.reshape(2, 8).reshape(4, 4)",
        "{r} = {a}.unsqueeze(0)[0]",
        "{r} = {a}[1:2].expand(4, 4) + {b}",
    ),
    "multi_output": (
        "{r} = torch.cat({a}.split(2)[::-1])",
        "{r} = {a}.topk(2).values.repeat(1, 2)",
        "{r} = sum(torch.var_mean({a}, 0)).tanh() + {b}",
        "{r} = F.layer_norm({a} + 3 * torch.eye(4), [4])",
    ),
    "in_place": (
        "{r} = {a}.clone(); s = {r} + 1; {r}[1].mul_(0.5); {r} = {r} - s",
        "{r} = {a} + 1; {r}.t().add_({b})",
    ),
    "random": ("{r} = {a} + torch.rand(4, 4)", "{r} = F.dropout({a}.contiguous(), 0.25)"),
    "uncapturable": (
        "{r} = {a} + ({b}.detach() > 9).sum().item()",
        "{r} = {a} + torch.nonzero(y > 0).sum() / 16",
    ),
}
#: Autograd would refuse these, as they overwrite what it may have saved.
_WRITES = (
    "{r} = {a}.mul_(0.5)",
    "{a}[0].add_(1); {r} = {a} + {b}",
    "{r} = {b}.sin(); {a}.copy_({r})",
)
KINDS = tuple(_STATEMENTS)


@dataclass(frozen=True, repr=False)
class RandomProgram:
    """The source of a function of three 4 × 4 tensors. It prints as that source."""

    source: str
    differentiable: bool

    def function(self) -> Callable[..., Any]:
        """The function, newly made, so that no compiler has seen it."""
        namespace: dict[str, Any] = {"torch": torch, "F": torch.nn.functional}
        exec(compile(self.source, "<random program>", "exec"), namespace)
        made: Callable[..., Any] = namespace["program"]
        return made

    def inputs(self, device: torch.device | str = "cpu") -> tuple[torch.Tensor, ...]:
        """Fresh arguments for it."""
        return tuple(
            torch.randn(4, 4, device=device, requires_grad=self.differentiable) for _ in range(3)
        )

    def __repr__(self) -> str:
        return f"\n{self.source}"


@st.composite
def programs(
    draw: st.DrawFn,
    *,
    max_ops: int = 8,
    kinds: Sequence[str] = KINDS,
    differentiable: bool | None = None,
) -> RandomProgram:
    """Programs of up to ``max_ops`` statements, of the ``kinds`` named in ``KINDS``.

    One that is not ``differentiable`` may write to any value, its inputs included.
    """
    if unknown := set(kinds) - set(KINDS):
        raise ValueError(f"Unknown kinds {sorted(unknown)}. Choose from {KINDS}.")
    differentiable = draw(st.booleans()) if differentiable is None else differentiable
    choices = {kind: _STATEMENTS[kind] for kind in kinds}
    if "in_place" in choices and not differentiable:
        choices["in_place"] += _WRITES
    values, lines = ["x", "y"], []
    for index in range(draw(st.integers(min(2, max_ops), max_ops))):
        statement = draw(st.sampled_from(choices[draw(st.sampled_from(list(choices)))]))
        a, b = (draw(st.sampled_from(values[::-1])) for _ in range(2))
        lines.append(statement.format(r=f"v{index}", a=a, b=b))
        values.append(f"v{index}")
    body = textwrap.indent("\n".join([*lines, f"return {', '.join(values[2:])}"]), "    ")
    return RandomProgram(f"def program(x, y, w):\n{body}\n", differentiable)


@dataclass(frozen=True, repr=False)
class RandomCuts(Transform):
    """Gives each node one of ``labels`` labels, or none, by chance, and partitions by them."""

    stage = Stage.PARTITION
    seed: int = 0
    labels: int = 3

    def apply(self, program: Program) -> Program:
        chance, choices = random.Random(self.seed), [None, *range(self.labels)]
        partition(program, lambda node: chance.choice(choices), self.as_code())
        return program


def cuts() -> st.SearchStrategy[RandomCuts]:
    """Partition passes that cut anywhere."""
    return st.builds(RandomCuts, st.integers(0, 2**16), st.integers(1, 6))


def stacks(passes: Sequence[Transform], max_size: int = 5) -> st.SearchStrategy[Pipeline]:
    """Pipelines of some of ``passes`` and of random cuts, in any order within each stage."""
    one = st.sampled_from(list(passes))
    chosen = st.lists(st.one_of(one, one, cuts()), min_size=1, max_size=max_size, unique_by=id)
    return chosen.map(lambda some: Pipeline(sorted(some, key=lambda each: each.stage)))
