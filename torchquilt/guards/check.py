"""All the guards of one traced frame, and the two ways to check them: in full, and quickly."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchquilt.guards.ambient import Ambient
from torchquilt.guards.guard import TESTS, Guard, complaint, demand
from torchquilt.guards.paths import LOCALS, Path, Values, expression, getter, vocabulary
from torchquilt.guards.watch import Watch, tensor_check

Locals = dict[str, Any]

#: The local that holds the model or function itself, in the outermost frame.
MODEL = "quilt_model"
_MAX_WATCHES = 512


class Failure(NamedTuple):
    """Why a call was not accepted."""

    what: str
    expected: str
    got: str


@dataclass(eq=False)
class Guards:
    """The conditions under which one frame's traced code gives eager's result."""

    #: Shorter paths first, so that a value's type is known before anything is read from it.
    guards: Sequence[Guard]
    ambient: Ambient
    #: Conditions on dynamic sizes, as Python expressions over ``L`` and ``G``.
    sizes: Sequence[str] = ()
    #: Tensors that the trace took to be different objects.
    distinct: Sequence[Path] = ()
    #: The frame's globals ``G``, and ``objects`` that paths start from but no name leads to.
    roots: dict[str, Any] = field(default_factory=dict)
    #: Guards that only Dynamo can check, and its check of them. They cannot be stored.
    foreign: Sequence[str] = ()
    foreign_check: Callable[[Locals], bool] | None = None

    def __post_init__(self) -> None:
        self._anchors: list[str] | None = None
        self._quick: dict[tuple[int, ...], _Quick] = {}
        self._replacements: Counter[Path] = Counter()

    def holds(self, local: Locals) -> bool:
        """Whether the guards accept a call with these locals."""
        if not self.ambient.holds():
            return False
        key = tuple([id(local.get(name)) for name in self._anchors or ()])
        quick = self._quick.get(key)
        if quick is not None:
            # A path that is gone, or a value of another type, raises whatever it likes.
            try:
                if not quick.changing_hold(local):
                    return False
                if quick.watch.quiet():
                    return True
            except Exception:
                pass
        values = Values({**self.roots, LOCALS: local})
        if self._first_failure(values, local) is not None:
            return False
        self._prepare(values, local, quick)
        return True

    def failure(self, local: Locals) -> Failure | None:
        """The first guard that refuses a call with these locals, if one does."""
        if difference := self.ambient.difference():
            return Failure(*difference)
        return self._first_failure(Values({**self.roots, LOCALS: local}), local)

    def _first_failure(self, values: Values, local: Locals) -> Failure | None:
        if failure := first_failure(self.guards, values):
            return failure
        if len({id(values[path]) for path in self.distinct}) < len(self.distinct):
            return Failure("the tensors", "different objects", "one tensor twice")
        names = {**vocabulary(), **self.roots, LOCALS: local} if self.sizes else {}
        for condition in self.sizes:
            try:
                if not eval(condition, names):
                    return Failure("the sizes", condition, "others")
            # No guard covers the tensor that a view is of: there may be none, or of another rank.
            except (AttributeError, IndexError, ArithmeticError):
                return Failure("the sizes", condition, "a tensor with no such size")
        if self.foreign_check is not None and not self.foreign_check(local):
            return Failure(", ".join(self.foreign), "what was traced", "something else")
        return None

    def _prepare(self, values: Values, local: Locals, stale: "_Quick | None") -> None:
        """Sort the guards into those on this call's arguments and those that a watch can cover."""
        if self._anchors is None:
            self._anchors = [
                name for name, v in local.items() if name == MODEL or isinstance(v, torch.nn.Module)
            ]
        if stale is not None:
            self._replacements.update(stale.watch.replaced(stale.lasting, values))
        anchors = {(LOCALS, f"{{0}}[{name!r}]") for name in self._anchors}
        lasts: dict[Path, bool] = {}
        for path in sorted(values, key=len):
            if len(path) == 1 or path in anchors:
                lasts[path] = path != (LOCALS,)
            else:
                # Bound methods and the like are made afresh on each access.
                lasts[path] = (
                    lasts[path[:-1]]
                    and self._replacements[path] < 2
                    and getter(path[-1])(values[path[:-1]]) is values[path]
                )
        watched: list[Guard] = []
        changing: dict[tuple[Any, ...], Guard] = {}
        # A class lasts however it was reached: another guard holds each call to that class.
        classes = [(values[g.path], g) for g in self.guards if g.kind == "members"]
        for guard in self.guards:
            path = guard.path
            if guard.kind == "members":
                continue
            if lasts[path] and (guard.kind != "same" or lasts[guard.expected]):
                watched.append(guard)
                continue
            # The watch shows that many paths still meet in one object, such as a model's config.
            end = next((n for n in range(len(path), 0, -1) if lasts[path[:n]]), 0)
            start = id(values[path[:end]]) if end else None
            changing.setdefault((start, path[end:], demand(guard)), guard)
        steps = [p for p, lasting in lasts.items() if lasting and len(p) > 1 and p not in anchors]
        check = self._compile(changing.values(), values, lasts)
        for path in [path for path in values if not lasts[path]]:
            del values[path]
        values.forget_roots()
        if len(self._quick) >= _MAX_WATCHES:
            self._quick.clear()
        key = tuple(id(local.get(name)) for name in self._anchors)
        self._quick[key] = _Quick(check, Watch(watched, steps, values, classes), steps)

    def _compile(
        self, guards: Iterable[Guard], values: Values, lasts: dict[Path, bool]
    ) -> Callable[[Locals], bool]:
        """One function that tests the guards whose values differ from call to call."""
        namespace = {**vocabulary(), **self.roots}
        names: dict[Path, str] = {(LOCALS,): LOCALS}
        lines: list[str] = []

        def constant(value: Any) -> str:
            namespace[name := f"c{len(namespace)}"] = value
            return name

        def found(path: Path) -> str:
            if path not in names and len(path) == 1:
                names[path] = constant(values[path])
            elif path not in names:
                step = path[-1].format(found(path[:-1]))
                names[path] = f"v{len(names)}"
                lines.append(f"{names[path]} = {step}")
            return names[path]

        for path, kind, expected in guards:
            value = found(path)
            if kind == "same":
                test = f"{value} is {found(expected)}"
            else:
                test = f"{constant(TESTS[kind])}({value}, {constant(expected)})"
            if kind == "type":
                test = f"(type({value}) is {constant(expected.value)} or {test})"
            elif kind == "equals":
                test = f"({value} is {constant(expected)} or {test})"
            elif kind == "lacks":
                test = f"(type({value}) is dict and {constant(expected)} not in {value} or {test})"
            elif kind == "keys" and all(type(key) is str for key in expected):
                test = f"(type({value}) is dict and [*{value}] == {constant(expected)} or {test})"
            elif kind == "tensor" and _is_dense(values[path]):
                test = f"({constant(tensor_check(values[path]))}({value}) or {test})"
            lines.append(f"if not {test}: return False")
        if ids := [f"id({found(path)})" for path in self.distinct if not lasts[path]]:
            others = constant({id(values[path]) for path in self.distinct if lasts[path]})
            lines.append(f"ids = {{{', '.join(ids)}}}")
            lines.append(f"if len(ids) < {len(ids)} or not ids.isdisjoint({others}): return False")
        lines += [f"if not ({condition}): return False" for condition in self.sizes]
        lines.append(f"return {constant(self.foreign_check)}(L)" if self.foreign else "return True")
        source = "\n    ".join(["def hold(L):", *lines])
        exec(compile(source, "<quilt guards>", "exec"), namespace)
        hold: Callable[[Locals], bool] = namespace.pop("hold")
        return hold


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not tensor.is_nested


class _Quick(NamedTuple):
    changing_hold: Callable[[Locals], bool]
    watch: Watch
    lasting: list[Path]


def first_failure(guards: Iterable[Guard], values: Values) -> Failure | None:
    """The first of ``guards`` that does not hold for ``values``."""
    for guard in guards:
        path, kind, expected = guard
        try:
            value = values[path]
            if kind == "same":
                if value is not values[expected]:
                    return Failure(expression(path), expression(expected), "another object")
            elif not TESTS[kind](value, expected):
                return Failure(expression(path), *complaint(guard, value))
        # The path runs the user's properties on values that were never traced.
        except Exception as error:
            return Failure(expression(path), "a value", f"{type(error).__name__}: {error}")
    return None
