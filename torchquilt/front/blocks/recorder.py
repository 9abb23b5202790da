"""Watch Dynamo trace one call of a block in place, and part its own code from its requests."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torchquilt._compat import dynamo
from torchquilt.front.blocks.notes import CHANGES_STATE, Notes
from torchquilt.front.blocks.refusal import Refused
from torchquilt.front.blocks.requests import Constant, is_builtin
from torchquilt.front.blocks.uses import MOVES, Uses, is_tensor, within

#: Instructions that can take an object without looking at it.
_CARRIES = (
    *MOVES,
    *("BUILD_CONST_KEY_MAP", "LIST_APPEND", "LIST_TO_TUPLE", "DELETE_FAST", "MAKE_CELL", "CALL"),
    *("POP_JUMP_IF_NO", "POP_JUMP_FORWARD_IF_NO", "POP_JUMP_BACKWARD_IF_NO", "YIELD_VALUE"),
)
#: For an instruction: the function that does the same, and its arguments' depths in the stack.
_FUNCTIONS: dict[str, tuple[Any, tuple[int, ...]]] = {
    "LOAD_ATTR": (getattr, (1,)),
    "LOAD_METHOD": (getattr, (1,)),
    "STORE_ATTR": (setattr, (1, 2)),
    "BINARY_SUBSCR": (operator.getitem, (2, 1)),
    "STORE_SUBSCR": (operator.setitem, (2, 1, 3)),
    "CONTAINS_OP": (operator.contains, (1, 2)),
    "UNPACK_SEQUENCE": (tuple, (1,)),
    "UNARY_NOT": (operator.not_, (1,)),
    "TO_BOOL": (bool, (1,)),
}
#: Builtins that become a request when they are called on an object.
_ASKING = (getattr, hasattr, setattr, isinstance, len, type, bool, tuple)
#: These only move what a container holds.
_MOVING = (len, isinstance, tuple, list, iter, next, enumerate, zip, reversed)
_MOVING_METHODS = ("get", "pop", "items", "keys", "values", "copy", "setdefault", "append")


class Recorder(Uses):
    """The ``Uses`` of a block's own code. All else goes to ``notes``."""

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes = notes
        #: Why the call cannot serve another. Dynamo traces it to its end all the same.
        self.refusal: Refused | None = None
        self._settings = contextlib.ExitStack()

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Follow the call that is traced meanwhile."""
        effects = dynamo.side_effects.SideEffects
        check = effects.check_allowed_side_effect

        def check_allowed_side_effect(side_effects: Any, variable: Any) -> Any:
            new = dynamo.side_effects.AttributeMutationNew, dynamo.side_effects.ValueMutationNew
            is_local = isinstance(variable.mutation_type, new) and not is_tensor(variable)
            if not self.paused and not self._notes.borrow(variable):
                if not is_local or self._is_object(variable):
                    self._refuse(Refused(CHANGES_STATE))
            elif self.paused and id(variable) in self._notes.borrowed:
                self._refuse(Refused(CHANGES_STATE))
            return check(side_effects, variable)

        with (
            super().noted(),
            dynamo.replaced(effects, "check_allowed_side_effect", check_allowed_side_effect),
            self._settings,
        ):
            self._fix_numbers()
            yield

    def step(self, tx: Any, take_step: Callable[[Any], Any]) -> Any:
        """Take one instruction, as a request or as the block's own."""
        if self.paused or tx.instruction_pointer is None:
            return take_step(tx)
        instruction, before = tx.instructions[tx.instruction_pointer], list(tx.stack)
        name = instruction.opname
        if asked := self._as_request(name, before):
            return self._request_by_instruction(tx, take_step, instruction, *asked)
        goes_on = super().step(tx, take_step)
        with self._refusals_kept():
            self._check_unread(name, instruction.argval, before, tx.stack)
            self._notes.take_nodes()
        return goes_on

    def call(self, tx: Any, make_call: Any, function: Any, args: Any, kwargs: Any) -> None:
        """Make one call, as a request or as the block's own."""
        if self.paused:
            make_call(tx, function, args, kwargs)
            return
        given, steps = [*args, *kwargs.values()], self.steps
        is_asking = args and self._is_object(args[0]) and is_builtin(function, *_ASKING)
        if self._is_object(function) or is_asking:
            with self._request(tx, function, args, kwargs) as (fresh, answers):
                make_call(tx, function, fresh[: len(args)], dict(zip(kwargs, fresh[len(args) :])))  # noqa: B905
                answers.append(tx.stack[-1])
            return
        try:
            super().call(tx, make_call, function, args, kwargs)
        finally:
            if not self.paused and not self._only_carries(function, given, self.steps > steps):
                self._refuse(Refused("it hands an object that it is given to a builtin"))

    def _is_object(self, variable: Any) -> bool:
        return id(variable.unwrap()) in self._notes.exchange.objects

    def _holds_object(self, variables: list[Any]) -> bool:
        return bool(self._notes.exchange.objects) and any(map(self._is_object, within(variables)))

    def _as_request(self, name: str, stack: list[Any]) -> tuple[Any, tuple[int, ...]] | None:
        if name == "IS_OP":
            others = [each for each in stack[-2:] if not self._is_object(each)]
            is_asked = len(others) < 2 and not any(each.is_constant_none() for each in others)
            return (operator.is_, (2, 1)) if is_asked else None
        is_branch = "IF_TRUE" in name or "IF_FALSE" in name
        found = (bool, (1,)) if is_branch else _FUNCTIONS.get(name)
        return found if found and self._is_object(stack[-found[1][0]]) else None

    def _request_by_instruction(
        self, tx: Any, take_step: Any, instruction: Any, function: Any, depths: tuple[int, ...]
    ) -> Any:
        kinds, name, following = dynamo.variables, instruction.opname, tx.instruction_pointer + 1
        args = [tx.stack[-depth] for depth in depths]
        if function in (getattr, setattr):
            args.insert(1, kinds.ConstantVariable.create(instruction.argval))
        callee = Constant(kinds.VariableTracker.build(tx, function))
        with self._request(tx, callee, args, {}) as (fresh, answers):
            for depth, variable in zip(reversed(depths[1:]), reversed(fresh), strict=False):
                tx.stack[-depth] = variable
            goes_on = take_step(tx)
            if "JUMP" in name:
                jumped = tx.instruction_pointer != following
                answers.append(kinds.ConstantVariable.create(jumped == ("IF_TRUE" in name)))
            elif tx.instruction_pointer != following:
                self._refuse(Refused("it catches an error of an object that it is given"))
            elif name == "UNPACK_SEQUENCE":
                answers.append(kinds.TupleVariable(tx.stack[: -instruction.argval - 1 : -1]))
            elif name in ("IS_OP", "CONTAINS_OP") and instruction.argval:
                answers.append(kinds.ConstantVariable.create(not tx.stack[-1].as_python_constant()))
            elif not name.startswith("STORE"):
                answers.append(
                    tx.stack[-2 if type(tx.stack[-1]) is kinds.misc.NullVariable else -1]
                )
        return goes_on

    @contextlib.contextmanager
    def _request(
        self, tx: Any, function: Any, args: Any, kwargs: Any
    ) -> Iterator[tuple[list[Any], list[Any]]]:
        """Yields the arguments to use, and a list to put the answer in."""
        fresh, answers = [*args, *kwargs.values()], list[Any]()
        with self._refusals_kept():
            fresh, finish = self._notes.begin_request(tx, function, args, kwargs)
        self.paused = True
        self._settings.close()
        try:
            with self._notes.hiding_borrowed(self._refuse):
                yield fresh, answers
        except dynamo.exc.ObservedException:
            self._refuse(Refused("it catches an error of an object that it is given"))
            raise
        if self.refusal is None:
            with self._refusals_kept():
                finish(*answers)
                self.paused = False
                self._fix_numbers()

    def _fix_numbers(self) -> None:
        """With ``dynamic=True``, Dynamo would give each block's floats symbols of their own."""
        if not dynamo.config.assume_static_by_default:
            fixed = dynamo.config.patch(specialize_float=True, specialize_int=True)
            self._settings.enter_context(fixed)

    def _check_unread(self, name: str, count: Any, before: list[Any], after: list[Any]) -> None:
        """Refuse an instruction that may have looked at an object, and was no request."""
        if self.paused or not before:
            return
        kept = next((i for i, (a, b) in enumerate(zip(before, after)) if a is not b), len(after))  # noqa: B905
        taken = before[min(kept, len(before) - 1) :]
        if name == "CALL_FUNCTION_EX":
            taken = before[-2 if count else -1 :]
        elif name in ("BUILD_MAP", "MAP_ADD"):
            taken = before[len(before) - 2 * (count if name == "BUILD_MAP" else 1) :: 2]
        elif name in ("STORE_ATTR", "STORE_SUBSCR"):
            taken = taken[1:]
        elif name.startswith(_CARRIES) or name == "IS_OP":
            return
        in_dict = name == "CONTAINS_OP" and isinstance(
            before[-1], dynamo.variables.ConstDictVariable
        )
        looks_inside = name in ("COMPARE_OP", "CONTAINS_OP", "BINARY_OP") or "FORMAT" in name
        if any(map(self._is_object, taken)) or (
            looks_inside and self._holds_object(before[-2:-1] if in_dict else taken)
        ):
            raise Refused(f"it uses an object that it is given in a way of its own ({name})")

    def _only_carries(self, function: Any, given: list[Any], traced: bool) -> bool:
        kinds, function = dynamo.variables, function.unwrap()
        is_python = isinstance(function, kinds.functions.BaseUserFunctionVariable)
        if is_python or (traced and not is_builtin(function)):
            return True
        if not self._holds_object([function, *given]):
            return True
        if vars(function).get("name") in _MOVING_METHODS:
            return function.name == "append" or not self._holds_object(given[:1])
        return is_builtin(function, *_MOVING) and not any(map(self._is_object, given))

    def _refuse(self, refusal: Refused) -> None:
        self.refusal, self.paused = self.refusal or refusal, True
        self._settings.close()

    @contextlib.contextmanager
    def _refusals_kept(self) -> Iterator[None]:
        """Dynamo is in the middle of an instruction, and must be left to finish it."""
        try:
            yield
        except Refused as refusal:
            self._refuse(refusal)
