"""Check a call against a traced frame's guards, and against the modes that it was traced in."""

import itertools
import json
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from torchquilt._compat import dynamo
from torchquilt._compat.fields import default_device, forward_level
from torchquilt.guards.guard import Guard, complaint, tester
from torchquilt.guards.paths import LOCALS, MODEL, Locals, Path, Values, expression, vocabulary
from torchquilt.guards.quick import Quick, quick_check
from torchquilt.guards.watch import Watch
from torchquilt.regions.scope import log

_MAX_QUICK_CHECKS = 512


class Failure(NamedTuple):
    """Why a call was not accepted."""

    what: str
    expected: str
    got: str

    def __str__(self) -> str:
        return f"{self.what}: expected {self.expected}, got {self.got}"


def is_untraceable() -> bool:
    """Whether a dispatch mode, ``torch.func``, forward-mode AD or ``torch.jit.trace`` is active."""
    watched = dynamo.dispatch_modes() or dynamo.functorch_depth() or dynamo.is_jit_tracing()
    return bool(watched or forward_level() >= 0)


def _modes() -> tuple[Any, ...]:
    """What torch's own record of the global state leaves out."""
    return (
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        default_device(),
        [type(mode).__qualname__ for mode in dynamo.function_modes()],
        is_untraceable(),
    )


_MODE_NAMES = (
    "inference mode",
    "CPU autocast",
    "CUDA autocast",
    "default device",
    "modes",
    "transforms",
)


def settings() -> dict[str, Any]:
    """The state as it is now, in a form that JSON can hold."""
    ours = dict(zip(_MODE_NAMES, map(str, _modes()), strict=True))
    return {**ours, **json.loads(dynamo.GlobalStateGuard().__getstate__())}


class Ambient:
    """Holds while each setting that it names, such as grad mode, has the value that it names."""

    def __init__(self, expected: dict[str, Any]) -> None:
        self.expected = expected
        self._accepted: tuple[Any, tuple[Any, ...]] | None = None

    def holds(self) -> bool:
        """Whether the state is as expected."""
        accepted = self._accepted
        if accepted is not None and accepted[0].check() and accepted[1] == _modes():
            return True
        if self.difference() is not None:
            return False
        self._accepted = dynamo.GlobalStateGuard(), _modes()
        return True

    def difference(self) -> Failure | None:
        """The first setting that differs."""
        now = settings()
        for name, expected in self.expected.items():
            if now.get(name) != expected:
                return Failure(name.replace("_", " "), str(expected), str(now.get(name)))
        return None


@dataclass(eq=False)
class Guards:
    """The conditions under which one frame's traced code gives eager's result."""

    #: Shorter paths first, so that a value's type is known before anything is read from it.
    guards: Sequence[Guard]
    ambient: Ambient
    #: Conditions on dynamic sizes, as Python expressions over ``L`` and ``G``.
    sizes: Sequence[str] = ()
    #: What the trace took to be different objects.
    distinct: Sequence[Path] = ()
    #: The frame's globals ``G``, and ``objects`` that paths start from but no name leads to.
    roots: dict[str, Any] = field(default_factory=dict)
    #: Guards that only Dynamo can check, and its check of them. They cannot be stored.
    foreign: Sequence[str] = ()
    foreign_check: Callable[[Locals], bool] | None = None

    def __post_init__(self) -> None:
        #: The locals that hold long-lived objects. Each choice of them has its own quick check.
        self._anchors: list[str] | None = None
        self._quick: dict[tuple[int, ...], Quick] = {}
        self._replacements: Counter[Path] = Counter()

    def holds(self, local: Locals) -> bool:
        """Whether the guards accept a call with these locals: ``failure(local) is None``.

        A call that passes in full leaves a quick check behind for the next.
        """
        if not self.ambient.holds():
            return False
        quick, raised = self._quick.get(self._key(local)), None
        if quick is not None:
            try:
                if not quick.changing_hold(local):
                    return False
                if _is_quiet(quick.watch):
                    return True
            # A path that is gone, or a value of another type, raises whatever it likes.
            except Exception as error:
                raised = repr(error)
        values = Values({**self.roots, LOCALS: local})
        if self._first_failure(values, local) is not None:
            return False
        if raised:
            log.info("the guards hold, but their quick check raised %s", raised)
        self._prepare(values, local, quick)
        return True

    def failure(self, local: Locals) -> Failure | None:
        """The first guard that refuses a call with these locals, if one does."""
        values = Values({**self.roots, LOCALS: local})
        return self.ambient.difference() or self._first_failure(values, local)

    def _first_failure(self, values: Values, local: Locals) -> Failure | None:
        if failure := first_failure(self.guards, values):
            return failure
        first: dict[int, Path] = {}
        for path in self.distinct:
            if (other := first.setdefault(id(values[path]), path)) != path:
                return Failure(
                    expression(path), f"another object than {expression(other)}", "that one"
                )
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

    def _key(self, local: Locals) -> tuple[int, ...]:
        return tuple(map(id, map(local.get, self._anchors or ())))

    def _prepare(self, values: Values, local: Locals, stale: Quick | None) -> None:
        if self._anchors is None:
            self._anchors = [
                name for name, v in local.items() if name == MODEL or isinstance(v, torch.nn.Module)
            ]
        if stale is not None:
            self._replacements.update(stale.watch.replaced(values))
        if len(self._quick) >= _MAX_QUICK_CHECKS:
            self._quick.clear()
        moving = {path for path, count in self._replacements.items() if count >= 2}
        self._quick[self._key(local)] = quick_check(self, values, self._anchors, moving)


def _is_quiet(watch: Watch) -> bool:
    """True if nothing has changed. False says only that the guards must be read in full."""
    objects, tensors = watch.object_stamp, watch.tensor_stamp
    found = map(operator.call, watch.getters, watch.parents)
    return (
        (objects.read(watch.objects) == objects.passed or watch.objects_hold())
        and all(map(operator.is_, found, watch.children))
        and (tensors.read(watch.tensors) == tensors.passed or watch.tensors_hold())
        and all(itertools.starmap(operator.call, watch.rechecks))
    )


class HasGuards(Protocol):
    """A traced frame, as far as choosing one goes."""

    guards: Guards


Guarded = TypeVar("Guarded", bound=HasGuards)


def first_accepting(frames: Iterable[Guarded], local: Locals) -> Guarded | None:
    """The first of ``frames`` whose guards hold for these locals."""
    for frame in frames:
        if frame.guards.holds(local):
            return frame
    return None


def first_failure(guards: Iterable[Guard], values: Values) -> Failure | None:
    """The first of ``guards`` that does not hold for ``values``."""
    for guard in guards:
        path, kind, expected = guard
        test = tester(kind)
        try:
            value = values[path]
            if not test(value, values[expected] if kind == "same" else expected):
                return Failure(expression(path), *complaint(guard, value))
        # The path runs the user's properties on values that were never traced.
        except Exception as error:
            return Failure(expression(path), "a value", f"{type(error).__name__}: {error}")
    return None
