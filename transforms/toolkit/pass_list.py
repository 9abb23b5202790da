"""Read what a user lists as passes, and refuse a list that cannot run."""

import ast
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchquilt.errors import QuiltError
from torchquilt.transforms.toolkit.function_pass import FxPass, is_fx_pass
from torchquilt.transforms.toolkit.naming import call_code, code_of
from torchquilt.transforms.toolkit.transform import Stage, Transform


@dataclass(frozen=True)
class Named:
    """A pass given by its registered name. It is looked up when a model is compiled."""

    name: str
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    def as_code(self) -> str:
        """The entry as a user would write it."""
        if self.args:
            return repr(call_code(self.name, self.args, self.options))
        return code_of((self.name, self.options) if self.options else self.name)


def is_named_pair(entry: Any) -> bool:
    """Whether ``entry`` is ``(name, options)``."""
    match entry:
        case [str(), Mapping()]:
            return True
    return False


def read_entry(entry: Any) -> Transform | Named:
    """The pass, or the name of one, that ``entry`` stands for."""
    if isinstance(entry, Transform | Named):
        return entry
    if isinstance(entry, str):
        return _parsed(entry.strip())
    if is_named_pair(entry):
        return Named(entry[0], (), dict(entry[1]))
    if isinstance(entry, type) and issubclass(entry, Transform):
        raise QuiltError(
            f"transforms lists the class {entry.__name__}, where an instance was meant. "
            f"Write {entry.__name__}()."
        )
    if not isinstance(entry, type) and is_fx_pass(entry):
        return FxPass(entry)
    fix = (
        "Decorate it with @tq.transform if it takes a Program, or wrap it in tq.FxPass if it "
        "takes a GraphModule."
        if inspect.isroutine(entry)
        else "List instances of tq.Transform, registered names, or (name, options) pairs."
    )
    raise QuiltError(
        f"transforms lists {code_of(entry)[:80]} (of type {type(entry).__name__}), "
        f"which is not a transform. {fix}"
    )


def _parsed(text: str) -> Named:
    name, bracket, rest = text.partition("(")
    if not bracket:
        return Named(name)
    try:
        call = ast.parse(f"f({rest}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            options = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            return Named(name.strip(), tuple(map(ast.literal_eval, call.args)), options)
    except (SyntaxError, ValueError):
        pass
    raise QuiltError(
        f"Cannot read the pass {text!r}. In a string, options are literals, as in "
        "\"SplitAt('relu')\". For other values, list (name, options) or the pass itself."
    )


def plain_name(name: str) -> str:
    """``ShareRepeats``, ``share_repeats`` and ``share-repeats`` are one name."""
    return re.sub(r"[-_]", "", name).lower()


def check_stages(passes: Sequence[Transform]) -> None:
    """Refuse passes that have no stage, or that are out of stage order."""
    for each in passes:
        if not isinstance(getattr(each, "stage", None), Stage):
            raise QuiltError(
                f"{each.name} has no stage. Give it `stage = tq.Stage.REWRITE`, or PARTITION, "
                "COMPILE or WRAP."
            )
    stages = [each.stage for each in passes]
    if stages != sorted(stages):
        ordered = sorted(passes, key=lambda each: each.stage)
        raise QuiltError(
            "These passes are out of stage order. List them as: "
            + ", ".join(f"{each.name} ({each.stage.name})" for each in ordered)
        )


def check_order(passes: Sequence[Transform], *, whole: bool) -> None:
    """Refuse an order that a pass has declared against. ``whole``: no more passes will come."""
    for index, each in enumerate(passes):
        earlier, later = passes[:index], passes[index + 1 :]
        rules = [
            *((other, later, "after") for other in _listed(each.runs_after)),
            *((other, later, "after") for other in _listed(each.requires)),
            *((other, earlier, "before") for other in _listed(each.runs_before)),
        ]
        for other, wrong_side, side in rules:
            if found := _find(other, wrong_side):
                raise QuiltError(
                    f"{each.name} must run {side} {found.name}. Move it {side} {found.name} in "
                    "the list of transforms."
                )
        for other in _listed(each.requires) if whole else ():
            if not _find(other, earlier):
                name = getattr(other, "__name__", other)
                raise QuiltError(f"{each.name} requires {name}. List {name} before it.")


def _listed(others: Any) -> Sequence[Any]:
    return [others] if isinstance(others, str | type | Transform) else list(others)


def _find(other: Any, passes: Sequence[Transform]) -> Transform | None:
    def fits(each: Transform) -> bool:
        if isinstance(other, type):
            return isinstance(each, other)
        names = [str(each.name), *(base.__name__ for base in type(each).__mro__)]
        return plain_name(getattr(other, "name", other)) in map(plain_name, names)

    return next(filter(fits, passes), None)
